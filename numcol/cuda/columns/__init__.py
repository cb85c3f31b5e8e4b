"""im2col and col2im on the GPU. X.py plans X_kernel.py, with the help of any other X_*.py."""
