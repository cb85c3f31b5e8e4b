"""The general col2im on the GPU: a thread owns a pixel."""

import functools
from typing import Any

import numpy as np

from numcol.core.dtypes import Reduction
from numcol.cuda.primitives import dependent_launch
from numcol.cuda.runtime.toolchain import cuda
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, WEIGHTS, Table, word
from numcol.ops.columns import algorithm
from numcol.ops.columns.algorithm import STATE_WORDS, read_header


@functools.cache
def build(reduction: Reduction) -> Any:
    gather = algorithm.gather_pixel(reduction)

    @cuda.jit
    def kernel(table: Table) -> None:
        if not dependent_launch.await_earlier_kernels():
            return
        state = cuda.local.array(STATE_WORDS, np.int64)
        for pixel in range(cuda.grid(1), read_header(table, FIRST_RECORD).elements, cuda.gridsize(1)):
            gather(table, word(table, SOURCE), word(table, TARGET), word(table, WEIGHTS), pixel, state)

    return kernel
