"""The GPU's general path: it runs the loop nest of any algorithm, with a thread for each index."""

import functools
from typing import Any

from numcol.cuda.primitives import dependent_launch
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.arguments import unpacker
from numcol.jit.primitives import jitable
from numcol.jit.tables import Table, word
from numcol.ops.algorithm import Signature


@functools.cache
def build(signature: Signature, at: int) -> Any:
    """After `at` words of addresses, the table has the number of indices, and then the arguments."""
    body, unpack = jitable(signature.body), unpacker(signature.kind)

    @cuda.jit
    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        for index in range(cuda.grid(1), word(table, at), cuda.gridsize(1)):
            body(*unpack(table, at + 1, table, index))

    return kernel
