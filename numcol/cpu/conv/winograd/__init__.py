"""Winograd's convolution. It starts in `planner`."""
