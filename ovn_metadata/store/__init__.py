"""The built-in store: instance files, and what a guest is told about them."""
