"""The benchmarks of linear filters and of compat.ndimage: ``python -m benchmarks.filters``."""
