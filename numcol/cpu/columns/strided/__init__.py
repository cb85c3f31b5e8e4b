"""im2col and col2im as strided loops over contiguous runs.

The planners `im2col`, `gather` and `scatter` write programs of `instructions`, which the `interpreter` runs.
"""
