"""Benchmarks. Run ``python -m benchmarks.columns`` from the root of the checkout."""
