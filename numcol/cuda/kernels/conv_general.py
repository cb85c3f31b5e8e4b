"""The general convolution on the GPU: a thread owns an output."""

import functools
from typing import Any

from numcol.cuda.primitives import overlap
from numcol.cuda.toolchain import cuda
from numcol.jit import conv_general
from numcol.jit.tables import Table, word


@functools.cache
def build(form: conv_general.Form) -> Any:
    convolve, at = conv_general.convolve_one(form), conv_general.address_count(len(form.by_value))

    @cuda.jit
    def kernel(table: Table) -> None:
        if not overlap.await_earlier_kernels():
            return
        outputs, columns = word(table, at), word(table, at + 1)
        for output in range(cuda.grid(1), outputs, cuda.gridsize(1)):
            convolve(table, at + 2, table, output // columns, output % columns)

    return kernel
