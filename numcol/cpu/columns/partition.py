"""Cuts a call's target into tiles, one axis at a time, and sorts the tiles into *kinds*.

Tiles of one kind differ only in their offsets, so they share a program. No two tiles write the same element,
and col2im's depend on the plan alone, so any number of threads gives the same bits.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, place, reach, span
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.cpu.columns.geometry import Segment, segments
from numcol.ops.columns.plan import Axis

_MOST_BORDER_TILES = 512  # along one axis: each is planned by itself

# From (axis, first pixel, end, the padding's segments) to a tile's kind, and the window that it counts from.
Classify = Callable[[Axis, int, int, Sequence[Segment]], tuple[Hashable, int]]


class AxisTiles(NamedTuple):
    kinds: list[Any]
    kind: np.ndarray  # of each tile, as an index into `kinds`
    offsets: np.ndarray  # of each tile, in the source, the target and the weights


class WindowTile(NamedTuple):
    """A kind of im2col tile, along one axis."""

    windows: int
    taps: int
    segments: tuple[Segment, ...]  # positions count from the tile's first, pixels from its offset
    inside: bool  # whether it reads no padding


def _ranges(count: int, extent: int, least: int) -> np.ndarray:
    """The (start, length) of each tile."""
    starts = np.arange(0, max(count - max(least, 1), 0) + 1, extent)
    return np.stack([starts, np.diff(starts, append=count)])


def window_tiles(
    axis: Axis, extents: tuple[int, int], phases: int = 1, least: tuple[int, int] = (1, 1)
) -> AxisTiles:
    """For im2col: tiles of `extents` (windows, taps), the last with at least `least`.

    The positions that a tile reads are rounded up to a multiple of `phases`.
    """
    across, down = map(_ranges, (axis.windows, axis.kernel), extents, least)
    window, window_counts = across.repeat(down.shape[1], 1)
    tap, tap_counts = np.tile(down, across.shape[1])
    low = place(window, tap, axis.stride, axis.dilation) - axis.before
    extent = ceil_div(reach(window_counts, tap_counts, axis.stride, axis.dilation), phases) * phases
    inside = (low >= 0) & (low + extent <= axis.size)
    interior = inside & (window_counts == extents[0]) & (tap_counts == extents[1])
    on_border = np.flatnonzero(~interior).tolist()
    if len(on_border) > _MOST_BORDER_TILES:
        raise Unsuitable

    kinds: dict[WindowTile, int] = {}
    kind, pixel = np.zeros(len(low), np.int64), np.clip(low, 0, axis.size)
    for index in np.flatnonzero(interior)[:1].tolist() + on_border:
        start = int(low[index])
        read = segments(start, start + int(extent[index]), axis.size, axis.border)
        # Counting from the first pixel read gives one kind to the tiles that lie wholly in a mirror image.
        pixel[index] = base = read[0].pixel if read else pixel[index]
        relative = tuple(
            Segment(at - start, length, first - base, slope) for at, length, first, slope in read
        )
        budget.spend(8 + 5 * len(read))
        found = WindowTile(int(window_counts[index]), int(tap_counts[index]), relative, bool(inside[index]))
        kind[index] = kinds.setdefault(found, len(kinds))
    cols = window * axis.window_step + tap * axis.tap_step
    return AxisTiles(list(kinds), kind, np.stack([pixel * axis.pixel_step, cols, 0 * cols], 1))


def pixel_tiles(axis: Axis, extent: int, classify: Classify, least: int = 1) -> AxisTiles:
    """For col2im: tiles of about `extent` pixels. Those at the ends have at least `least`."""
    # Tiles start where windows do, or at fixed steps from there, so that the interior ones have few kinds.
    low = np.zeros(1, np.int64)
    if extent < axis.size:
        period = max(1, extent // axis.stride) * axis.stride
        periods = np.arange(-(axis.before % axis.stride), axis.size, period)
        low = np.add.outer(periods, np.arange(0, min(period, axis.size + axis.stride), extent)).ravel()
        low = np.concatenate([[0], low[(low >= least) & (low <= axis.size - least)]])
    high = np.append(low[1:], axis.size)

    stop, border = axis.reach - axis.before, axis.border
    padding = segments(-axis.before, 0, axis.size, border) + segments(axis.size, stop, axis.size, border)
    margin = max(axis.before, stop - axis.size, 0) + 1 if padding else 0  # pixels that padding may map to
    interior = low >= max(span(axis.kernel, axis.dilation) - 1 - axis.before, margin, axis.before > 0)
    interior &= high <= min(axis.windows * axis.stride - axis.before, axis.size - max(margin, 1))
    keys = np.where(interior, (low + axis.before) % axis.stride, -1 - np.arange(len(low)))
    _, examples, example_of = np.unique(keys, return_index=True, return_inverse=True)
    if len(examples) > _MOST_BORDER_TILES:
        raise Unsuitable

    budget.spend(100 + len(examples) * (20 + 3 * len(padding)))
    kinds: dict[Hashable, int] = {}
    # Writing a kind's programs will cost at least half as much as classifying it, hence the 1.5.
    found = [classify(axis, int(low[i]), int(high[i]), padding) for i in budget.paced(examples.tolist(), 1.5)]
    kind = np.array([kinds.setdefault(tile, len(kinds)) for tile, _ in found])[example_of]
    window = np.array([base for _, base in found])[example_of]
    window += (low - low[examples][example_of]) // axis.stride
    offsets = window * axis.window_step, low * axis.pixel_step, window * axis.window_weight_step
    return AxisTiles(list(kinds), kind, np.stack(offsets, 1))


def all_tiles(axes: Sequence[AxisTiles], origin: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For each tile, in the target's order: its index in the product of the axes' kinds, and its offsets."""
    kind, offsets = np.zeros(1, np.int64), np.array([origin], np.int64)
    for axis in axes:
        kind = np.add.outer(kind * len(axis.kinds), axis.kind).ravel()
        offsets = (offsets[:, None] + axis.offsets).reshape(-1, 3)
    order = np.argsort(offsets[:, 1], kind="stable")
    return kind[order], offsets[order]
