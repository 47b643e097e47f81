"""Takes a NIC's metadata frames off its link: tc, a veth for each NIC, and one namespace."""
