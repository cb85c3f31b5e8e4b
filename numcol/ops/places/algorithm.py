"""im2col and col2im at chosen places, as plain loops.

col2im gathers here too. The windows have been sorted by cell, so a pixel need only test those of the cells
before it, and it meets them in the same order in every run.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, next_showing, source_pixel
from numcol.jit.arguments import View, address_of
from numcol.jit.primitives import inlined, rename
from numcol.jit.sums import Totals, sums
from numcol.jit.tables import element_words
from numcol.ops.algorithm import Array, LoopNest, in_threes
from numcol.ops.columns.algorithm import BITS, Ints
from numcol.ops.places.plan import WORD, Axis, Col2imAtPlan, Im2colAtPlan, Places
from numcol.ops.places.positions import cells_reaching, first_position, load_word
from numcol.ops.places.sorting import Grids
from numcol.ops.program import IMAGE, RESULT, WEIGHT

Axes = tuple[Axis, ...]
SINGLE = Axis(1, 1, 1, 1, CONSTANT, 0, 0, 0)


@inlined()
def _under(taps: Ints, image: View, place: int, places: Places, axes: Axes, pad: Any) -> Any:
    """The pixel under a tap, or the pad value."""
    if len(axes) == 0:
        return image[()]
    axis = axes[0]
    position = first_position(place, places, axis) + taps[0] * axis.dilation
    pixel = source_pixel(position, axis.size, axis.border)
    return pad if pixel < 0 else _under(taps[1:], image[pixel, ...], place, places, axes[1:], pad)


def copy_entry(index: Any, image: View, cols: View, at: View, places: Places, axes: Axes, pad: Any) -> None:
    own, window, taps = index
    cols[index] = _under(taps, image[own], address_of(at[own, window, ...]), places, axes, pad)


def tap_adder(add: Callable[..., Totals], *constants: object) -> Callable[..., Totals]:
    """From the `add` of some `sums`, the function that adds all of a piece's taps that show a pixel."""

    @inlined(*constants)
    def add_taps(
        total: Totals, entry: int, step: int, mask: int, weight: int, record: int, pixel: Ints, grids: Grids
    ) -> Totals:
        if len(grids) == 0:
            return add(total, entry, step, mask, weight)
        axis, first = grids[0].piece, load_word(record + WORD)
        stop = first + axis.span
        position = next_showing(pixel[0], first, stop, axis.size, axis.border)
        while position < stop:
            tap = position - first if axis.dilation == 1 else (position - first) // axis.dilation
            if first + tap * axis.dilation == position:
                own, factor = entry + tap * axis.tap_step, weight + tap * axis.weight_step
                total = add_taps(total, own, step, mask, factor, record + WORD, pixel[1:], grids[1:])
            position = next_showing(pixel[0], position + 1, stop, axis.size, axis.border)
        return total

    return add_taps


def cell_walker(add_records: Callable[..., Totals], *constants: object) -> Callable[..., Totals]:
    """The function that calls `add_records(total, first, stop, *rest)` for all that may cover some pixels."""

    @inlined(*constants)
    def add_cells(
        total: Totals, outer: int, low: Ints, high: Ints, grids: Grids, starts: View, rest: Any
    ) -> Totals:
        (cell, stop), cells = cells_reaching(low[0], high[0], grids[0]), grids[0].cells
        while cell < stop:
            own = outer * cells + (cell + cells if cell < 0 else cell)
            if len(grids) == 1:  # the records of a row of cells follow each other
                count = -cell if cell < 0 else stop - cell
                total = add_records(total, int(starts[own]), int(starts[own + count]), *rest)
                cell += count
            else:
                total = add_cells(total, own, low[1:], high[1:], grids[1:], starts, rest)
                cell += 1
        return total

    return add_cells


@inlined()
def _following(pixel: Ints) -> Ints:
    if len(pixel) == 0:
        return ()
    return (pixel[0] + 1,) + _following(pixel[1:])  # noqa: RUF005 (Numba unpacks no empty tuple)


@functools.cache
def _gather(reduction: Reduction) -> Callable[..., None]:
    (start, add, finish, store, *_), weighted = sums(reduction), reduction.weighted
    add_taps = tap_adder(add, reduction)

    @inlined(reduction)
    def add_records(
        total: Totals,
        first: int,
        stop: int,
        records: View,
        cols: int,
        weights: int,
        pixel: Ints,
        grids: Grids,
    ) -> Totals:
        for index in range(first, stop):
            record = records[index]
            weight = weights + record[1 + len(grids)] if weighted else 0
            total = add_taps(total, cols + record[0], 0, 1, weight, address_of(record), pixel, grids)
        return total

    add_cells = cell_walker(add_records, reduction)

    def gather(
        index: Any,
        cols: View,
        weights: View,
        image: View,
        starts: View,
        records: View,
        grids: Grids,
        fill: int,
    ) -> None:
        own, plain, pixel = index
        rest = records, address_of(cols[0, 0, plain]), address_of(weights), pixel, grids
        total = add_cells(start(), own, pixel, _following(pixel), grids, starts, rest)
        target = address_of(image[index, ...])
        store(finish(total, target, 0, 1, fill), target, 0, 1)

    return rename(gather, reduction)


# What remains tells the backends what to run these loops on.


def im2col(plan: Im2colAtPlan) -> list[LoopNest]:
    loops, bits = plan.loops, np.dtype(BITS[plan.loops.pixel_bytes])
    axes, places = in_threes(loops.axes, SINGLE), loops.places
    image, cols = loops.image_array(IMAGE, bits, axes), loops.cols_array(RESULT, bits, axes)
    arguments = image, cols, loops.places_array(WEIGHT), places, axes, np.frombuffer(plan.pad, bits)[0]
    shape = places.images, places.length, tuple(axis.kernel for axis in axes)
    return [LoopNest(copy_entry, shape, arguments, loops.windows * loops.taps, cols.strides)]


def col2im_arrays(plan: Col2imAtPlan, plain: Axes) -> tuple[Array, ...]:
    """The columns, the weights, the image, the starts and the records. The plain axes come first."""
    loops, reduction = plan.sort.loops, plan.reduction
    axes = *plain, *(grid.whole for grid in plan.sort.grids)
    cols = loops.cols_array(IMAGE, reduction.source, axes)
    (weights,) = plan.operands or (cols,)  # then nothing reads it
    return cols, weights, loops.image_array(RESULT, reduction.result, axes), *plan.sort.arrays(WEIGHT)[:2]


def col2im(plan: Col2imAtPlan) -> list[LoopNest]:
    loops, grids = plan.sort.loops, plan.sort.grids
    arrays = col2im_arrays(plan, plain := in_threes(loops.plain, SINGLE))
    shape = loops.places.images, tuple(axis.size for axis in plain), tuple(grid.whole.size for grid in grids)
    arguments = (*arrays, grids, element_words(plan.fill).low)
    steps = loops.windows * loops.taps + loops.pixels
    return [LoopNest(_gather(plan.reduction), shape, arguments, steps, arrays[2].strides)]
