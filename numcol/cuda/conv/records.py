"""What the convolution kernels are compiled for, and the records in their tables.

A convolution is an implicit GEMM: its two matrices exist only as index math. The result has a *row* for each
window and a *column* for each filter, and each sum has a *depth* of taps times channels (GEMM's M, N and K).
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div
from numcol.core.window import MAX_RANK
from numcol.jit.arguments import Group
from numcol.jit.arithmetic import OutputStage
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Divisor, Long, Table, word, words_in
from numcol.ops.algorithm import address_count

LINE = 128  # bytes in a line of a tile in shared memory
SLICE = 32  # bytes of depth that one tensor-core instruction takes
FILTER_BLOCK = 32  # filters that are interleaved as TMA loads them
MOST_ROW_DIMS = MAX_RANK + 3
VECTOR, STRIDED, BY_VALUE = "vector", "strided", "by value"


class Source(NamedTuple):
    """An address: one of the call's, and an offset."""

    slot: int
    start: Long = 0


@register_jitable
def address_of(table: Table, source: Source) -> int:
    return word(table, source.slot) + source.start


class Side(NamedTuple):
    """One index of a matrix. It counts an inner dimension, a `SpatialDim` for each axis, and an outer one."""

    length: int
    inner: Divisor
    inner_step: int
    outer_step: Long


class SpatialDim(NamedTuple):
    """Windows or taps: number i adds ``i * scale + shift`` to the position on an axis of `size` pixels."""

    extent: Divisor
    scale: int
    shift: int
    size: int
    step: int


class Matrix(NamedTuple):
    """Two `Side`s follow it in the table: the rows or columns, and the depth."""

    source: Source
    group_step: Long
    lanes_down: int  # whether neighbouring threads take neighbouring lines, and not chunks of one line


class Outputs(NamedTuple):
    """It is followed by `MOST_ROW_DIMS` divisors that split a row's index, and a `Target` for each array."""

    rows: int
    columns: int  # of a group
    row_dims: int
    slot: int  # of the result
    period: Divisor  # in every so many rows,
    kept: int  # only so many are outputs


class Target(NamedTuple):
    """The result or an operand. Its step along each dimension of the rows follows."""

    start: Long
    group_step: Long
    column_step: Long
    split_step: Long
    strip_step: Long


TARGET_WORDS = words_in(Target) + MOST_ROW_DIMS


class Recomputing(NamedTuple):
    """For the algorithm: the kinds of a row's indices, a column's and the arguments, and where each ends."""

    kinds: tuple[Group, ...]
    ends: tuple[int, ...]


class Storing(NamedTuple):
    """How a kernel applies the epilogue and stores, `lanes` neighbouring columns at a time."""

    output_stage: OutputStage
    lanes: int
    access: tuple[str, ...]  # to the result, and to each operand
    # Set where a fast sum can be NaN though the true one is not: the general algorithm then recomputes it.
    # Two more targets give that algorithm's pixel and column, and its records follow.
    recompute: Recomputing | None = None

    @property
    def first_record(self) -> int:
        return address_count(len(self.output_stage.operands))

    @property
    def targets(self) -> int:
        return len(self.access) + 2 * bool(self.recompute)

    @property
    def targets_at(self) -> int:
        return self.first_record + words_in(Outputs) + MOST_ROW_DIMS * words_in(Divisor)

    @property
    def general_at(self) -> int:
        return self.targets_at + self.targets * TARGET_WORDS

    @property
    def end(self) -> int:
        """Where the kernel's own records start."""
        return self.general_at + (self.recompute.ends[-1] if self.recompute else 0)


class Grid(NamedTuple):
    """A tile's index counts columns first, then rows, groups, and splits of the depth."""

    tiles: int
    columns: Divisor
    rows: Divisor
    groups: Divisor
    steps: int  # of the whole depth; a step takes one line of it
    split_steps: int
    ring: int  # stages that the TMA kernel uses
    lap: int  # steps that load weights when a block changes columns; later ones find them resident


SIMT, MMA, WGMMA = "simt", "mma", "wgmma"  # op classes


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
        """A warp's fragments of 16 rows by 8 columns, down and across."""
        return self.rows // (16 * self.warps_down), self.columns // (8 * self.warps_across)

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // self.threads


