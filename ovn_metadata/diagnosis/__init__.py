"""What `status`, `explain` and `check-config` find out. Nothing here changes anything."""
