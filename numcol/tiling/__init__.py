"""What `map_patches` is made of: it cuts batches of patches out, and blends the results back in."""
