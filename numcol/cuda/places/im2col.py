"""im2col at chosen places. A thread owns a *line* of taps along one axis of one window.

It reads its place and finds the other axes' pixels once, and then has a batch of loads in flight at a time.
Threads are arranged as the columns are, so that a warp writes whole sectors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from numcol.core.indexmath import CONSTANT, ceil_div, source_pixel
from numcol.cuda.places import launching
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import unrolled
from numcol.cuda.runtime.launch import CHUNK, SECTOR, Limits, Schedule, check_short
from numcol.jit import scalars
from numcol.jit.arguments import View, address_of
from numcol.jit.memory import Opaque, unit_type
from numcol.jit.primitives import inlined, is_within, primitive, rename, typed
from numcol.jit.tables import TableDim, coordinate
from numcol.ops.algorithm import LoopNest
from numcol.ops.columns.algorithm import BITS
from numcol.ops.places.plan import Axis, Im2colAtPlan, Loops, Places
from numcol.ops.places.positions import first_position
from numcol.ops.program import IMAGE, RESULT, WEIGHT

_BATCH, _BATCH_BYTES = 8, 64  # loads that a thread has in flight, at most
_SHORTEST_LINE, _LONGEST_LINE = 2, 32  # taps, which hide the cost of finding them
_THREADS_PER_MULTIPROCESSOR = 4096  # lines are shortened while there are fewer


class Dim(NamedTuple):
    axis: Axis
    threads: TableDim


class Line(NamedTuple):
    """The line with the coordinate c has some `taps`, from c * spacing on, `step` apart."""

    dim: Dim
    spacing: int
    step: int
    taps: int


@inlined()
def _locate(thread: int, place: int, places: Places, dims: Any, pixel: int, entry: int, inside: bool) -> Any:
    if len(dims) == 0:
        return pixel, entry, inside
    axis, tap = dims[0].axis, coordinate(thread, dims[0].threads)
    own = source_pixel(i32(first_position(place, places, axis)) + tap * axis.dilation, axis.size, axis.border)
    pixel, entry = pixel + own * axis.pixel_step, entry + tap * axis.tap_step
    return _locate(thread, place, places, dims[1:], pixel, entry, inside & (own >= 0))


@functools.cache
def _copier(itemsize: int, is_constant: bool) -> Callable[..., None]:
    batch, bits = min(_BATCH, _BATCH_BYTES // itemsize), np.dtype(BITS[itemsize])
    load, store = vectors.accesses(itemsize, 1, keeps=True)[:2]
    new_units = vectors.unit_registers(itemsize, batch)
    encode = functools.partial(scalars.emit_encode, source=bits, dtype=bits)

    @primitive(typed(Opaque(unit_type(itemsize)), numba.from_dtype(bits)), encode)
    def unit_of(number: Any) -> bytes:
        return bytes(number.tobytes())

    def copy(
        index: Any, image: View, cols: View, at: View, places: Places, windows: Any, line: Line, dims: Any,
        pad: Any,
    ) -> None:  # fmt: skip
        (thread,) = index
        own, window, axis = coordinate(thread, windows[0]), coordinate(thread, windows[1]), line.dim.axis
        place, first = address_of(at[own, window, ...]), coordinate(thread, line.dim.threads) * line.spacing
        start = address_of(image[own, ...]), address_of(cols[own, window, ...]) + first * axis.tap_step
        pixels, entry, inside = _locate(thread, place, places, dims, start[0], start[1], True)
        position = i32(first_position(place, places, axis)) + first * axis.dilation
        left, units = min(axis.kernel - first, line.taps * line.step), new_units()
        while left > 0:
            for turn in unrolled(batch):
                wanted = inside & (turn * line.step < left)
                pixel = position if is_constant else source_pixel(position, axis.size, axis.border)
                units[turn] = unit_of(pad)
                load(units, turn, pixels + pixel * axis.pixel_step, wanted & is_within(pixel, axis.size))
                position += line.step * axis.dilation
            for turn in unrolled(batch):
                store(units, turn, entry, turn * line.step < left)
                entry += line.step * axis.tap_step
            left -= batch * line.step

    return rename(copy, itemsize, is_constant)


def _widened(loops: Loops, alignment: int) -> Loops:
    """Makes one element of as many neighbouring channels as an access can move."""
    (inner, *others), size = loops.axes, loops.pixel_bytes
    if inner.spatial or (inner.pixel_step, inner.tap_step) != (size, size):
        return loops
    steps = [step for axis in others for step in (axis.pixel_step, axis.tap_step)]
    wide = math.gcd(CHUNK, alignment, inner.size * size, loops.cols_start, *steps, *loops.places[-3:])
    if wide <= size:
        return loops
    count = inner.size * size // wide
    inner = inner._replace(size=count, kernel=count, span=count, pixel_step=wide, tap_step=wide)
    return loops._replace(axes=(inner, *others), pixel_bytes=wide, cols_bytes=wide)


def _line_axis(loops: Loops) -> int:
    """A long one. Where threads run along the windows, each had best read its own row of the image."""
    axes = loops.axes
    if loops.is_tap_major:
        return max(range(len(axes)), key=lambda index: min(axes[index].kernel, _BATCH // 2))
    return max(
        range(len(axes)), key=lambda index: (min(axes[index].kernel, _BATCH), abs(axes[index].tap_step))
    )


def schedule(plan: Im2colAtPlan, limits: Limits) -> Schedule:
    loops = _widened(plan.loops, plan.alignment)
    launching.check_positions(loops)
    places, others, size = loops.places, list(loops.axes), loops.pixel_bytes
    axis = others.pop(_line_axis(loops))
    spare = loops.windows * loops.taps // (limits.multiprocessors * _THREADS_PER_MULTIPROCESSOR)
    lines = ceil_div(axis.kernel, min(max(spare // _BATCH, 1) * _BATCH, _LONGEST_LINE))
    if abs(axis.tap_step) == size:  # then neighbouring lines must fill a sector between them
        lines = max(lines, min(SECTOR // size, ceil_div(axis.kernel, _SHORTEST_LINE)))
    count = ceil_div(axis.kernel, lines)
    spacing, step = (count, 1) if loops.is_tap_major else (1, lines)
    check_short(_BATCH * step * axis.dilation + axis.size + axis.span)  # a last batch runs past the window
    extents = *(other.kernel for other in others), places.images, places.length, lines
    steps = *(other.tap_step for other in others), places.image_cols_step, places.window_step, axis.tap_step
    (*windows, along), threads = launching.thread_dims(extents, [*map(abs, steps)])
    bits, dims = np.dtype(BITS[size]), tuple(map(Dim, others, windows))
    image, cols = loops.image_array(IMAGE, bits, ()), loops.cols_array(RESULT, bits, ())
    line, (pad,) = Line(Dim(axis, along), spacing, step, count), np.frombuffer(plan.pad * CHUNK, bits, 1)
    arguments = image, cols, loops.places_array(WEIGHT), places, tuple(windows[-2:]), line, dims, pad
    nest = LoopNest(_copier(size, axis.border == CONSTANT), (threads,), arguments)
    return Schedule([launching.launch(nest, limits)])
