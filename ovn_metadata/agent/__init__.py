"""The service: puts the loop, the proxy and the connections together, and runs them."""
