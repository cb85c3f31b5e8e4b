"""col2im as a gather by boxes. A thread owns a few pixels that see the same taps, and sums them in registers.

Bezout's identity gives the taps once for all those pixels, whose loads are in flight together. Where the
columns' order is far from the image's, threads read in the one, transpose their results in shared memory, and
write in the other. The window, the pad mode and the dtypes are compiled in; the image is not.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol.core import indexmath
from numcol.core.indexmath import Lattice, ceil_div, next_showing, reach, taps_at
from numcol.cuda.columns.col2im_boxes import MOST_THREADS, BoxAxis, BoxDim, Header, Member, Shape
from numcol.cuda.columns.widening import PLAIN_AXES
from numcol.cuda.primitives import dependent_launch, loops, shared
from numcol.cuda.primitives.int32 import Int32, i32, i64
from numcol.cuda.runtime.toolchain import cuda, jit
from numcol.jit import tables
from numcol.jit.primitives import specialised
from numcol.jit.sums import Totals, sums
from numcol.jit.tables import FIRST_RECORD, SOURCE, TARGET, WEIGHTS, Table, TableDim, coordinate, word

_AXES = FIRST_RECORD + tables.words_in(Header)
_read_header, _read_axis = tables.reader(Header, Int32, FIRST_RECORD), tables.reader(BoxAxis, Int32, _AXES)
_UNROLLED_TAPS = 8  # up to so many taps on a pixel along an axis, their loop has a fixed length

# (table, a pixel, how far the thread has gone on along the first spatial axis, totals, address in the
# columns, address of the weight, mask) to totals
Gather = Callable[[Table, Any, int, Totals, int, int, int], Totals]


@register_jitable
def _box_coordinate(dim: BoxDim, tile: int, thread: int, writing: bool) -> tuple[int, int]:
    """A thread's coordinate, and its share of the index of the thread that sums the same pixel."""
    local = coordinate(thread, TableDim(dim.writing_place if writing else dim.reading_place, dim.extent))
    origin = coordinate(tile, dim.tiles) * dim.tile_step
    return origin + local, local * dim.reading_place.value


def _along(inner: Gather, axis: int, shape: Shape) -> Gather:
    """Adds the loop over one spatial axis' taps round `inner`."""
    (kernel, *window), rotates, border = shape.windows[axis], shape.rotates[axis], shape.borders[axis]
    pixels = shape.pixels
    stride, dilation, gcd, inverse, period, retreat = indexmath.lattice(*window)
    at, most_taps = PLAIN_AXES + axis, ceil_div(kernel, period)
    within, get = loops.mask_within(pixels), loops.queues(len(shape.windows)).get
    fixed = most_taps <= _UNROLLED_TAPS
    branchless = fixed and axis == len(shape.windows) - 1 and not shape.reduction.weighted

    @specialised(shape, axis)
    def at_position(
        table: Table,
        pixel: Any,
        ahead: int,
        totals: Totals,
        cols: int,
        weight: int,
        mask: int,
        position: int,
        shift: int,
    ) -> Totals:
        """`position` is that of the thread's pixel which lies `shift` windows after its first."""
        dim = _read_axis(table, at)
        hop = _read_header(table).hop if axis == 0 else i32(0)
        steps = Lattice(i32(stride), i32(dilation), i32(gcd), i32(inverse), i32(period), i32(retreat))
        farthest = hop * pixels - hop
        tap, first, count = taps_at(position + dim.before, steps, i32(kernel), -farthest, dim.windows)
        cols += tap * dim.tap_step + (first - shift) * dim.window_step
        turn, turns = i32(0), i32(most_taps) if fixed else count
        # Starting from the window's own number sends neighbours to the same cache line.
        index = first % max(turns, 1) if rotates else turns - 1
        while turn < turns:
            wanted, here = mask if index < count else i32(0), first - shift - index * retreat
            if hop != 0 and not 0 <= here < dim.windows - farthest:
                wanted &= within(here, hop, dim.windows)
            if branchless or wanted != 0:
                own = weight + (tap + index * period) * dim.tap_weight_step
                totals = inner(table, pixel, ahead, totals, cols + index * dim.next_step, own, wanted)
            index, turn = index - 1 if index > 0 or not rotates else turns - 1, turn + 1
        return totals

    @specialised(shape, axis)
    def unpadded(
        table: Table, pixel: Any, ahead: int, totals: Totals, cols: int, weight: int, mask: int
    ) -> Totals:
        position = get(pixel, axis) + (ahead if axis == 0 else 0)
        return at_position(table, pixel, ahead, totals, cols, weight, mask, position, i32(0))

    @specialised(shape, axis)
    def with_padding(
        table: Table, pixel: Any, ahead: int, totals: Totals, cols: int, weight: int, mask: int
    ) -> Totals:
        """Visits every position that shows the pixels. If those lie along this axis, each has its own."""
        header, dim = _read_header(table), _read_axis(table, at)
        apart = axis == 0 and header.hop != 0
        stop = reach(dim.windows, i32(kernel), i32(stride), i32(dilation)) - dim.before
        which, own = i32(0), get(pixel, axis) + (ahead if axis == 0 else 0)
        while which < (i32(pixels) if apart else i32(1)) and own < dim.size:
            position = next_showing(own, -dim.before, stop, dim.size, i32(border))
            while position < stop:
                wanted = mask
                if apart and (which > 0 or position != own):  # the first pixel's own position serves them all
                    wanted = mask & (i32(1) << which) if position != own else i32(0)
                if wanted != 0:
                    totals = at_position(
                        table, pixel, ahead, totals, cols, weight, wanted, position, which * header.hop
                    )
                position = next_showing(own, position + 1, stop, dim.size, i32(border))
            which, own = which + 1, own + dim.spacing
        return totals

    return unpadded if border == indexmath.CONSTANT else with_padding


