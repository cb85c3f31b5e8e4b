"""The planners of im2col and col2im on the GPU."""
