"""Instance metadata for guests on OVN, Open vSwitch and libvirt hosts."""

__version__ = "2.0.0"
