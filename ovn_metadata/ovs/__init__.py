"""OVSDB sessions, and this host's Open vSwitch database."""
