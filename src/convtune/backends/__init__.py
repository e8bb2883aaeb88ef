"""The algorithms: one module each, and one line in `registry`."""
