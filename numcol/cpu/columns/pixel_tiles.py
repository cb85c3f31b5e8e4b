"""Cuts an image into tiles for col2im, and finds those that are alike.

No two tiles share a pixel, and they depend on the plan alone, so any number of threads gives the same bits.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numba.extending import register_jitable

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import span, steps_within
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.cpu.columns.strided import staging
from numcol.cpu.columns.strided.instructions import AxisTiles
from numcol.cpu.columns.strided.staging import Segment
from numcol.jit import tables
from numcol.ops.columns.plan import Axis

_MOST_BORDER_TILES = 512

# From (axis, first pixel, end, what the axis' padding shows) to a tile's kind and the window it counts from.
Describe = Callable[[Axis, int, int, Sequence[Segment]], tuple[Hashable, int]]


def constants(reduction: Reduction, fill: bytes) -> list[int]:
    """Those of a `moves.Header`."""
    numbers = (np.array(number, reduction.accumulator).tobytes() for number in (reduction.identity, 1))
    return [*tables.element_words(fill), *(tables.element_words(number).low for number in numbers)]


@register_jitable
def showing(segment: Segment, low: int, high: int) -> Segment:
    """The part of a segment that shows pixels low to high - 1."""
    if segment.slope == 0:
        return Segment(
            segment.position, segment.length if low <= segment.pixel < high else 0, segment.pixel, 0
        )
    start, low, high = (
        (segment.pixel, low, high) if segment.slope > 0 else (-segment.pixel, 1 - high, 1 - low)
    )
    first, stop = steps_within(start, 1, low, high, segment.length)
    return Segment(
        segment.position + first, stop - first, segment.pixel + first * segment.slope, segment.slope
    )


def axis_tiles(axis: Axis, extent: int, border: int, describe: Describe, least: int = 1) -> AxisTiles:
    """Tiles of about `extent` pixels. Those at the ends have at least `least`."""
    # Tiles start where windows do, or at fixed steps from there, so that those in the middle are alike.
    if extent >= axis.size:
        low = np.zeros(1, np.int64)
    else:
        period = max(1, extent // axis.stride) * axis.stride
        periods = np.arange(-(axis.before % axis.stride), axis.size, period)
        low = np.add.outer(periods, np.arange(0, min(period, axis.size + axis.stride), extent)).ravel()
        low = np.concatenate([[0], low[(low >= least) & (low <= axis.size - least)]])
    high = np.append(low[1:], axis.size)

    stop = axis.reach - axis.before
    padding = staging.segments(-axis.before, 0, axis.size, border) + staging.segments(
        axis.size, stop, axis.size, border
    )
    shown = max(axis.before, stop - axis.size, 0) + 1 if padding else 0
    usual = low >= max(span(axis.kernel, axis.dilation) - 1 - axis.before, shown, axis.before > 0)
    usual &= high <= min(axis.windows * axis.stride - axis.before, axis.size - max(shown, 1))
    keys = np.where(usual, (low + axis.before) % axis.stride, -1 - np.arange(len(low)))
    _, examples, example_of = np.unique(keys, return_index=True, return_inverse=True)
    if len(examples) > _MOST_BORDER_TILES:
        raise Unsuitable

    budget.spend(100 + len(examples) * (20 + 3 * len(padding)))
    kinds: dict[Hashable, int] = {}
    # Their programs will take at least half as long again.
    found = [describe(axis, int(low[i]), int(high[i]), padding) for i in budget.paced(examples.tolist(), 1.5)]
    kind = np.array([kinds.setdefault(tile, len(kinds)) for tile, _ in found])[example_of]
    window = (
        np.array([base for _, base in found])[example_of] + (low - low[examples][example_of]) // axis.stride
    )
    offsets = window * axis.window_step, low * axis.pixel_step, window * axis.window_weight_step
    return AxisTiles(list(kinds), kind, np.stack(offsets, 1))
