"""Turns a user's Python function of a window into a dataflow graph, with NumPy's types and values.

LLVM vectorises only innermost loops, and the loop over the windows is the outermost. So `control` follows the
function's branches and loops as a GPU would, with a mask of the lanes that take each. `scalars` does the
arithmetic, `tensors` the expressions on whole windows, and `library` knows the functions that may be called.
"""
