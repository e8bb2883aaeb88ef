"""convtune's own GPU kernels: CUDA C++ in cuda/, specialised here and compiled by NVRTC."""
