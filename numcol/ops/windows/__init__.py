"""Functions of windows: `reduce_windows` and `map_windows`.

Each gives one number for each window, by a *window function* that builds a dataflow graph. The algorithm and
the fast paths differ only in where that graph finds its taps.
"""
