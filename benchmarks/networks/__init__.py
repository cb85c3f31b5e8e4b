"""The benchmarks of whole networks: ``python -m benchmarks.networks``."""
