"""Filters that treat each channel alone: separable ones, and dense ones as a single stage."""
