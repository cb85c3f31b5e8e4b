"""What the planners' estimates share. They count a multiprocessor's cycles, and were fitted on an H200."""

from collections.abc import Iterable
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.cuda.runtime.launch import CACHE_LINE, Launch

_CACHED_BYTES, _UNCACHED_BYTES = 30e6, 55e6  # of both arrays: the second-level cache keeps all, or little
_CACHED_WRITE, _CACHED_READ, _UNCACHED = 0.065, 0.01, 0.057  # for each byte


class Estimate(NamedTuple):
    cycles: float
    launch: Launch


def overlapped(*cycles: float) -> float:
    """Of work in different units, which mostly hides behind the longest."""
    return float(sum(each**2.5 for each in cycles) ** 0.4)


def uncached(moved: float) -> float:
    """The share of so many bytes that goes through the GPU's memory."""
    return min(max((moved - _CACHED_BYTES) / (_UNCACHED_BYTES - _CACHED_BYTES), 0), 1)


def memory(read: float, written: float) -> float:
    """For all multiprocessors together."""
    cold = uncached(read + written)
    return (1 - cold) * (read * _CACHED_READ + written * _CACHED_WRITE) + cold * (read + written) * _UNCACHED


def lines(dims: Iterable[LoopDim], entries: int, itemsize: int) -> int:
    """The cache lines that a warp touches, for `entries` that are neighbours along `dims`: a cycle each."""
    taken = []
    for extent, (step,) in dims:
        taken.append((abs(step), min(extent, entries)))
        entries = ceil_div(entries, extent)
    pieces, length = 1, itemsize
    for step, count in sorted(taken):
        if step < length + CACHE_LINE:
            length += (count - 1) * step
        else:
            pieces *= count
    return min(pieces * ceil_div(length, CACHE_LINE), 32)
