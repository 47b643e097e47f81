"""ovn-metadata-rootwrap: oslo.rootwrap, under a name of ours for the sudoers line."""

from oslo_rootwrap.cmd import main

__all__ = ["main"]
