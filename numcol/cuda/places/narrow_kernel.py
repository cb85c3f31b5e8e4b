"""Runs a nest of one loop, as the general kernel does, but with integers of 32 bits."""

import functools
from typing import Any

from numcol.cuda.places.launching import THREADS
from numcol.cuda.primitives import dependent_launch
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.arguments import unpacker
from numcol.jit.primitives import jitable
from numcol.jit.tables import Table, word
from numcol.ops.algorithm import Signature


@functools.cache
def build(signature: Signature, at: int) -> Any:
    """After `at` words of addresses, the table has the number of indices, and then the arguments."""
    body, unpack = jitable(signature.body), unpacker(signature.kind, Int32)

    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        thread = i32(cuda.grid(1))
        while thread < i32(word(table, at)):
            body((thread,), *unpack(table, at + 1, table, i32(0)))
            thread += i32(cuda.gridsize(1))

    return jit(kernel, THREADS, blocks=8)
