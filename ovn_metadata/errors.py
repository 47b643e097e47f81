"""Failures that are reported as one line of text, never as a traceback.

A message names the object, the cause and, where there is one, the next step.
"""


class Error(Exception):
    """What was asked for is not fine, or could not be done."""

    exit_status = 1


class InputError(Error):
    """An option, argument or file is wrong."""

    exit_status = 2


class HostError(Error):
    """The kernel, Open vSwitch or a program refused a change."""


class DatabaseError(Error):
    """An OVSDB server is away or refused a transaction."""
