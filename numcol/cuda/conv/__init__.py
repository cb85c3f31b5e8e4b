"""Convolution on the GPU. X.py plans X_kernel.py, and X_device.py holds device functions of kernels."""
