"""Convolution on the CPU. The paths are `winograd`, `direct`, `weight_gradient` and `general`."""
