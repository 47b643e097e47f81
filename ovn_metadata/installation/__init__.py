"""Puts the service's files on a host.

`etc` and `rootwrap` here are links to the top of the repository; a wheel holds the files.
"""
