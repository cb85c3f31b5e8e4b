"""im2col and col2im on the CPU."""
