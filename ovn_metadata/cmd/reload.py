"""Have the running agent read its config files again, as SIGHUP does, and say if it refuses them.

It finds the agent of this host, and so needs no --config-file.
"""

from __future__ import annotations

import argparse

from ovn_metadata.system import agent_lock, control


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    control.ask(agent_lock.control_socket(), "reload")
    return 0
