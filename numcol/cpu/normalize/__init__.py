"""Means and normalisation on the CPU."""
