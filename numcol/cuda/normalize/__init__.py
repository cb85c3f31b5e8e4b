"""Means and normalisation on the GPU."""
