"""col2im as a gather. A thread owns a few pixels that see the same taps, and sums each in a register.

Bezout's identity gives the taps, once for all those pixels, whose loads are then in flight together. Where the
columns' order is far from the image's, threads read in the one, trade results in shared memory, and write in
the other. The window, the pad mode and the dtypes are compiled in; the image is not.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from numcol import indexmath, tables
from numcol.cuda import ptx, toolchain
from numcol.cuda.col2im_gather import MOST_THREADS, PLAIN_AXES, Course, Digit, Header
from numcol.cuda.int32 import Int32, i32
from numcol.cuda.toolchain import cuda
from numcol.dtypes import Reduction
from numcol.indexmath import Lattice, ceil_div, divide, next_showing, reach, taps_at
from numcol.primitives import specialised
from numcol.sums import Totals, sums
from numcol.tables import FIRST_RECORD, SOURCE, TARGET, WEIGHTS, Table, word

_read_header, _read_course = tables.reader(Header, Int32), tables.reader(Course, Int32)
_COURSES, _COURSE_WORDS = FIRST_RECORD + tables.words_in(Header), tables.words_in(Course)
_UNROLLED_TAPS = 8  # up to so many taps on a pixel along an axis, their loop has a fixed length

# (table, the pixel's coordinates, totals, address in the columns, address of the weight, mask) to totals
Gather = Callable[[Table, Any, Totals, int, int, int], Totals]


@register_jitable
def _digit(digit: Digit, tile: int, thread: int, writing: bool) -> tuple[int, int]:
    """A thread's value of a digit, and what that adds to the index of the thread that reads for it."""
    local = divide(divide(thread, digit.writing_place if writing else digit.reading_place)[0], digit.count)[1]
    origin = divide(divide(tile, digit.tile_place)[0], digit.tiles)[1] * digit.tile_step
    return origin + local, local * digit.reading_place.value


def _along(
    inner: Gather, axis: int, window: tuple[int, int, int], border: int, pixels: int, get: Any, name: Any
) -> Gather:
    """Adds the loop over one spatial axis' taps round `inner`."""
    kernel, at = window[0], _COURSES + (PLAIN_AXES + axis) * _COURSE_WORDS
    stride, dilation, gcd, inverse, period, retreat = indexmath.lattice(*window[1:])
    most_taps, within = ceil_div(kernel, period), ptx.mask_within(pixels)

    @specialised(name, axis)
    def at_position(
        table: Table, pixel: Any, totals: Totals, cols: int, weight: int, mask: int, position: int, shift: int
    ) -> Totals:
        """`position` is that of the thread's pixel which lies `shift` windows after its first."""
        header, course = _read_header(table, FIRST_RECORD), _read_course(table, at)
        hop = header.hop if axis == 0 else i32(0)
        steps = Lattice(i32(stride), i32(dilation), i32(gcd), i32(inverse), i32(period), i32(retreat))
        tap, first, count = taps_at(
            position + course.before, steps, i32(kernel), hop - hop * pixels, course.windows
        )
        turns = i32(most_taps) if most_taps <= _UNROLLED_TAPS else count
        # Counting from the window's own number sends neighbours to the same window, and so the same cache line.
        index = first % max(turns, 1) if course.rotates != 0 else turns - 1
        turn = i32(0)
        while turn < turns:
            here, own = first - shift - index * retreat, tap + index * period
            wanted = mask if index < count else i32(0)
            if hop != 0:
                wanted &= within(here, hop, course.windows)
            if wanted != 0 or (inner_is_last and most_taps <= _UNROLLED_TAPS):
                address = cols + own * course.tap_step + here * course.window_step
                totals = inner(table, pixel, totals, address, weight + own * course.tap_weight_step, wanted)
            index, turn = index - 1 if index > 0 else turns - 1, turn + 1
        return totals

    inner_is_last = getattr(inner, "is_last", False)

    @specialised(name, axis)
    def unpadded(table: Table, pixel: Any, totals: Totals, cols: int, weight: int, mask: int) -> Totals:
        return at_position(table, pixel, totals, cols, weight, mask, get(pixel, axis), i32(0))

    @specialised(name, axis)
    def with_padding(table: Table, pixel: Any, totals: Totals, cols: int, weight: int, mask: int) -> Totals:
        """Visits every position that shows the pixels. Those of a spatial run differ for each pixel."""
        header, course = _read_header(table, FIRST_RECORD), _read_course(table, at)
        apart = axis == 0 and header.hop != 0
        stop = reach(course.windows, i32(kernel), i32(stride), i32(dilation)) - course.before
        which, own = i32(0), get(pixel, axis)
        while which < (i32(pixels) if apart else i32(1)) and own < course.size:
            position = next_showing(own, -course.before, stop, course.size, i32(border))
            while position < stop:
                wanted = mask
                if apart and (which > 0 or position != own):  # the first pixel's own position serves them all
                    wanted = mask & (i32(1) << which) if position != own else i32(0)
                if wanted != 0:
                    totals = at_position(
                        table, pixel, totals, cols, weight, wanted, position, which * header.hop
                    )
                position = next_showing(own, position + 1, stop, course.size, i32(border))
            which, own = which + 1, own + course.spacing
        return totals

    return unpadded if border == indexmath.CONSTANT else with_padding


