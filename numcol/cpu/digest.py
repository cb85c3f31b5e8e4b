"""Digests of memory, at the speed of reading it. They tell whether it has changed, not who changed it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import uint64

from numcol.cpu.primitives.indexing import indexing
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit.primitives import inlined
from numcol.jit.tables import word

_PIECE = 128 << 10  # bytes
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
(_load, _store), (_load_byte, _) = indexing(np.dtype(np.uint64)), indexing(np.dtype(np.uint8))


@inlined()
def _mixed(bits: Any, place: int) -> Any:
    """One to one, so a change of one word always shows. Changes of several cancel only by chance."""
    bits = uint64(bits) + uint64(place) * _ODD
    bits = (bits ^ (bits >> _HALF)) * _ODD
    return bits ^ (bits >> _HALF)


def _digest(table: int, _: int, digests: int, __: int, scratch: int, thread: int, threads: int) -> None:
    pieces = word(table, 0)
    for piece in range(pieces * thread // threads, pieces * (thread + 1) // threads):
        address, size, total = word(table, 2 * piece + 1), word(table, 2 * piece + 2), uint64(0)
        for place in range(size >> 3):
            total += _mixed(_load(address, place), place)
        for place in range(size & -8, size):
            total += _mixed(_load_byte(address, place), place)
        _store(digests, piece, total)


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_digest)


def change_finder(spans: Sequence[tuple[int, int]]) -> Callable[[], set[int]]:
    """For pairs of an address and a size. Its function gives the places of those that differ from now."""
    pieces = [
        (place, address + start, min(size - start, _PIECE))
        for place, (address, size) in enumerate(spans)
        for start in range(0, size, _PIECE)
    ]
    records = np.array(pieces, np.int64).reshape(-1, 3)
    table = np.append(len(pieces), records[:, 1:])
    launch = threads.launcher(_kernel(), table, 0, len(pieces), sum(size for _, size in spans))

    def digests() -> np.ndarray:
        launch(0, (found := np.empty(len(pieces), np.uint64)).ctypes.data, 0, 0)
        return found

    known = digests()
    return lambda: set(records[digests() != known, 0].tolist())
