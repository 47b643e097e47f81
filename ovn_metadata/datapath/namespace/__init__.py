"""The mechanism with a namespace, a veth pair and a haproxy for each network."""
