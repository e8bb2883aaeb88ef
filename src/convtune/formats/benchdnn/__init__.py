"""oneDNN's benchdnn: descriptors, and the batch files that hold them."""
