"""Plans for windows at chosen places. They say where the places lie in memory, not what they hold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.jit.tables import Long
from numcol.ops.algorithm import Array
from numcol.ops.program import FIRST_OPERAND

WORD = 8
CHANNELS_OF_A_THREAD = 4  # in a GPU's col2im, at most. They share its search for taps


class Axis(NamedTuple):
    """One axis of the image. Along a *plain* one (batch, group, channel), every window covers all pixels."""

    size: int
    kernel: int
    dilation: int
    span: int
    border: int
    pixel_step: Long  # in the image
    tap_step: Long  # in the columns
    weight_step: Long
    spatial: int = 0
    place_offset: Long = 0  # of its coordinate, within a place
    overflow: int = 0  # 2**64, modulo the period of its padding


class Places(NamedTuple):
    """The array `at`, which has a list of places for each of some images."""

    images: int
    length: int  # of a list
    itemsize: int
    signed: int
    list_step: Long
    place_step: Long
    window_step: Long  # in the columns
    image_cols_step: Long
    image_pixel_step: Long


class Loops(NamedTuple):
    axes: tuple[Axis, ...]  # innermost in the image first
    places: Places
    pixel_bytes: int
    cols_bytes: int
    cols_start: int  # where tap 0 lies: flipped taps step backwards
    weights_start: int

    @property
    def windows(self) -> int:
        return self.places.images * self.places.length

    @property
    def taps(self) -> int:
        """Of one window, in all its channels."""
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def pixels(self) -> int:
        return self.places.images * math.prod(axis.size for axis in self.axes)

    @property
    def plain(self) -> list[Axis]:
        return [axis for axis in self.axes if not axis.spatial]

    @property
    def is_constant(self) -> bool:
        return all(axis.border == CONSTANT for axis in self.axes)

    @property
    def is_tap_major(self) -> bool:
        """Whether the columns keep one tap of all windows together, rather than any of a window's taps."""
        steps = [abs(axis.tap_step) for axis in self.axes if axis.kernel > 1]
        return self.places.length > 1 and abs(self.places.window_step) < min(steps, default=0)

    def places_array(self, slot: int) -> Array:
        """As bytes, since its dtype is a run-time value."""
        places, offsets = self.places, [axis.place_offset for axis in self.axes if axis.spatial]
        shape = places.images, places.length, 2, places.itemsize
        strides = places.list_step, places.place_step, max(offsets, key=abs), 1
        return Array(slot, shape, strides, np.dtype(np.uint8))

    def image_array(self, slot: int, dtype: np.dtype, axes: Sequence[Axis]) -> Array:
        shape = self.places.images, *(axis.size for axis in axes)
        return Array(slot, shape, (self.places.image_pixel_step, *(axis.pixel_step for axis in axes)), dtype)

    def cols_array(self, slot: int, dtype: np.dtype, axes: Sequence[Axis]) -> Array:
        shape = self.places.images, self.places.length, *(axis.kernel for axis in axes)
        strides = self.places.image_cols_step, self.places.window_step, *(axis.tap_step for axis in axes)
        return Array(slot, shape, strides, dtype, self.cols_start)


class Im2colAtPlan(NamedTuple):
    loops: Loops
    pad: bytes  # the pad value, as an element
    alignment: int  # divides the addresses of the image and the columns

    @property
    def operands(self) -> tuple[Array, ...]:
        return ()


class Grid(NamedTuple):
    """How col2im cuts a spatial axis into cells, and a window along it into pieces."""

    whole: Axis
    piece: Axis  # the same; or with one tap, if the taps lie so far apart that each is sorted on its own
    pieces: int
    shift: int  # a cell has 2**shift pixels
    cells: int


class SortPlan(NamedTuple):
    """Sorts the pieces of all windows by the cell that holds their first pixel, and else keeps their order.

    The result is words. First comes where each cell's *records* start; those follow, and then spare room.
    A record has its piece's offset in the columns, its position along each grid, and its weights' offset.
    """

    loops: Loops
    grids: tuple[Grid, ...]  # outermost in the image first
    weighted: bool  # if not, a record ends with its positions

    @property
    def operands(self) -> tuple[Array, ...]:
        return ()

    @property
    def pieces(self) -> int:
        return self.loops.windows * math.prod(grid.pieces for grid in self.grids)

    @property
    def cells(self) -> int:
        """Of all images. One more stands for what lies wholly in constant padding."""
        return self.loops.places.images * math.prod(grid.cells for grid in self.grids)

    @property
    def record_words(self) -> int:
        return 1 + len(self.grids) + self.weighted

    @property
    def spare_words(self) -> int:
        return max(2 * self.pieces, self.cells + 1)

    @property
    def size(self) -> int:
        """In bytes."""
        return (self.cells + 1 + self.pieces * self.record_words + self.spare_words) * WORD

    def arrays(self, slot: int) -> tuple[Array, Array, Array]:
        """The starts, the records and the spare room."""
        dtype, width, first = np.dtype(np.int64), self.record_words, (self.cells + 1) * WORD
        return (
            Array(slot, (self.cells + 1,), (WORD,), dtype),
            Array(slot, (self.pieces, width), (width * WORD, WORD), dtype, first),
            Array(slot, (self.spare_words,), (WORD,), dtype, first + self.pieces * width * WORD),
        )


class Col2imAtPlan(NamedTuple):
    """Its inputs are the columns, the result of `sort`, and any weights."""

    sort: SortPlan
    reduction: Reduction
    fill: bytes  # the fill value, as an element

    @property
    def operands(self) -> tuple[Array, ...]:
        loops, axes = self.sort.loops, [grid.whole for grid in self.sort.grids]
        shape, strides = [axis.kernel for axis in axes], [axis.weight_step for axis in axes]
        weights = Array(FIRST_OPERAND, shape, strides, self.reduction.accumulator, loops.weights_start)
        return (weights,) * self.reduction.weighted


_CELLS_IN_A_SPAN = 4  # smaller cells would spare a pixel few tests, and give it many cells to visit


def sort_plan(loops: Loops, weighted: bool, cell_pixels: int, most_dilation: int) -> SortPlan:
    """A pixel tests every piece whose span comes near it. So cells should be small, but have `cell_pixels`,
    and the product of the pieces' dilations may be at most `most_dilation`."""
    wholes = [axis for axis in reversed(loops.axes) if axis.spatial]
    pieces, count = list(wholes), loops.places.length
    while math.prod(piece.dilation for piece in pieces) > most_dilation:
        index = max(range(len(pieces)), key=lambda index: pieces[index].dilation)
        count *= pieces[index].kernel
        pieces[index] = pieces[index]._replace(kernel=1, dilation=1, span=1)

    shifts = [(min(piece.span, piece.size) // (2 * _CELLS_IN_A_SPAN)).bit_length() for piece in pieces]
    cells = [ceil_div(piece.size, 1 << shift) for piece, shift in zip(pieces, shifts, strict=True)]
    # More cells than pieces would stay empty.
    while max(cells) > 1 and (1 << sum(shifts) < cell_pixels or math.prod(cells) > count):
        index = max((pieces[at].span / (1 << shifts[at]), at) for at in range(len(cells)) if cells[at] > 1)[1]
        shifts[index], cells[index] = shifts[index] + 1, ceil_div(cells[index], 2)
    counts = [whole.kernel // piece.kernel for whole, piece in zip(wholes, pieces, strict=True)]
    return SortPlan(loops, tuple(map(Grid, wholes, pieces, counts, shifts, cells)), weighted)
