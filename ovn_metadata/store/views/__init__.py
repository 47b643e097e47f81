"""An instance as a guest reads it."""
