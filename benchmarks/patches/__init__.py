"""The benchmark of map_patches."""
