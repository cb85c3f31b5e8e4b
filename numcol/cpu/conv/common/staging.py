"""Where a tile reads its pixels: in the image itself, or in a converted and padded copy in scratch memory.

Along each axis the copy is made of *slices* of evenly spaced pixels: one for all that the tile reads, one for
each phase of the stride, or one for each tap. So neither a stride nor a dilation copies what no tap reads.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import elementwise
from numcol.cpu.conv.common.elementwise import Conversion
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView
from numcol.cpu.conv.common.schedule import Box, Commands, Strided
from numcol.ops.conv.plan import PassDim
from numcol.ops.program import IMAGE

_MOST_SEGMENTS = 1024  # of one tile; more come only from padding that mirrors an axis again and again


class PixelAccess(NamedTuple):
    first: Strided  # the first tap of the first window, with steps (groups, channels, *windows)
    taps: list[np.ndarray]  # along each axis, each tap's offset from the first


class _Slices(NamedTuple):
    starts: Sequence[int]  # from the tile's first pixel
    step: int
    length: int

    @property
    def size(self) -> int:
        return len(self.starts) * self.length


class _Segment(NamedTuple):
    """Part of a slice: evenly spaced pixels of the image, or zeros."""

    which: int
    start: int
    length: int
    pixel: int  # -1 for zeros
    pixel_step: int
    slices: int = 1  # so many slices have such a segment, each a dilation further on


class StagingBuffer(NamedTuple):
    """Room for a tile's pixels."""

    array: Strided  # (groups, channels, *pixels in a slice, *slices)
    shape: list[int]
    slices: list[_Slices]
    access: PixelAccess


def in_place(commands: Commands, view: PassView, box: Box) -> PixelAccess:
    """`box` has the groups, the channels and the windows."""
    groups, channels, *windows = box
    axes = list(zip(view.dims, view.image.steps[FIRST_PIXEL:], strict=True))
    starts = [span.start * dim.stride - dim.before for span, dim in zip(windows, view.dims, strict=True)]
    fresh = []  # what the tiles before this one have not read
    for start, span, dim, size in zip(starts, windows, view.dims, view.sizes, strict=True):
        halo = max(indexmath.span(dim.kernel, dim.dilation) - dim.stride, 0) if span.start else 0
        fresh.append(range(max(start + halo, 0), min(start + indexmath.reach(len(span), *dim[:3]), size)))
    if all(fresh):
        unread = [groups, channels, *fresh]
        commands.prefetch(view.image.within(unread), [*map(len, unread)])
    steps = *view.image.steps[:FIRST_PIXEL], *(dim.stride * step for dim, step in axes)
    taps = [np.arange(dim.kernel) * (dim.dilation * step) for dim, step in axes]
    return PixelAccess(view.image.at([groups.start, channels.start, *starts]).with_steps(*steps), taps)


