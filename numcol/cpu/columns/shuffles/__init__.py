"""im2col and col2im where runs are short: each vector of the target is shuffled together in registers.

The planners `im2col` and `col2im` write a `program` of `records`, which the `interpreter` runs.
"""
