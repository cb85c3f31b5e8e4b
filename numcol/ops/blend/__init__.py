"""Blending for `map_patches`: patches into a canvas, and the canvas into the result."""
