"""Runs an operation on arrays in memory: the dispatcher, the selector, transfers and streams."""
