"""convtune.optimize: a whole model, frozen for inference."""

from convtune.integrations.torch.freezing.optimize import optimize

__all__ = ["optimize"]
