"""OVN's networks on br-meta, behind one haproxy."""
