"""Filters that treat each channel alone: separable ones, and dense ones that all channels share."""
