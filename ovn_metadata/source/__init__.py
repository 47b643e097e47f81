"""Sources: each says which guests are plugged in on this host."""
