"""convtune.optimize: a whole model, frozen for inference."""
