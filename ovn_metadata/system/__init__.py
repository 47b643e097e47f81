"""Files, sockets, descriptors, locks and processes: nothing about metadata."""
