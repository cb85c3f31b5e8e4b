"""Compiles GPU kernels, and launches them through the driver."""