@functools.cache
def build(shape: Shape) -> Any:
    rank, pixels, celled = len(shape.windows), shape.pixels, shape.celled
    start, add, finish, store, results_type, *_ = sums(shape.reduction, pixels, shape.parts, Int32)
    no_pixel, push, get, _ = loops.queues(rank)
    put, take = shared.exchange(results_type)
    within, unit = loops.mask_within(pixels), shape.parts * shape.reduction.result.itemsize
    strided = sum(1 << PLAIN_AXES + axis for axis, window in enumerate(shape.windows) if window[1] > 1)
    read_member = tables.reader(Member, Int32, _AXES + (PLAIN_AXES + rank) * tables.words_in(BoxAxis))
    every_pixel = (1 << pixels) - 1

    @specialised(shape)
    def add_tap(
        table: Table, pixel: Any, ahead: int, totals: Totals, cols: int, weight: int, mask: int
    ) -> Totals:
        header = _read_header(table)
        return add(totals, cols, header.cols_step, mask, weight)

    gather: Gather = add_tap
    for axis in reversed(range(rank)):
        gather = _along(gather, axis, shape)

    @specialised(shape)
    def pixels_within(done: int, spacing: int, left: int) -> int:
        return i32(every_pixel) if done + spacing * pixels - spacing < left else within(done, spacing, left)

    @specialised(shape)
    def locate(table: Table, tile: int, thread: int, writing: bool) -> tuple[Any, int, int, int, int, int]:
        """A thread's first pixel; its addresses in the image, the columns and the weights; the pixels left
        along the box's moving axis; and the thread that sums that pixel."""
        header = _read_header(table)
        image, cols, weight = word(table, TARGET), word(table, SOURCE), word(table, WEIGHTS)
        pixel, reader, inside, left = no_pixel(), i32(0), thread < header.box, i32(0)
        for axis in range(PLAIN_AXES + rank):
            dim = _read_axis(table, axis)
            own = i32(0)
            if dim.size > 1:
                own, share = _box_coordinate(dim.quotient, tile, thread, writing)
                reader += share
                if strided >> axis & 1:
                    phase, share = _box_coordinate(dim.phase, tile, thread, writing)
                    own, reader = own * dim.stride + phase, reader + share
                    inside = inside & (phase < dim.stride)
                if axis < PLAIN_AXES:
                    cols, weight = cols + own * dim.window_step, weight + own * dim.window_weight_step
                image, inside = image + own * dim.pixel_step, inside & (own < dim.size)
            if dim.spacing != 0:
                left = dim.size - own
            pixel = push(pixel, own)
        left = left if inside else i32(0)
        return pixel, image, cols + header.cols_start, weight + header.weights_start, left, reader

    @specialised(shape)
    def store_cells(table: Table, pixel: Any, results: Any, image: int, done: int, left: int) -> None:
        header, at_end, moving = _read_header(table), i32(0), i32(0)
        for axis in range(rank):
            dim, bit = _read_axis(table, PLAIN_AXES + axis), i32(1 << axis)
            moving |= bit if dim.spacing != 0 else i32(0)
            at_end |= bit if dim.spacing == 0 and get(pixel, axis) == dim.size - 1 else i32(0)
        blank = finish(start(), image, 0, every_pixel, header.fill)
        for index in range(i64(header.members)):
            member = read_member(table, index)
            if member.absent & at_end == 0:
                present = max(left - 1, 0) if member.absent & moving != 0 else left
                mask = pixels_within(done, header.spacing, present)
                store(
                    results if member.has_taps != 0 else blank, image + member.offset, header.pixel_step, mask
                )

    def kernel(table: Table) -> None:
        header = _read_header(table)
        thread, tile = i32(cuda.threadIdx.x), i32(cuda.blockIdx.x)
        pixel, image, cols, weight, left, reader = locate(table, tile, thread, False)
        written, target, left_to_write = pixel, image, left
        if header.transposed != 0:
            written, target, _, _, left_to_write, reader = locate(table, tile, thread, True)
        if not dependent_launch.await_earlier_kernels():
            return
        done, stop = i32(0), header.rounds * header.spacing * pixels
        while done < stop:
            mask, totals = pixels_within(done, header.spacing, left), start()
            if mask != 0:
                totals = gather(table, pixel, done if header.hop != 0 else i32(0), totals, cols, weight, mask)
            results = finish(totals, image, header.pixel_step, mask, header.fill)
            if header.transposed != 0:
                cuda.syncthreads()
                put((thread + (thread >> 5)) * unit, header.slot_step, results)  # skewed across the banks
                cuda.syncthreads()
                results = take((reader + (reader >> 5)) * unit, header.slot_step)
                mask = pixels_within(done, header.spacing, left_to_write)
            if celled:
                store_cells(table, written, results, target, done, left_to_write)
            else:
                store(results, target, header.pixel_step, mask)
            image, target = image + header.pixel_step * pixels, target + header.pixel_step * pixels
            cols += header.cols_step * pixels if header.hop == 0 else 0
            done += header.spacing * pixels

    return jit(kernel, MOST_THREADS, blocks=3)  # with fewer registers, loads wait for each other
