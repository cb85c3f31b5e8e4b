"""What the convolution kernels are compiled for, and the records in their tables.

To a kernel, a convolution is a product of two matrices that exist only as index math. The image's has a *row*
for each window, and the weight's a *column* for each filter; both have the *depth* of the sum.
"""

from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.window import MAX_RANK
from numcol.jit.arithmetic import OutputStage
from numcol.jit.divisors import Divisor
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Long, words_in
from numcol.ops.conv import algorithm

LINE = 128  # bytes in a line of a tile in shared memory
LEAST_PIECE = 32  # of a line: the bytes of depth that one product takes
FILTER_BLOCK = 32  # the copy engine interleaves so many filters
MOST_DIGITS = MAX_RANK + 3
VECTOR, STRIDED, BY_VALUE = "vector", "strided", "by value"


class Source(NamedTuple):
    """An address: one of the call's, and an offset."""

    slot: int
    start: Long = 0


class Side(NamedTuple):
    """How an index splits up: first an inner digit, then a `Digit` for each spatial axis, last the rest."""

    length: int
    inner: Divisor
    inner_step: int
    outer_step: Long


class Digit(NamedTuple):
    """It adds ``digit * scale + shift`` to the position along an axis of `size` pixels."""

    extent: Divisor
    scale: int
    shift: int
    size: int
    step: int


class Matrix(NamedTuple):
    """Two sides follow: that of the rows or columns, and that of the depth."""

    source: Source
    group_step: Long
    lanes_down: (
        int  # whether neighbouring threads take neighbouring lines of a tile, and not one line's chunks
    )


def side_words(rank: int) -> int:
    return words_in(Side) + rank * words_in(Digit)


def matrix_words(rank: int) -> int:
    return words_in(Matrix) + 2 * side_words(rank)


class Outputs(NamedTuple):
    """There follow the `MOST_DIGITS` divisors that split a row's index, and a `Target` for each array."""

    rows: int
    columns: int  # of a group
    digits: int
    slot: int  # of the result
    period: Divisor  # in every so many rows,
    kept: int  # only so many are outputs


class Target(NamedTuple):
    """Its step for each digit of a row follows."""

    start: Long
    group_step: Long
    column_step: Long
    split_step: Long
    strip_step: Long


TARGET_WORDS = words_in(Target) + MOST_DIGITS


class Storing(NamedTuple):
    """How a kernel finishes its sums, `lanes` neighbouring columns at a time."""

    output_stage: OutputStage
    lanes: int
    access: tuple[str, ...]  # to the result, and to each operand
    # Where a fast sum can be NaN though the true one is not, the general kernel has the last word. Two more
    # targets then count its pixels and columns, and its records follow.
    mend: algorithm.Form | None = None

    @property
    def first_record(self) -> int:
        return algorithm.address_count(len(self.output_stage.operands))

    @property
    def targets(self) -> int:
        return len(self.access) + 2 * bool(self.mend)

    @property
    def general_at(self) -> int:
        return (
            self.first_record
            + words_in(Outputs)
            + MOST_DIGITS * words_in(Divisor)
            + self.targets * TARGET_WORDS
        )

    @property
    def end(self) -> int:
        """Where the kernel's own records start."""
        return self.general_at + (algorithm.most_words(len(self.output_stage.operands)) if self.mend else 0)


class Grid(NamedTuple):
    """A tile's index counts columns first, then rows, groups, and splits of the depth."""

    tiles: int
    columns: Divisor
    rows: Divisor
    groups: Divisor
    steps: int  # of the whole depth; a step takes one line of it
    split_steps: int
    ring: int  # the stages that a pipeline uses
    lap: int  # after so many steps on the same columns, every stage has the weights that it will need


SIMT, MMA, WGMMA = "simt", "mma", "wgmma"


class Tile(NamedTuple):
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    blocks: int  # on a multiprocessor

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def fragments(self) -> tuple[int, int]:
        """How many pieces of 16 rows by 8 columns a warp has, down and across."""
        return self.rows // (16 * self.warps_down), self.columns // (8 * self.warps_across)


