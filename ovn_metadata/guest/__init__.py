"""What runs inside a guest, and the schema of what it reads."""
