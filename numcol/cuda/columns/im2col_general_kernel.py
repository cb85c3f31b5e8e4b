"""The general im2col on the GPU: a thread owns an entry of the columns."""

import functools
from typing import Any

from numcol.cuda.primitives import dependent_launch
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, Table, word
from numcol.ops.columns import algorithm
from numcol.ops.columns.algorithm import read_header


@functools.cache
def build(itemsize: int) -> Any:
    copy = algorithm.copy_entry(itemsize)

    @cuda.jit
    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        for entry in range(cuda.grid(1), read_header(table, FIRST_RECORD).elements, cuda.gridsize(1)):
            copy(table, word(table, SOURCE), word(table, TARGET), entry)

    return kernel
