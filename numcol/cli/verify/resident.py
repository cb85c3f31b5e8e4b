"""Arrays that stay on a GPU between calls, with no other library's help.

A convolution borrows its workspace from its input's library. Numba's allocator can take longer than the
convolution itself, so these arrays have a pool, as PyTorch's and CuPy's do.
"""

import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from numcol.cuda.runtime import driver
from numcol.runtime import arrays, transfer
from numcol.runtime.arrays import NUMPY, Array, Library


class Resident:
    """What numcol's functions take as an array. `spare` is the pool of the calls that it comes first in."""

    def __init__(self, block: Array) -> None:
        self.block = block
        self.spare: defaultdict[Any, list[Array]] = defaultdict(list)

    @classmethod
    def of(cls, values: np.ndarray, device: int) -> "Resident":
        return cls(transfer.copied(NUMPY.view(values, "values"), device))

    def fetch(self) -> np.ndarray:
        """Its values, once the work that is queued on it is over."""
        return transfer.to_numpy(self.block)


class _Residents(Library):
    def view(self, value: Any, name: str) -> Array:
        block = value.block
        return Array(value, self, block.address, block.shape, block.strides, block.dtype, block.device)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        spare = like.owner.spare[shape, dtype]
        lent = Resident(spare.pop() if spare else transfer.empty(shape, dtype, like.device))
        # All work is on one stream, so the next borrower's follows this one's.
        weakref.finalize(lent, spare.append, lent.block).atexit = False
        return self.view(lent, "result")

    def stream(self, array: Array) -> int:
        return driver.PER_THREAD_STREAM


arrays.register(Resident, _Residents())
