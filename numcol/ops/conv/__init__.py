"""Convolution, its transpose and its gradients."""
