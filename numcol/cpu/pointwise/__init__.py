"""Pointwise formulas on the CPU, and the tiles that its reductions share with them."""
