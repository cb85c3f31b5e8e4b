"""The box of pixels that a block of `col2im_boxes` owns.

Axis i is two dimensions: 2i is a pixel's quotient by the stride, and 2i + 1 the remainder, its *phase*. A box
has an extent in each, and its threads can count through it in the order of either array.
"""

import math
from collections.abc import Sequence

from numcol.core.indexmath import ceil_div, span
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.runtime.launch import CACHE_LINE
from numcol.ops.columns.plan import Axis

_MOST_ROWS = 8  # of a box; more would leave its rows too short
_NEVER = 2**62  # a step that sorts last


def rotates(axis: Axis, last: Axis) -> bool:
    """Whether windows overlap, and each is contiguous in the columns along this axis, with several taps in a
    cache line. Neighbouring threads should then read the same window at the same time."""
    narrow = last.kernel > last.stride // last.dilation and abs(last.tap_step) < CACHE_LINE
    return narrow and axis.kernel > 1 and abs(axis.tap_step) < abs(last.window_step)


def moving_axis(axes: Sequence[Axis], pixels: int, cols_bytes: int) -> int:
    """The axis of a thread's `pixels`: the first spatial one, or a plain one that shares its weights."""
    widest = max(abs(axis.pixel_step) for axis in axes) or 1

    def usefulness(index: int) -> float:
        axis = axes[index]
        count, step = ceil_div(axis.size, axis.stride), abs(axis.window_step)
        if index < PLAIN_AXES:
            lengthens_reads = cols_bytes < step < CACHE_LINE
        else:
            lengthens_reads = index == len(axes) - 1 and step < abs(axis.tap_step)
        busy = count / (ceil_div(count, pixels) * pixels)
        return busy + 0.3 * lengthens_reads + 0.1 * abs(axis.pixel_step) / widest

    return max(
        (index for index in range(PLAIN_AXES + 1) if not axes[index].window_weight_step), key=usefulness
    )


def _grown(extents: Sequence[int], counts: Sequence[int], order: Sequence[int], threads: int) -> list[int]:
    """Takes whole dimensions in order, then an even share of the next, up to a box of `threads`."""
    grown = list(extents)
    for dim in order:
        room = threads // math.prod(grown) * grown[dim]
        grown[dim] = max(grown[dim], ceil_div(counts[dim], ceil_div(counts[dim], max(room, 1))))
        if room < counts[dim]:
            break
    return grown


def dim_extents(axes: Sequence[Axis]) -> list[int]:
    return [
        count for axis in axes for count in (ceil_div(axis.size, axis.stride), min(axis.stride, axis.size))
    ]


def _orders(axes: Sequence[Axis], counts: Sequence[int]) -> tuple[list[int], list[int]]:
    """The dimensions that have a range, innermost first: in the columns, and in the image."""
    in_image = [abs(step) for axis in axes for step in (axis.pixel_step * axis.stride, axis.pixel_step)]
    in_cols = []
    for axis in axes:
        taps = abs(axis.tap_step) if axis.kernel > 1 else _NEVER
        overlapping = axis.stride < span(axis.kernel, axis.dilation)
        in_cols += [min(abs(axis.window_step), taps * axis.stride if overlapping else _NEVER), taps]
    used = [dim for dim, count in enumerate(counts) if count > 1]
    return sorted(used, key=in_cols.__getitem__), sorted(used, key=in_image.__getitem__)


def pieces(axes: Sequence[Axis], counts: Sequence[int]) -> tuple[int, int]:
    """How many separate pieces of the columns are read at once in the image's order, and their length."""
    reading, writing = _orders(axes, counts)
    if not reading:
        return 1, 1
    return math.prod(counts[dim] for dim in writing[: writing.index(reading[0])]), counts[reading[0]]


def choose(axes: Sequence[Axis], counts: Sequence[int], threads: int) -> tuple[list[int], ...]:
    """From the dimensions' extents: the box's, and its orders for reading and writing, innermost first."""
    (reading, writing), last, extents = _orders(axes, counts), axes[-1], [1] * len(counts)
    if pieces(axes, counts)[0] <= 2:  # two streams cost no more than one, so read in the image's order
        reading = writing
        channels = [
            d for d in writing if d < 2 * PLAIN_AXES and abs(axes[d // 2].pixel_step) < abs(last.pixel_step)
        ]
        extents = _grown(extents, counts, channels, threads)
    else:
        # Whole sectors of the image, and pieces of the columns as long as the rest of the block allows.
        room = max(1, math.isqrt(threads) // (2 if rotates(last, last) else 1))
        for dim in writing:
            extents[dim] = min(counts[dim], room)
            room //= extents[dim]

    # Where a window is one piece of the columns, the pixels that it covers should read it together.
    for index in range(len(axes) - 2, PLAIN_AXES - 1, -1):
        if rotates(axes[index], last):
            rows = min(_MOST_ROWS, span(axes[index].kernel, axes[index].dilation))
            room = min(math.prod(extents) * rows, threads // min(_MOST_ROWS, last.kernel))
            extents = _grown(extents, counts, [dim for dim in writing if dim // 2 == index], room)
    return _grown(extents, counts, reading, threads), reading, writing
