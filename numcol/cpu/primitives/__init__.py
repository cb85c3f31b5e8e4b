"""Helpers that emit LLVM code for CPU kernels."""
