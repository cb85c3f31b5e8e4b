"""Keeps the cells that one region hands to later ones, in a bounded amount of memory."""

import collections
import contextlib
import math
import tempfile
from collections.abc import Hashable
from typing import IO, Any

import numpy as np

from numcol.runtime import transfer
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import views
from numcol.tiling.site import Site

_HOST_BYTES, _GPU_BYTES = 16 << 20, 1 << 30


def _by_strides(array: Array) -> tuple[list[int], Array]:
    order = sorted(range(len(array.shape)), key=lambda axis: -abs(array.strides[axis]))
    return order, _permuted(array, order)


def _permuted(array: Array, order: list[int]) -> Array:
    return views.restrided(array, [array.shape[at] for at in order], [array.strides[at] for at in order])


class Stash(contextlib.AbstractContextManager["Stash"]):
    """What does not fit goes to a temporary file. That is read and written, since mapped pages would count
    as the process's memory."""

    def __init__(self, site: Site) -> None:
        self.site, self.room = site, _HOST_BYTES if site.device == HOST else _GPU_BYTES
        self.cells: dict[
            Hashable, tuple[list[int], int, Array | int]
        ] = {}  # the axes' order, the bytes, and where
        self.used, self.end = 0, 0  # of the memory, and of the file
        self.file: IO[bytes] | None = None
        self.holes: dict[int, list[int]] = collections.defaultdict(list)  # in the file, by size

    def __exit__(self, *exception: Any) -> None:
        if self.file:
            self.file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self.cells

    def put(self, key: Hashable, cell: Array, lasts: bool) -> None:
        """One that `lasts` leaves half of the memory to those that come and go."""
        order, cell = _by_strides(cell)
        size = math.prod(cell.shape) * cell.dtype.itemsize
        if self.used + size <= self.room >> lasts:
            self.site.copy(cell, kept := self.site.empty(cell.shape, cell.dtype))
            self.cells[key], self.used = (order, size, kept), self.used + size
            return
        self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115
        if not self.holes[size]:
            self.holes[size].append(self.end)
            self.end += size
        self.cells[key] = order, size, self.file.seek(self.holes[size].pop())
        self.file.write(transfer.copied(cell, HOST).owner.reshape(-1).view(np.uint8))

    def get(self, key: Hashable, target: Array) -> None:
        order, _, kept = self.cells[key]
        target = _permuted(target, order)
        if isinstance(kept, int):
            file: Any = self.file
            file.seek(kept)
            kept = transfer.empty(target.shape, target.dtype, HOST)
            file.readinto(kept.owner.reshape(-1).view(np.uint8))
        self.site.copy(kept, target)

    def drop(self, key: Hashable) -> None:
        if key in self.cells:
            _, size, kept = self.cells.pop(key)
            if isinstance(kept, int):
                self.holes[size].append(kept)
            else:
                self.used -= size
