"""Plans how a block copies a box of an array to or from shared memory, as it is, in chunks of 16 bytes.

A box is *rows* of contiguous bytes. Each lies as far past a multiple of 16 in shared memory as in its array.
So any box moves in aligned chunks, and an element's place in it is still linear in the element's indices.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Extents, Unsuitable, shrink
from numcol.cuda.runtime.launch import CHUNK, SECTOR, Limits
from numcol.jit.tables import Divisor, divisor, words_in

MOST_THREADS = 256
MOST_DIMS = 5  # that number the rows
ABSENT = 1 << 27  # added to a place in shared memory, it marks what is not there
_MOST_LANES, _CHUNKS_PER_LANE = 8, 4  # of one of many rows, which a thread must find
_BANKS, _BANK_BYTES = 32, 4

Side = tuple[int, int]  # of a box: an extent, and a step in bytes


class RowDim(NamedTuple):
    extent: Divisor
    step: int  # in the array
    pitch: int  # in shared memory


class Rows(NamedTuple):
    """`MOST_DIMS` of `RowDim` follow."""

    start: int  # in shared memory
    rows: int
    length: int
    lanes: Divisor  # threads that share a row
    height: int  # rows that the block copies at once
    dims: int


class Box:
    """A box's layout in shared memory. A row may span `gap` bytes that are not in the box; if that is None,
    it has only the first `joined` dimensions."""

    def __init__(
        self, dims: Sequence[Side], itemsize: int, gap: int | None = SECTOR, joined: int = 0
    ) -> None:
        self.pitches = [0] * len(dims)
        self.row_dims: list[tuple[int, int, int]] = []
        self.length = self.size = itemsize
        self.low = 0  # its lowest byte, from its first element
        self.zero = 0  # that element, from its start in shared memory
        for index in sorted(range(len(dims)), key=lambda index: abs(dims[index][1])):
            extent, step = dims[index]
            if extent == 1:
                continue
            pitch = abs(step)
            if index < joined or (gap is not None and not self.row_dims and pitch <= self.length + gap):
                self.length += (extent - 1) * pitch
            else:
                pitch += round_up(self.size + CHUNK - 1 - pitch, CHUNK)
                pitch += CHUNK * (pitch % (2 * CHUNK) == 0)  # spreads the rows over the banks
                self.row_dims.append((extent, abs(step), pitch))
            self.size += (extent - 1) * pitch
            self.pitches[index] = pitch if step >= 0 else -pitch
            if step < 0:
                self.low, self.zero = self.low + (extent - 1) * step, self.zero + (extent - 1) * pitch
        self.rows = math.prod(extent for extent, _, _ in self.row_dims)
        self.room = round_up(self.size + CHUNK - 1, CHUNK)

    def records(self, start: int, threads: int, limits: Limits) -> list[Any]:
        if any(step >= 2**31 for _, step, _ in self.row_dims):
            raise Unsuitable
        chunks, least = ceil_div(self.length, CHUNK), scaled(_MOST_LANES, limits)
        lanes = max(threads // self.rows, min(least, max(2, chunks // _CHUNKS_PER_LANE)))
        if self.rows > 1:
            lanes = 1 << lanes.bit_length() - 1
        dims = [RowDim(divisor(extent), step, pitch) for extent, step, pitch in self.row_dims]
        rows = Rows(start, self.rows, self.length, divisor(lanes), threads // lanes, len(dims))
        return [rows, *filled(dims, RowDim, MOST_DIMS)]


def filled(records: Sequence[Any], kind: Any, count: int) -> list[Any]:
    """Followed by blanks, up to the `count` for which a table has room."""
    if len(records) > count:
        raise Unsuitable
    return [*records, *[[0] * words_in(kind)] * (count - len(records))]


def scaled(count: int, limits: Limits) -> int:
    """A real GPU's `count` of threads or bytes, for a simulator's smaller blocks."""
    return ceil_div(count * limits.threads, 512)


def largest(
    full: Extents, start: Extents, fits: Callable[[Extents], bool], cost: Callable[[Extents], float]
) -> Extents:
    """Shrinks a tile from `start` until it fits, and then gives what room is left to one side."""
    extents = shrink(start, fits, cost)

    def lengthened(at: int) -> Extents:
        def with_side(length: int) -> Extents:
            return [*extents[:at], ceil_div(full[at], ceil_div(full[at], length)), *extents[at + 1 :]]

        lengths = range(extents[at], min(2 * extents[at], full[at]) + 1)
        return with_side(lengths[bisect.bisect(lengths, False, 1, key=lambda n: not fits(with_side(n))) - 1])

    return min([extents, *filter(fits, map(lengthened, range(len(full))))], key=cost)


def array_bytes(dims: Iterable[Side], itemsize: int, alignment: int) -> int:
    """Of an array whose boxes can be read: it must start with an aligned chunk."""
    ends = [(extent - 1) * step for extent, step in dims]
    if alignment % CHUNK or min(ends, default=0) < 0:
        raise Unsuitable
    return sum(ends) + itemsize


def conflicts(places: np.ndarray, itemsize: int) -> float:
    """The cycles that shared memory takes for an access, on average. Each row has the places of one warp."""
    words = np.unique(np.arange(len(places))[:, None] << 32 | places % 2**32 // max(itemsize, _BANK_BYTES))
    banks = _BANKS * _BANK_BYTES // max(itemsize, _BANK_BYTES)
    counts = np.bincount((words >> 32) * banks + words % banks, minlength=len(places) * banks)
    return float(counts.reshape(-1, banks).max(axis=1).mean())


def block_size(items: int, limits: Limits) -> int:
    """For so many items of equal work, which the threads take in turns."""
    most = scaled(MOST_THREADS, limits)
    return max(round_up(ceil_div(items, ceil_div(items, most)), limits.warp), most // 2)
