"""Leases a NIC the static IPv4 address of its instance file. It chooses no address."""
