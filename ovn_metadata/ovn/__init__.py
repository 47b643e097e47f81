"""OVSDB connections, and the rows that we write."""
