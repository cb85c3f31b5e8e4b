"""Overlap-save convolution on the GPU: kernels of our own round cuFFT."""
