"""im2col and col2im on the CPU: the fast paths `strided`, `shuffles` and `strips`, and what they share."""
