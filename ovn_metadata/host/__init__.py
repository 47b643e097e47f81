"""Namespaces, links, switches and processes, and the privileged way to them."""
