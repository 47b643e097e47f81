"""Who has the answers."""
