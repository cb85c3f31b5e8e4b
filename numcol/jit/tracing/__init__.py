"""Turns a user's Python function of a window into a dataflow graph, with NumPy's types and values.

LLVM vectorises only innermost loops, and the loop over the windows is the outermost. So the function's
branches and loops are followed as a GPU would, with a mask of the lanes that take each.

    control   runs the statements that `flow` has ordered, on the `paths` that lanes take, and round `loops`
    library   the functions that may be called. It builds on `iterables`, `reductions`, `tensors` (lazy
              arrays), `arithmetic` (with `ufuncs`) and `numbers`, each on the next
    values    what a variable holds. `lists` and `numba_rules` have the rules for some of that
"""
