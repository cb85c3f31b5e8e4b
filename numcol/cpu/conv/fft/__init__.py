"""Overlap-save convolution on the CPU, with NumPy's FFT."""
