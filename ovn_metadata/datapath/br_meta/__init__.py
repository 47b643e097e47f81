"""The mechanism with flows to br-meta, behind one haproxy."""
