"""An epilogue: from an activation's name or a user's function to one that kernels call on either backend.

`take` makes a hashable `snapshot` of the function, in which `captured` numbers become run-time arguments.
`specialise` then builds a function of it that Numba can compile for given dtypes, and checks that.
A `formula` needs none of that: `emitting` makes LLVM code of it.
"""

from numcol.jit.epilogue.captured import WithNumbers
from numcol.jit.epilogue.formula import Formula
from numcol.jit.epilogue.specialising import Epilogue, NeedsConstants, settled, specialise, take

__all__ = ["Epilogue", "Formula", "NeedsConstants", "WithNumbers", "settled", "specialise", "take"]
