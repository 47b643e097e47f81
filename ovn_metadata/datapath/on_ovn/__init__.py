"""What the namespace and flow datapaths share: the networks that have a guest here."""
