"""The kernel of every function of windows: a few graphs, with a barrier between one and the next."""

import functools
from typing import Any

from numcol.cuda.primitives import dependent_launch, shared
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.cuda.twins import block
from numcol.jit.graph.emit import as_primitive
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.interpret import Space
from numcol.jit.tables import Table

_SHARED = shared.pointer, Space(block.load_shared, block.store_shared)


@functools.cache
def build(phases: tuple[Expression, ...], threads: int, blocks: int) -> Any:
    """`blocks` must fit a multiprocessor at once, which limits the registers."""
    count = len(phases)
    first, second, third, fourth, fifth, sixth = (
        as_primitive(phases[min(at, count - 1)], _SHARED) for at in range(6)
    )

    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        arguments = table, cuda.blockIdx.x, cuda.threadIdx.x
        first(arguments)
        if count > 1:
            cuda.syncthreads()
            second(arguments)
        if count > 2:
            cuda.syncthreads()
            third(arguments)
        if count > 3:
            cuda.syncthreads()
            fourth(arguments)
        if count > 4:
            cuda.syncthreads()
            fifth(arguments)
        if count > 5:
            cuda.syncthreads()
            sixth(arguments)

    return jit(kernel, threads, blocks)
