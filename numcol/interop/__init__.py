"""Other libraries: PyTorch's operators and Dask's graphs, derived from the operations' declarations."""
