"""Reading and writing workloads: lists of named convolutions."""
