"""The rows of OVN's two databases that we read and write."""
