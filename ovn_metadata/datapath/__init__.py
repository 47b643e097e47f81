"""Ways to carry a guest's request to haproxy, and prove where it came from."""
