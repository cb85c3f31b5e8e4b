"""Windows at chosen places, on the CPU. Python plans only the tiles: the kernels find the runs as they go."""
