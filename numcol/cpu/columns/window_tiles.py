"""Cuts the windows and the taps of an axis into tiles for im2col, and finds those that are alike."""

from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, reach
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.cpu.columns.strided import staging
from numcol.cpu.columns.strided.instructions import AxisTiles
from numcol.cpu.columns.strided.staging import Segment
from numcol.ops.columns.plan import Axis

_MOST_BORDER_TILES = 512


class Kind(NamedTuple):
    """A tile along one axis."""

    windows: int
    taps: int
    shown: tuple[Segment, ...]  # positions count from the tile's first, pixels from its offset
    inside: bool


def _cut(count: int, extent: int, least: int) -> np.ndarray:
    """The (start, length) of each tile."""
    starts = np.arange(0, max(count - max(least, 1), 0) + 1, extent)
    return np.stack([starts, np.diff(starts, append=count)])


def axis_tiles(
    axis: Axis, extents: tuple[int, int], border: int, phases: int = 1, least: tuple[int, int] = (1, 1)
) -> AxisTiles:
    """`extents` has a tile's windows and taps, and `least` the last one's. It shows all phases equally."""
    across, down = map(_cut, (axis.windows, axis.kernel), extents, least)
    (window, window_counts), (tap, tap_counts) = (
        across.repeat(down.shape[1], 1),
        np.tile(down, across.shape[1]),
    )
    low = indexmath.place(window, tap, axis.stride, axis.dilation) - axis.before
    extent = ceil_div(reach(window_counts, tap_counts, axis.stride, axis.dilation), phases) * phases
    inside = (low >= 0) & (low + extent <= axis.size)
    usual = inside & (window_counts == extents[0]) & (tap_counts == extents[1])
    unusual = np.flatnonzero(~usual).tolist()
    if len(unusual) > _MOST_BORDER_TILES:
        raise Unsuitable

    kinds: dict[Kind, int] = {}
    kind, pixel = np.zeros(len(low), np.int64), np.clip(low, 0, axis.size)
    for index in np.flatnonzero(usual)[:1].tolist() + unusual:
        start = int(low[index])
        segments = staging.segments(start, start + int(extent[index]), axis.size, border)
        # Counting from a pixel that is shown makes tiles alike that lie wholly in one mirror image.
        pixel[index] = base = segments[0].pixel if segments else pixel[index]
        shown = tuple(
            Segment(at - start, length, first - base, slope) for at, length, first, slope in segments
        )
        budget.spend(8 + 5 * len(shown))
        found = Kind(int(window_counts[index]), int(tap_counts[index]), shown, bool(inside[index]))
        kind[index] = kinds.setdefault(found, len(kinds))
    cols = window * axis.window_step + tap * axis.tap_step
    return AxisTiles(list(kinds), kind, np.stack([pixel * axis.pixel_step, cols, 0 * cols], 1))
