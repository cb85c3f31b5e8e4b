"""Pointwise formulas on the GPU, and the accesses that its reductions share with them."""
