"""Windows at chosen places, on the GPU. Each file has a thread's code beside its planner."""