@functools.cache
def build(
    reduction: Reduction, windows: tuple[tuple[int, int, int], ...], border: int, pixels: int, parts: int
) -> Any:
    name, rank = (reduction, windows, border, pixels, parts), len(windows)
    start, add, finish, store, results_type = sums(reduction, pixels, parts, Int32)
    no_pixel, push, get, _ = ptx.registers(rank)
    put, take = ptx.exchange(results_type)
    within, unit = ptx.mask_within(pixels), parts * reduction.result.itemsize
    strided = sum(1 << PLAIN_AXES + axis for axis, window in enumerate(windows) if window[1] > 1)

    @specialised(name)
    def add_tap(table: Table, pixel: Any, totals: Totals, cols: int, weight: int, mask: int) -> Totals:
        header = _read_header(table, FIRST_RECORD)
        if reduction_is_weighted and mask == 0:  # a tap that does not exist has no weight to load
            return totals
        return add(totals, cols, header.cols_step, mask, weight, header.part_weight_step)

    reduction_is_weighted = reduction.weighted
    add_tap.is_last = True  # type: ignore[attr-defined]
    gather: Gather = add_tap
    for axis in reversed(range(rank)):
        gather = _along(gather, axis, windows[axis], border, pixels, get, name)

    @specialised(name)
    def locate(table: Table, tile: int, thread: int, writing: bool) -> tuple[Any, int, int, int, int, int]:
        """A thread's first pixel; its addresses in the image, the columns and the weights; its mask; its reader."""
        header = _read_header(table, FIRST_RECORD)
        image, cols, weight = word(table, TARGET), word(table, SOURCE), word(table, WEIGHTS)
        pixel, reader, inside, along, size = no_pixel(), i32(0), thread < header.box, i32(0), i32(0)
        for axis in range(PLAIN_AXES + rank):
            course = _read_course(table, _COURSES + axis * _COURSE_WORDS)
            own, share = _digit(course.quotient, tile, thread, writing)
            if strided >> axis & 1:
                phase, phase_share = _digit(course.phase, tile, thread, writing)
                own, share, inside = (
                    own * course.stride + phase,
                    share + phase_share,
                    inside & (phase < course.stride),
                )
            if axis < PLAIN_AXES:
                cols, weight = cols + own * course.window_step, weight + own * course.window_weight_step
            if course.spacing != 0:
                along, size = own, course.size
            pixel, image, reader = push(pixel, own), image + own * course.pixel_step, reader + share
            inside &= own < course.size
        mask = within(along, header.spacing, size) if inside else i32(0)
        return pixel, image, cols + header.cols_start, weight + header.weights_start, mask, reader

    def kernel(table: Table) -> None:
        header = _read_header(table, FIRST_RECORD)
        thread, tile = i32(cuda.threadIdx.x), i32(cuda.blockIdx.x)
        while tile < header.tiles:
            pixel, image, cols, weight, mask, _ = locate(table, tile, thread, False)
            totals = start()
            if mask != 0:
                totals = gather(table, pixel, totals, cols, weight, mask)
            results = finish(totals, image, header.pixel_step, mask, header.fill)
            if header.transposed != 0:
                cuda.syncthreads()
                put((thread + (thread >> 5)) * unit, header.slot_step, results)  # skewed across the banks
                cuda.syncthreads()
                _, image, _, _, mask, reader = locate(table, tile, thread, True)
                results = take((reader + (reader >> 5)) * unit, header.slot_step)
            store(results, image, header.pixel_step, mask)
            tile += i32(cuda.gridDim.x)

    return toolchain.jit(kernel, MOST_THREADS, blocks=2)
