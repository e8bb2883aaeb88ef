"""Search, timing and checking. Nothing here knows an algorithm by name."""
