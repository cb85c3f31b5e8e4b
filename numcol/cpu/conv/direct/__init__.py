"""Direct convolution, as an indirect matrix product. It starts in `planner`."""
