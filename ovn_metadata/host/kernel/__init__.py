"""Namespaces, links, addresses and routes."""
