"""Convolution on the CPU. The paths are `winograd`, `direct` and `weight_gradient`."""
