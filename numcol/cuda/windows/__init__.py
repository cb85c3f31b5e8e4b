"""Functions of windows on the GPU. Each path builds dataflow graphs, and one kernel runs them all."""
