"""col2im from shared memory. A block owns a tile of pixels, and first copies their windows in as they are.

A tap's place is a sum of one offset for each axis. A tap that is not there gets an offset so large that it
reads a spare zero, so no load has a test of its own. The window and the dtypes are compiled in.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, most_taps
from numcol.cuda.columns.col2im_staged import MOST_UNROLLED, Header, Shape, TileAxis
from numcol.cuda.columns.staging import ABSENT, MOST_THREADS
from numcol.cuda.columns.staging_device import BOX_WORDS, await_box, box_loader, misalignment
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.primitives import dependent_launch, shared, vectors
from numcol.cuda.primitives.int32 import Int32, i32, stepped
from numcol.cuda.primitives.loops import registers, rolled, unrolled
from numcol.cuda.primitives.shared import address_of, or_spare
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit.primitives import inlined, is_within
from numcol.jit.sums import Totals, sums
from numcol.jit.tables import FIRST_RECORD, TARGET, Table, coordinate, reader, word, words_in

_WINDOWS = FIRST_RECORD + words_in(Header)
_read_header, _read_axis = reader(Header, Int32, FIRST_RECORD), reader(TileAxis, Int32, _WINDOWS + BOX_WORDS)
_load_windows = box_loader(_WINDOWS)


def _tap_finders(axis: int, shape: Shape) -> tuple[Callable[..., Any], Callable[..., Any]]:
    (kernel, *window), most = shape.windows[axis], most_taps(*shape.windows[axis])
    stride, dilation, gcd, inverse, period, retreat = indexmath.lattice(*window)
    rotates = shape.rotates and axis == len(shape.windows) - 1

    @inlined(shape.windows, axis)
    def first_tap(table: Table, pixel: int, start: int) -> tuple[int, int, int]:
        """For a pixel of the tile whose windows count from `start`: an offset, its window, and how many taps
        the pixel would have if there were windows everywhere."""
        dim = _read_axis(table, PLAIN_AXES + axis)
        place = pixel + dim.before
        tap = place // gcd % period * inverse % period
        window = (place - tap * dilation) // stride
        count = ceil_div(kernel - tap, i32(period)) if place % gcd == 0 else i32(0)
        return tap * dim.tap_pitch + window * dim.window_pitch, start + window, count

    @inlined(shape.windows, axis, rotates)
    def nth_tap(table: Table, turn: int, offset: int, window: int, count: int) -> tuple[int, int]:
        """Its offset, and 1 if it is there."""
        dim = _read_axis(table, PLAIN_AXES + axis)
        index = (window - turn) % most if rotates else turn  # so that neighbours read one window together
        there = (index < count) & is_within(window - index * retreat, dim.windows)
        offset += index * dim.next_pitch
        return offset if there else i32(ABSENT), i32(1) if there else i32(0)

    return first_tap, nth_tap


@inlined()
def _found(table: Table, pixels: Any, starts: Any, offsets: Any) -> int:
    return i32(1)


def _inner_axis(
    find_inner: Callable[..., int], add_inner: Callable[..., Totals], axis: int, shape: Shape
) -> tuple[Callable[..., int], Callable[..., Totals]]:
    """Adds an axis after the first to the functions that find a thread's taps, and add those."""
    (first_tap, nth_tap), most = _tap_finders(axis, shape), most_taps(*shape.windows[axis])
    at, slot = sum(most_taps(*window) for window in shape.windows[1:axis]), PLAIN_AXES + axis

    @inlined(shape, axis)
    def find(table: Table, pixels: Any, starts: Any, offsets: Any) -> int:
        (offset, window, count), found = first_tap(table, pixels[slot], starts[slot]), i32(0)
        for turn in unrolled(most):
            offsets[at + turn], there = nth_tap(table, turn, offset, window, count)
            found += there
        return found * find_inner(table, pixels, starts, offsets)

    @inlined(shape, axis)
    def add(table: Table, totals: Totals, place: int, offsets: Any) -> Totals:
        for turn in unrolled(most):
            totals = add_inner(table, totals, place + offsets[at + turn], offsets)
        return totals

    return find, add


