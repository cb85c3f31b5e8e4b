"""im2col and col2im by programs of strided loops over contiguous runs."""
