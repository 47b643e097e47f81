"""The unprivileged process that identifies a guest and gets it its answer."""
