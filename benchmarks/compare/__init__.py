"""This checkout beside another: ``python -m benchmarks.compare``."""
