"""The cache lines that a tile touches, in the order of memory, for the kernel to prefetch."""

from collections.abc import Iterable

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.columns.shuffles.records import PREFETCH_LINES
from numcol.jit.host import LINE

Ranges = tuple[np.ndarray, np.ndarray]  # starts and stops


def merged(starts: np.ndarray, stops: np.ndarray) -> Ranges:
    """Sorts ranges, and merges those that are less than a line apart."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = starts[1:] >= stops[:-1] + LINE
    return np.concatenate([starts[:1], starts[1:][apart]]), np.concatenate([stops[:-1][apart], stops[-1:]])


def element_ranges(itemsize: int, axes: Iterable[np.ndarray]) -> Ranges:
    """The elements at every sum of one offset from each axis. An axis lists its offsets in order."""
    axes = list(axes)
    starts = np.array([sum(offsets[0] for offsets in axes if len(offsets) == 1)], np.int64)
    stops, longer = starts + itemsize, [offsets for offsets in axes if len(offsets) != 1]
    for offsets in sorted(longer, key=lambda own: len(own) and own[1] - own[0]):  # so that ranges merge early
        starts, stops = merged(np.add.outer(offsets, starts).ravel(), np.add.outer(offsets, stops).ravel())
    return starts, stops


def _touched(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The first of every `PREFETCH_LINES` lines of each range, wherever in a line the array starts."""
    first = starts // LINE
    counts = ceil_div(ceil_div(stops, LINE) + 1 - first, PREFETCH_LINES)
    return PREFETCH_LINES * np.arange(counts.sum()) + (
        first + PREFETCH_LINES * (counts - counts.cumsum())
    ).repeat(counts)


def line_list(source: Ranges, target: Ranges) -> np.ndarray:
    """Encoded as in `Tile.lines`. A line beyond 32 bits wraps round, which only wastes a prefetch."""
    return np.append(2 * _touched(*source), 2 * _touched(*target) + 1).astype(np.int32)
