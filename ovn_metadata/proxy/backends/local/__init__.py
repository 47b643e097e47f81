"""Answers from the instance files."""
