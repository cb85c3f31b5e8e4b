"""The cache lines that a tile touches, in the order of memory, for the kernel to prefetch."""

from collections.abc import Iterable

import numpy as np

from numcol.cpu.patterns.records import FETCHED
from numcol.host import LINE
from numcol.indexmath import ceil_div

Ranges = tuple[np.ndarray, np.ndarray]  # starts and stops


def joined(starts: np.ndarray, stops: np.ndarray) -> Ranges:
    """In order, with those joined that are less than a line apart."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] >= stops[:-1] + LINE
    return np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])


def of_elements(itemsize: int, axes: Iterable[np.ndarray]) -> Ranges:
    """The elements at every sum of one offset from each axis. An axis lists its offsets in order."""
    starts, stops = np.zeros(1, np.int64), np.full(1, itemsize)
    for offsets in sorted(axes, key=lambda offsets: np.diff(offsets[:2]).sum()):  # so that ranges join early
        starts, stops = joined(np.add.outer(offsets, starts).ravel(), np.add.outer(offsets, stops).ravel())
    return starts, stops


def _touched(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The first of every few lines, wherever in a line the array starts."""
    first = starts // LINE
    counts = ceil_div(ceil_div(stops, LINE) + 1 - first, FETCHED)
    return FETCHED * np.arange(counts.sum()) + (first + FETCHED * (counts - counts.cumsum())).repeat(counts)


def listed(source: Ranges, target: Ranges) -> np.ndarray:
    """As a `Tile` has them. Those that 32 bits cannot reach wrap round, which only wastes a prefetch."""
    return np.append(2 * _touched(*source), 2 * _touched(*target) + 1).astype(np.int32)