class GemmConfig(NamedTuple):
    """How a block multiplies the tiles in its shared memory."""

    op_class: str
    tile: Tile
    factors: tuple[np.dtype, np.dtype]  # of one size
    accumulator: np.dtype
    tf32x3: bool  # whether each float32 is split into two tf32 terms, and multiplied as three products
    transposed: bool  # lines run along the rows or columns (a weight gradient), and not along the depth
    box_bytes: int = LINE  # the width of a TMA box, and so of the image's swizzle
    # Row reuse: one load of the image serves this many taps of the last axis, `dilation` lines apart.
    taps: int = 1
    dilation: int = 1
    filled: int = LINE  # bytes in use of each line of the image: fewer if the whole depth is shorter
    compensated: bool = False  # see `running_sums`

    @property
    def lines(self) -> int:
        """Of the image in a stage."""
        return self.tile.rows + ceil_div((self.taps - 1) * self.dilation, 8) * 8

    @property
    def weight_terms(self) -> int:
        """`wgmma` reads the weights from shared memory, so both of their tf32 terms must be there."""
        return 2 if self.tf32x3 and self.op_class == WGMMA else 1

    @property
    def stage_bytes(self) -> int:
        return (self.lines + self.taps * self.weight_terms * self.tile.columns) * LINE

    @property
    def depth(self) -> int:
        """Of one step."""
        return LINE // self.factors[0].itemsize

    @property
    def step_additions(self) -> int:
        if self.op_class == SIMT:
            return self.depth
        return self.taps * (1 if self.promotes and self.op_class == WGMMA else LINE // SLICE)

    @property
    def promotes(self) -> bool:
        """Whether short tensor-core sums are added up in float32: tensor cores round towards zero, and keep
        only 13 bits of a float8 sum."""
        return self.tf32x3 or (self.factors[0].itemsize == 1 and self.accumulator.kind == "f")


class Loading(NamedTuple):
    """How a factor gets into shared memory."""

    conversion: Conversion
    rank: int
    border: int
    gathers: int  # elements in a load; with 0, whole chunks are copied as they are


class PackHeader(NamedTuple):
    """A copy of a strided matrix into dense rows. The dimensions of its rows follow, then its columns'."""

    source: Source
    target: Source
    items: int  # chunks
    near: Divisor  # an item's index counts this many chunks of a row, then the rows, then further chunks
    rows: Divisor
    filled_rows: int  # the others are zeros
    filled_columns: int
    filled_inner: int  # the same, for the innermost dimension of the columns
    pitch: Long
    row_dims: int
    column_dims: int


class BlockDiagonalDim(NamedTuple):
    extent: Divisor
    step: Long
    diagonal: int  # an element is zero unless its coordinates times these add up to zero


PACK_WORDS = 400  # of a table, within the 4 KB of parameters that every driver takes


class SplitKHeader(NamedTuple):
    """A `Target` for the partial sums follows. An *item* is a vector of columns, summed by `ways` threads."""

    items: int
    vectors: Divisor  # in a row
    width: Divisor  # items in a block
    ways: int
    splits: int


class Strip(NamedTuple):
    """The outputs that a thread of the direct kernel owns along one axis, and the taps it takes at once."""

    outputs: int
    taps: int
    stride: int  # both are 0 where windows share too few pixels to load them only once
    dilation: int


class DirectForm(NamedTuple):
    strip: Strip
    rank: int
    border: int
    real_zeros: bool
    whole: bool  # whether the strip's taps divide the kernel
    by_groups: bool  # whether a thread's lanes are groups, or else filters of one group
    compensated: bool


class Steps(NamedTuple):
    group: Long
    column: Long
    channel: Long


class DirectHeader(NamedTuple):
    """A `DirectAxis` follows for the strip's axis, and then one for each other axis, last axes first.

    A thread's index counts splits and vectors of columns before the windows if the channels are last
    (*near*), and otherwise after them (*far*). The unused divisors are 1.
    """

    threads: int
    near_splits: Divisor
    near_vectors: Divisor
    far_vectors: Divisor
    batch: Divisor
    vectors: Divisor  # in a group
    terms: int  # of a sum; each is a strip's taps
    splits: int
    batch_rows: int
    image: Source
    weight: Source
    batch_step: Long
    image_steps: Steps
    weight_steps: Steps


class DirectAxis(NamedTuple):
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
