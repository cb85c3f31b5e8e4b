"""The general convolution on the GPU: a thread owns an output."""

import functools
from typing import Any

from numcol.cuda.primitives import dependent_launch
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.tables import Table, word
from numcol.ops.conv import algorithm


@functools.cache
def build(form: algorithm.Form) -> Any:
    convolve, at = algorithm.convolve_one(form), algorithm.address_count(len(form.by_value))

    @cuda.jit
    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        outputs, columns = word(table, at), word(table, at + 1)
        for output in range(cuda.grid(1), outputs, cuda.gridsize(1)):
            convolve(table, at + 2, table, output // columns, output % columns)

    return kernel
