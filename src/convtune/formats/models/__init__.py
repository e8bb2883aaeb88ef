"""Whole models: ONNX and torch.export files, and the names that timm and torchvision know."""
