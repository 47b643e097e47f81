"""Guests on macvtap links, and the life of those links."""
