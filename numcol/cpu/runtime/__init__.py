"""Compiles CPU kernels, and runs them on threads."""
