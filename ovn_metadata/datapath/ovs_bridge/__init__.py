"""Plain Open vSwitch bridges on br-meta, behind one haproxy."""
