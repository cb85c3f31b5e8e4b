"""im2col and col2im with `at`: windows at chosen places."""