@functools.cache
def build(shape: Shape) -> Any:
    slots, itemsize = PLAIN_AXES + len(shape.windows), shape.parts * shape.reduction.source.itemsize
    arithmetic = sums(shape.reduction, 1, shape.parts, Int32, Int32)
    (start, _, finish, store), add_unit, with_count = (
        arithmetic[:4],
        arithmetic.add_unit,
        arithmetic.with_count,
    )
    new_unit, store_shared = vectors.unit_registers(itemsize, 1), vectors.accesses(itemsize, 1).store_shared
    load = shared.loader(itemsize)
    most, *others = (most_taps(*window) for window in shape.windows)
    new_numbers, new_offsets = registers(Int32, slots), registers(Int32, sum(others))
    first_taps = unrolled if most * math.prod(others) <= MOST_UNROLLED else rolled
    first_tap, nth_tap = _tap_finders(0, shape)

    @inlined(shape)
    def add_tap(table: Table, totals: Totals, place: int, offsets: Any) -> Totals:
        return add_unit(totals, load(or_spare(place, address_of(_read_header(table).spare))))

    find: Any = _found
    add_taps: Any = add_tap
    for axis in reversed(range(1, len(shape.windows))):
        find, add_taps = _inner_axis(find, add_taps, axis, shape)

    @inlined(shape)
    def sum_pixels(table: Table, item: int, place: int, starts: Any) -> None:
        header, pixels, offsets = _read_header(table), new_numbers(), new_offsets()
        image, left, inside = word(table, TARGET), i32(1), True
        for slot in unrolled(slots):
            dim = _read_axis(table, slot)
            stride = dim.stride if slot >= PLAIN_AXES else i32(1)
            if dim.size > 1:
                pixels[slot] = own = coordinate(item, dim.items)
                room = min(dim.strides * stride, dim.size - starts[slot] * stride) - own
                image, inside = (
                    stepped(image, starts[slot] * stride + own, dim.pixel_step),
                    inside & (room > 0),
                )
                place += own * dim.window_pitch if slot < PLAIN_AXES else i32(0)
                left = room if slot == header.along else left
        found, left = find(table, pixels, starts, offsets), left if inside else i32(0)
        offset, window, count = first_tap(table, pixels[PLAIN_AXES], starts[PLAIN_AXES])
        offset += place
        while left > 0:
            totals, present = start(), i32(0)
            for turn in first_taps(most):
                own, there = nth_tap(table, turn, offset, window, count)
                totals, present = add_taps(table, totals, own, offsets), present + there
            store(finish(with_count(totals, present * found), image, 0, 1, header.fill), image, 0, 1)
            offset, window = offset + header.cols_delta, window + header.window_delta
            image, left = image + header.pixel_delta, left - header.delta

    def kernel(table: Table) -> None:
        header, thread, starts = _read_header(table), i32(cuda.threadIdx.x), new_numbers()
        cols = header.cols_start
        for slot in unrolled(slots):
            dim = _read_axis(table, slot)
            if dim.tiles.extent.value > 1:
                starts[slot] = coordinate(i32(cuda.blockIdx.x), dim.tiles) * dim.strides
                cols = stepped(cols, starts[slot], dim.window_step)
        if thread == 0:
            store_shared(new_unit(), 0, header.spare)
        if not dependent_launch.await_earlier_kernels():
            return
        _load_windows(table, cols, header.cols_bytes, thread)
        await_box()
        cuda.syncthreads()
        item = thread
        while item < header.items:
            sum_pixels(table, item, address_of(header.origin + misalignment(cols)), starts)
            item += i32(cuda.blockDim.x)

    return jit(kernel, MOST_THREADS, blocks=4)
