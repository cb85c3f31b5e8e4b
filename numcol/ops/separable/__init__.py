"""Separable convolution: one 1-D filter along each spatial axis, for every channel alike."""
