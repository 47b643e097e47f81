"""The directory of instance files."""
