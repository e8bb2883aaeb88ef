"""Runs prepared calls into cuDNN and the CUDA driver, from C++ where it can."""
