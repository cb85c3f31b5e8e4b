"""The CPU's kernels for `map_patches`, a contiguous row at a time."""
