"""The GPU's kernel for `map_patches`."""