def _slices(dim: PassDim, windows: int, adjacent: bool) -> _Slices:
    """Whichever slicing copies least. With `adjacent`, neighbouring windows are neighbours in the copy."""
    kernel, stride, dilation = dim[:3]
    places, step = range(0, kernel * dilation, dilation), math.gcd(stride, dilation * (kernel > 1))
    phases = tuple(sorted({place % stride for place in places[:stride]}))
    choices = [
        _Slices((0,), step, ceil_div(indexmath.reach(windows, kernel, stride, dilation), step)),
        _Slices(phases, stride, windows + places[-1] // stride),
        _Slices(places, stride, windows),
    ]
    return min(choices[adjacent and step != stride :], key=lambda slices: slices.size)


def _padding_segments(positions: range, size: int, border: int) -> Iterator[tuple[int, int, int]]:
    """(length, first pixel, step) for each evenly spaced stretch of the pixels that padding repeats."""
    if border == indexmath.CONSTANT:
        yield len(positions), -1, 0
        return
    period = indexmath.border_period(size, border)
    step = 0 if border == indexmath.EDGE else positions.step % period
    while positions:
        phase = positions[0] % period
        stop, direction = (size, 1) if phase < size else (period, -1)
        length = min(ceil_div(stop - phase, step), len(positions)) if step else len(positions)
        yield length, indexmath.source_pixel(positions[0], size, border), direction * step
        positions = positions[length:]


@functools.lru_cache(maxsize=64)  # a grid's kinds of tile combine a few of each axis
def _segments(dim: PassDim, size: int, border: int, windows: range, slices: _Slices) -> list[_Segment]:
    first = windows.start * dim.stride - dim.before
    stop = first + indexmath.reach(len(windows), *dim[:3])
    if isinstance(slices.starts, range) and first >= 0 and stop <= size:
        return [_Segment(0, 0, slices.length, first, slices.step, dim.kernel)]
    segments: list[_Segment] = []
    for which, start in enumerate(slices.starts):
        positions = range(first + start, stop, slices.step)[: slices.length]
        low, high = indexmath.steps_within(positions.start, slices.step, 0, size, len(positions))
        at = 0
        for length, pixel, step in itertools.chain(
            _padding_segments(positions[:low], size, border),
            [(high - low, positions.start + low * slices.step, slices.step)],
            _padding_segments(positions[high:], size, border),
        ):
            if length:
                segments.append(_Segment(which, at, length, pixel, step))
            if len(segments) > _MOST_SEGMENTS:
                raise Unsuitable
            at += length
    return segments


def _tap_offsets(dim: PassDim, slices: _Slices, slice_step: int, step: int) -> np.ndarray:
    if isinstance(slices.starts, range):
        return np.arange(dim.kernel) * slice_step
    index, phase = np.divmod(np.arange(dim.kernel) * dim.dilation, slices.step)
    return np.searchsorted(slices.starts, phase) * slice_step + index * step


def allocate(
    commands: Commands, view: PassView, how: Conversion, box: Box, innermost: int, lanes: int, adjacent: bool,
    unfolds: bool = False,
) -> StagingBuffer:  # fmt: skip
    """A buffer for what `box` reads, with the GROUP, CHANNEL or FIRST_PIXEL axes innermost. Vectors of
    `lanes` may be read along those, past their end. If it `unfolds`, each tap along the last axis has a
    slice, so that its rows of windows lie end to end."""
    groups, channels, *windows = box
    slices = [_slices(dim, len(s), adjacent or unfolds) for dim, s in zip(view.dims, windows, strict=True)]
    if unfolds:
        kernel, stride, dilation = view.dims[-1][:3]
        slices[-1] = _Slices(range(0, kernel * dilation, dilation), stride, len(windows[-1]))
    rank, itemsize = len(windows), how.target.itemsize
    shape = [len(groups), len(channels), *(s.length for s in slices), *(len(s.starts) for s in slices)]
    within = range(FIRST_PIXEL + rank - 1, CHANNEL, -1)
    pixel_axes = [*within, *(axis + rank for axis in within)]
    if innermost == FIRST_PIXEL:
        copy = commands.array(shape, [*pixel_axes, CHANNEL, GROUP], itemsize, not adjacent)
        commands.allocate((lanes - 1) * itemsize)
        elementwise.clear(commands, how, [lanes - 1], copy.at([len(groups)]).with_steps(itemsize))
    else:
        padded = [round_up(size, lanes) if axis == innermost else size for axis, size in enumerate(shape)]
        order = innermost, GROUP + CHANNEL - innermost, *pixel_axes
        copy = commands.array(padded, order, itemsize, not adjacent)
        if padded != shape:  # stale bits may be subnormal, which is slow
            padded[innermost] = lanes
            last = copy.shifted(shape[innermost] // lanes * lanes * itemsize)
            elementwise.clear(commands, how, padded, last)
    axes = list(zip(view.dims, slices, copy.steps[-rank:], copy.steps[FIRST_PIXEL:-rank], strict=True))
    advances = (dim.stride // own.step * step for dim, own, _, step in axes)
    first = copy.with_steps(*copy.steps[:FIRST_PIXEL], *advances)
    return StagingBuffer(copy, shape, slices, PixelAccess(first, [_tap_offsets(*axis) for axis in axes]))


def fill(
    commands: Commands, view: PassView, how: Conversion, box: Box, copy: StagingBuffer, zeros: bool = True
) -> None:
    """Without `zeros`, constant padding is left out."""
    (groups, channels, *windows), (array, shape, slices, _) = box, copy
    segments = [
        _segments(dim, size, view.border, span, own)
        for dim, size, span, own in zip(view.dims, view.sizes, windows, slices, strict=True)
    ]
    shown, rank = [[segment for segment in axis if segment.pixel >= 0] for axis in segments], len(windows)
    if math.prod(map(len, shown)) > _MOST_SEGMENTS:
        raise Unsuitable
    for axis, own in enumerate(segments, FIRST_PIXEL):
        for segment in own:
            if segment.pixel < 0 and zeros:
                slab = list(shape)
                slab[axis], slab[axis + rank] = segment.length, 1
                start = segment.start * array.steps[axis] + segment.which * array.steps[axis + rank]
                elementwise.clear(commands, how, slab, array.shifted(start))
    plain, along = view.image.steps[:FIRST_PIXEL], view.image.steps[FIRST_PIXEL:]
    across = [dim.dilation * step for dim, step in zip(view.dims, along, strict=True)]
    for chosen in itertools.product(*shown):
        which, starts, lengths, pixels, steps, counts = zip(*chosen, strict=True)
        offset = view.image.at([groups.start, channels.start, *pixels]).offset
        source = Strided(IMAGE, offset, (*plain, *map(operator.mul, along, steps), *across))
        target = array.at([0, 0, *starts, *which])
        elementwise.convert(commands, how, [*shape[:FIRST_PIXEL], *lengths, *counts], target, source)


def stage(
    commands: Commands, view: PassView, how: Conversion, box: Box, innermost: int, lanes: int,
    unfolds: bool = False,
) -> PixelAccess:  # fmt: skip
    """Copies what `box` reads."""
    copy = allocate(commands, view, how, box, innermost, lanes, False, unfolds)
    fill(commands, view, how, box, copy)
    return copy.access
