"""im2col and col2im where runs are short: each vector of the target is shuffled together in registers.

The `planner` writes a `program` of `records`, which the `interpreter` runs with its `emitters`.
"""
