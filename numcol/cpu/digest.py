"""Notices changes in memory, at the speed of reading it."""

import functools
from collections.abc import Sequence

import numpy as np
from numba import uint64

from numcol.cpu.primitives.indexing import indexing
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit.digests import mixed, pieces_of
from numcol.jit.tables import word

_PIECE = 128 << 10  # bytes
(_load, _store), (_load_byte, _) = indexing(np.dtype(np.uint64)), indexing(np.dtype(np.uint8))


def _digest(table: int, _: int, digests: int, __: int, scratch: int, thread: int, threads: int) -> None:
    pieces = word(table, 0)
    for piece in range(pieces * thread // threads, pieces * (thread + 1) // threads):
        address, size, total = word(table, 3 * piece + 1), word(table, 3 * piece + 2), uint64(0)
        for place in range(size >> 3):
            total += mixed(_load(address, place), uint64(place))
        for place in range(size & -8, size):
            total += mixed(uint64(_load_byte(address, place)), uint64(place))
        _store(digests, piece, total)


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_digest)


class ChangeFinder:
    """For pairs of an address and a size."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        self._pieces = pieces_of(spans, _PIECE)
        table, work = np.append(len(self._pieces), self._pieces), sum(size for _, size in spans)
        self._launch = threads.launcher(_kernel(), table, 0, len(self._pieces), work)
        self._known = self._digests()

    def _digests(self) -> np.ndarray:
        self._launch(0, (found := np.empty(len(self._pieces), np.uint64)).ctypes.data, 0, 0)
        return found

    def changes(self) -> list[int]:
        """The places of the spans that have changed since the last look."""
        before, self._known = self._known, self._digests()
        return sorted(set(self._pieces[before != self._known, 2].tolist()))
