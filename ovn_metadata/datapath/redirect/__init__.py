"""What macvtap and tap share: tc diverts a NIC's requests to its own veth, into one namespace."""
