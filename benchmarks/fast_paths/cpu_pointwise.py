"""The CPU's fast paths of what lies between a network's convolutions."""

from benchmarks.fast_paths import pointwise

PATHS = pointwise.ON_CPU