class Multiplying(NamedTuple):
    """How a block multiplies the tiles in its shared memory."""

    tier: str
    tile: Tile
    factors: tuple[np.dtype, np.dtype]  # of one size
    accumulator: np.dtype
    split: bool  # whether each float32 enters as two tf32 terms
    # A line runs along the depth; or, in a weight gradient, along the rows or columns.
    transposed: bool
    piece: int = LINE  # bytes in each of the pieces that the image's lines come in
    # One load of the image serves so many taps along its last axis, each `dilation` lines further on.
    taps: int = 1
    dilation: int = 1
    # Bytes of the image's lines that are loaded and multiplied: fewer if that is all the depth.
    filled: int = LINE
    carries: bool = False  # see `kernels.conv_carry`

    @property
    def lines(self) -> int:
        """Of the image in a stage."""
        return self.tile.rows + ceil_div((self.taps - 1) * self.dilation, 8) * 8

    @property
    def weight_terms(self) -> int:
        """Warpgroups read the weights from shared memory, so both terms of split ones must be there."""
        return 2 if self.split and self.tier == WGMMA else 1

    @property
    def stage_bytes(self) -> int:
        return (self.lines + self.taps * self.weight_terms * self.tile.columns) * LINE

    @property
    def depth(self) -> int:
        """Of one step."""
        return LINE // self.factors[0].itemsize

    @property
    def step_additions(self) -> int:
        """That each sum takes in one step."""
        if self.tier == SIMT:
            return self.depth
        return self.taps * (1 if self.promotes and self.tier == WGMMA else LINE // LEAST_PIECE)

    @property
    def promotes(self) -> bool:
        """Tensor cores round their sums towards zero, and keep only 13 bits of float8's. So they get short
        sums, which ordinary additions then collect."""
        return self.split or (self.factors[0].itemsize == 1 and self.accumulator.kind == "f")


class Loading(NamedTuple):
    """How one factor gets from its array to shared memory."""

    conversion: Conversion
    rank: int
    border: int
    gathers: int  # so many elements at a time; with none, it copies whole chunks as they are


class Packer(NamedTuple):
    """A job copies a matrix of strided elements into rows that lie one after the other. Its `PackDigit`s
    follow: those of the rows, then those of the columns."""

    source: Source
    target: Source
    items: int  # chunks
    near: Divisor  # an item's index counts so many chunks of a row, then the rows, then more chunks
    rows: Divisor
    filled_rows: int  # the others are zeros
    filled_columns: int
    pitch: Long
    row_digits: int
    column_digits: int


class PackDigit(NamedTuple):
    extent: Divisor
    step: Long
    size: int  # an element is zero from here on,
    mark: int  # and also unless its digits, times their marks, add up to zero


PACK_WORDS = 400


class Collector(NamedTuple):
    """Its partial sums are one more `Target`. A block's threads are some runs of columns, times `ways`."""

    items: int
    runs: Divisor  # in a row
    width: Divisor  # items in a block
    ways: int
    splits: int


class Strip(NamedTuple):
    """The outputs that a thread of the direct kernel owns along one axis, and the taps it takes at once."""

    outputs: int
    taps: int
    stride: int  # both are zero where windows share too few pixels to keep them in order
    dilation: int


class DirectForm(NamedTuple):
    strip: Strip
    rank: int
    border: int
    real_zeros: bool
    whole: bool  # whether the strip's taps divide the kernel
    by_groups: bool  # whether a thread's lanes are groups, each with its own pixels, or filters
    carries: bool


class Steps(NamedTuple):
    group: Long
    column: Long
    channel: Long


class Direct(NamedTuple):
    """A `Stencil` follows for the strip's axis, and then one for each other axis, last axes first.

    A thread's index counts `near` splits and runs of columns, the windows, `far` runs, the batch, and `far`
    splits: either the near or the far ones are all there are.
    """

    threads: int
    near_splits: Divisor
    near_runs: Divisor
    far_runs: Divisor
    batch: Divisor
    runs: Divisor  # in a group
    terms: int  # of a sum, each as long as a strip's taps
    splits: int
    batch_rows: int
    image: Source
    weight: Source
    batch_step: Long
    image_steps: Steps
    weight_steps: Steps


class Stencil(NamedTuple):
    """Along the strip's axis, `windows` and `taps` count whole strips."""

    windows: Divisor
    taps: Divisor
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int
    size: int
    pixel_step: int
    tap_step: int
    row_step: int
