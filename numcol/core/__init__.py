"""Index math, axes, windows, layouts, dtypes and errors. No arrays, no compiling."""
