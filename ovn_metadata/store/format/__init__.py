"""What an instance file may say, and how it is read."""
