"""The graph pass, which torch.compile and `optimize` share."""
