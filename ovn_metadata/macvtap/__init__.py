"""The life of a macvtap NIC: made, handed to a guest, and removed."""
