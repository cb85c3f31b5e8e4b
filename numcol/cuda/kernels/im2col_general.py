"""The general im2col on the GPU: a thread owns an entry of the columns."""

import functools
from typing import Any

from numcol.cuda.primitives import overlap
from numcol.cuda.toolchain import cuda
from numcol.jit import general
from numcol.jit.general import read_header
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, word


@functools.cache
def build(itemsize: int) -> Any:
    copy = general.copy_entry(itemsize)

    @cuda.jit
    def kernel(table: Table) -> None:
        if not overlap.await_earlier_kernels():
            return
        for entry in range(cuda.grid(1), read_header(table, FIRST_RECORD).elements, cuda.gridsize(1)):
            copy(table, word(table, SOURCE), word(table, TARGET), entry)

    return kernel
