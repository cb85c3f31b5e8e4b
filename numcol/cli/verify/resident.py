"""Arrays that stay on a GPU between timed calls, without PyTorch or CuPy.

A convolution allocates its workspace through its input's library. Numba's allocator can take longer than the
convolution itself, so these arrays have a memory pool, as PyTorch's and CuPy's do.
"""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from numcol.cuda.runtime import driver
from numcol.runtime import arrays, transfer
from numcol.runtime.arrays import NUMPY, Array, Library


class Resident:
    """A GPU array. A call that has it as the first argument allocates from `pool`, by shape and dtype."""

    def __init__(self, block: Array) -> None:
        self.block = block
        self.pool: defaultdict[Any, list[Array]] = defaultdict(list)

    @classmethod
    def of(cls, values: np.ndarray, device: int) -> "Resident":
        return cls(transfer.copied(NUMPY.view(values, "values"), device))

    def fetch(self) -> np.ndarray:
        """Copies it to the host, after the work that is queued on it."""
        return transfer.to_numpy(self.block)


class _Residents(Library):
    def view(self, value: Any, name: str) -> Array:
        block = value.block
        return Array(value, self, block.address, block.shape, block.strides, block.dtype, block.device)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        pool = like.owner.pool[shape, dtype]
        lent = Resident(pool.pop() if pool else transfer.empty(shape, dtype, like.device))
        # All work is on one stream, so a block can be reused before its kernels have finished.
        weakref.finalize(lent, pool.append, lent.block).atexit = False
        return self.view(lent, "result")

    def stream(self, array: Array) -> int:
        return driver.PER_THREAD_STREAM


arrays.register(Resident, _Residents())
