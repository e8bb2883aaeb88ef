"""What the scripts beside this package share, and the parts that run in their workers."""
