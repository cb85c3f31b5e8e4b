"""What the planners tell the kernels: a `Form`, which is compiled in, and records of run-time numbers.

A tile has three axes: planes, rows and columns. A few channels that come last are merged with the columns,
and whatever counts columns then counts elements.
"""

from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div, reach
from numcol.jit.arithmetic import OutputStage
from numcol.jit.tables import Divisor

PLANES, ROWS, COLUMNS = range(3)
BAND = 16  # rows and columns in a block of a banded matrix, for the tensor cores
BAND_BYTES = 4 * BAND**2  # of a block


class Taps(NamedTuple):
    """Along one axis: a loop takes `looped` taps in each of its turns, and `unrolled` ones follow. An axis
    with neither has no weights, and its pixels pass as they are."""

    looped: int
    unrolled: int
    stride: int
    dilation: int
    weight_step: int  # in bytes, if the weights are neighbours; else 0
    border: int
    near: bool  # whether one reflection, or one turn, brings all the padding into the image


class Access(NamedTuple):
    slot: int
    dtype: np.dtype
    lanes: int  # columns in one load or store. A scalar operand, which is in the table, has 0


class Form(NamedTuple):
    taps: tuple[Taps, ...]
    arrays: tuple[Access, ...]  # the image, the result and the operands
    weight: np.dtype
    stage: OutputStage
    staged: np.dtype  # in shared memory: that of the sums, or else the image's own
    batch_axes: int
    channels: int
    shift: int  # staged columns before the first that is needed, so that their vectors are aligned
    pad_factors: int  # axes of earlier passes, whose sums of weights scale the pad value
    threads: int
    blocks: int  # that must fit a multiprocessor, which limits the registers
    strip: int  # rows that a thread stages at once
    together: int  # strips whose loads a thread has under way at once
    run: int  # neighbouring columns whose sums a thread keeps
    interleaved: int  # rows among which neighbouring threads take turns, to keep their banks apart
    exchanges: bool  # whether sums go through shared memory, so that neighbouring threads store neighbours
    batch_first: bool  # whether neighbouring blocks take the same tile of neighbouring images
    staged_often: bool  # whether a block loops over planes, or over blocks of taps
    compensated: bool = False

    def columns_read(self, columns: int, taps: int) -> int:
        """By so many neighbouring outputs."""
        stride, dilation = self.taps[COLUMNS][2:4]
        return self.shift + reach(columns, taps, stride, dilation * self.channels)

    @property
    def band_blocks(self) -> tuple[int, int]:
        """That a block of results reads, down the columns and along the rows. The latter start at a word."""
        _, down, along = self.taps
        columns = self.columns_read(BAND, along.unrolled) - self.shift // 4 * 4
        return ceil_div(reach(BAND, down.unrolled, 1, down.dilation), BAND), ceil_div(columns, BAND)


class Span(NamedTuple):
    """One axis of the problem."""

    size: int
    windows: int
    before: int
    kernel: int
    turns: int  # of the loop over its taps
    weight_step: int
    first_weight: int  # bytes from the weights' address
    tile: int
    tiles: Divisor


class Place(NamedTuple):
    """Of an array's elements, in bytes. A step for each batch axis follows."""

    start: int
    plane_step: int
    row_step: int
    pixel_step: int
    channel_step: int


class Layout(NamedTuple):
    """Of a block's work, and its shared memory: the weights, the staged rows, and any exchanged sums."""

    pad: int  # the pad value's bits, repeated
    strips: Divisor  # down the staged rows
    vectors: Divisor  # along one
    runs: Divisor  # along a row of the tile
    stores: Divisor  # along one
    pixels_at: int
    pitch: int
    second_pixels_at: int  # planes take turns between two buffers
    sums_at: int
    sums_pitch: int


class Weights(NamedTuple):
    """A separable filter's taps along one axis, from the first."""

    kernel: int
    start: int
    step: int


class TapBlocks(NamedTuple):
    """A dense filter's taps, in blocks for each of which the pixels are staged."""

    total: int
    down: Divisor
    across: Divisor
    rows: int  # of a block
    turns: int  # along a row of a block
    row_length: Divisor  # of its weights in shared memory
