"""cuDNN, through ctypes, on the library that PyTorch loads."""
