"""Changes to an instance file that keep the rest of its text."""
