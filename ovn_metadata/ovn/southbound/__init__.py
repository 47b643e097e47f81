"""The southbound: this host's bindings, and what we publish in its chassis rows."""
