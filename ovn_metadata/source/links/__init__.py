"""The source that reads the host's tap and macvtap links."""
