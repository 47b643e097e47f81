"""Instance metadata for guests on OVN, Open vSwitch and macvtap."""

__version__ = "1.0.0"
