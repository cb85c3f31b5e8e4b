"""The benchmarks of functions of windows: ``python -m benchmarks.windows``."""
