"""What the convolution kernels are compiled for, and the records in their tables.

A convolution is an implicit GEMM: its two matrices exist only as index math. The result has a *row* for each
window and a *column* for each filter, and each sum has a *depth* of taps times channels (GEMM's M, N and K).
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.window import MAX_RANK
from numcol.cuda.conv.bounds import Fields
from numcol.jit.arguments import Group
from numcol.jit.arithmetic import OutputStage
from numcol.jit.scalars import Conversion
from numcol.jit.tables import Divisor, Long, Table, word, words_in
from numcol.ops.algorithm import address_count

LINE = 128  # bytes in a line of a tile in shared memory
SLICE = 32  # bytes of depth that one tensor-core instruction takes
SWIZZLE_PERIOD = 8 * LINE  # bytes, to which a factor is aligned there
WARP, WARPGROUP_ROWS = 32, 64
FILTER_BLOCK = 32  # filters that are interleaved as TMA loads them
MOST_DIMS = MAX_RANK + 3  # of the rows and the outer ones of the columns, together
VECTOR, STRIDED, BY_VALUE = "vector", "strided", "by value"
FETCHED, SHARED = "fetched", "shared"  # operands in shared memory: a tile from TMA, or one row for all
ALONG_ROWS, ALONG_COLUMNS = "along rows", "along columns"
BY_ROWS, BY_PAIRS = "a lane for each row", "a lane for each pair"
EXCHANGED = {
    ALONG_COLUMNS: 8,
    BY_PAIRS: 2,
    ALONG_ROWS: 4,
    BY_ROWS: 1,
}  # 16-bit results that a thread then stores at once
EXCHANGE_BYTES = 1024  # of shared memory for each warp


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
    far_group_step: int = 0  # for TMA, that of the last coordinate; `group_step` is the first's


class Outputs(NamedTuple):
    """It is followed by `MOST_DIMS` divisors, and a `Target` for each array. The first divisors split a row's
    index, and the last ones a column's."""

    rows: int
    columns: int  # of a group
    row_dims: int
    slot: int  # of the result
    fields: Fields  # of the counter that tells the outputs from other sums


class Target(NamedTuple):
    """The result or an operand. Its steps along the other dimensions follow, in the divisors' places."""

    start: Long
    group_step: Long
    column_step: Long
    split_step: Long
    strip_step: Long


TARGET_WORDS = words_in(Target) + MOST_DIMS


class Recomputing(NamedTuple):
    """For the algorithm: the kinds of a row's indices, a column's and the arguments, and where each ends."""

    kinds: tuple[Group, ...]
    ends: tuple[int, ...]
    spaced: bool


class Storing(NamedTuple):
    """How a kernel applies the epilogue and stores, `lanes` neighbouring columns at a time."""

    output_stage: OutputStage
    lanes: int
    access: tuple[str, ...]  # to the result, and to each operand
    # Set where a fast sum can be NaN though the true one is not: the general algorithm then recomputes it.
    # Two more targets give that algorithm's pixel and column, and its records follow.
    recompute: Recomputing | None = None
    cropped: bool = False  # whether some sums are no outputs. The target after the operands' counts for that
    outer_columns: int = 0  # dimensions of the columns besides the innermost, whose extent `lanes` divides
    exchange: str = ""  # along what a warp regroups its results, through shared memory, before it stores them
    per_column: tuple[int, ...] = ()  # the arrays that are the same in every row, as a bias is

    @property
    def first_record(self) -> int:
        return address_count(len(self.output_stage.operands))

    @property
    def arrays(self) -> int:
        """The targets that every store needs."""
        return len(self.access) + self.cropped

    @property
    def targets(self) -> int:
        return self.arrays + 2 * bool(self.recompute)

    @property
    def targets_at(self) -> int:
        return self.first_record + words_in(Outputs) + MOST_DIMS * words_in(Divisor)

    @property
    def general_at(self) -> int:
        return self.targets_at + self.targets * TARGET_WORDS

    @property
    def end(self) -> int:
        """Where the kernel's own records start."""
        return self.general_at + (self.recompute.ends[-1] if self.recompute else 0)


class Grid(NamedTuple):
    """A tile's index counts the near columns first, then groups, rows, far columns and splits."""

    tiles: int
    near: Divisor
    groups: Divisor
    rows: Divisor
    far: Divisor
    steps: int  # of the whole depth; a step takes one line of it
    split_steps: int
    tap_steps: Divisor  # of one tap, where tiles skip some
    ring: int  # stages that the TMA kernel uses
    weights_at: int  # in its shared memory
    resident: int  # whether a block loads the weights of every step once, and keeps them


class LiveTaps(NamedTuple):
    """Of some tiles, whose other taps have only zero weights. One for each far column follows the `Grid`."""

    taps: Long  # `TAP_BITS` each, the first lowest
    steps: int
    column: int  # of the first tile


TAP_BITS, MOST_LIVE_TAPS, MOST_FAR_COLUMNS = 4, 15, 16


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


class Boxes(NamedTuple):
    """How one step of a factor lies in shared memory. A *box* is what TMA loads at once."""

    width: int  # bytes in a line, and of the swizzle
    lines: int
    panels: int  # boxes side by side along the rows or columns; several only if it is transposed
    deep: int  # boxes along the depth, which follow each other in each panel
    slots: int  # copies of all that: the weights have one for each tap that shares a load, and each tf32 term

    @property
    def total(self) -> int:
        return self.panels * self.deep * self.slots

    @property
    def box_bytes(self) -> int:
        return self.width * self.lines

    @property
    def slot_bytes(self) -> int:
        return self.box_bytes * self.deep * self.panels

    @property
    def loaded_bytes(self) -> int:
        return self.slot_bytes * self.slots

    @property
    def stage_bytes(self) -> int:
        return round_up(self.loaded_bytes, SWIZZLE_PERIOD)


class GemmConfig(NamedTuple):
    """How a block multiplies the tiles in its shared memory. Pairs are of the image and the weights."""

    op_class: str
    tile: Tile
    factors: tuple[np.dtype, np.dtype]  # of one size
    accumulator: np.dtype
    tf32x3: bool  # whether each float32 is split into two tf32 terms, and multiplied as three products
    # Whether lines run along the rows or columns, and not along the depth. Only TMA's two may differ.
    transposed: tuple[bool, bool]
    widths: tuple[int, int] = LINE, LINE  # of a line, in bytes
    # Row reuse: one load of the image serves this many taps of the last axis, `dilation` lines apart. They
    # add to the same sums; or if the image is transposed, each has 64 of the tile's rows.
    taps: int = 1
    dilation: int = 1
    filled: int = LINE  # bytes of depth in a step: fewer if the whole depth is shorter
    compensated: bool = False  # see `running_sums`
    interleaved: bool = False  # see `loader_device.interleaved`
    stores_in_bulk: bool = False  # by TMA
    fetches: int = 0  # operands that TMA then loads
    column_bytes: int = 0  # of the operands that are then `SHARED`
    skips: bool = False  # see `LiveTaps`

    @property
    def row_taps(self) -> int:
        return self.taps if self.transposed[0] else 1

    @property
    def depth_taps(self) -> int:
        return 1 if self.transposed[0] else self.taps

    @property
    def weight_terms(self) -> int:
        """`wgmma` reads the weights from shared memory, so both of their tf32 terms must be there."""
        return 2 if self.tf32x3 and self.op_class == WGMMA else 1

    def boxes(self, factor: int) -> Boxes:
        width, itemsize = self.widths[factor], self.factors[0].itemsize
        extent = self.tile.columns if factor else self.tile.rows // self.row_taps
        halo = 0 if factor else ceil_div((self.taps - 1) * self.dilation, 8) * 8
        slots = self.depth_taps * self.weight_terms if factor else 1
        if not self.transposed[factor]:
            return Boxes(width, extent + halo, 1, self.filled // width, slots)
        box_depth = self.widths[0] if factor and not self.transposed[0] else self.filled
        panels = ceil_div(extent * itemsize, width)
        return Boxes(width, box_depth // itemsize + halo, panels, self.filled // box_depth, slots)

    @property
    def stage_bytes(self) -> int:
        return self.boxes(0).stage_bytes + self.boxes(1).stage_bytes

    @property
    def depth(self) -> int:
        """Of one step."""
        return LINE // self.factors[0].itemsize

    @property
    def step_additions(self) -> int:
        if self.op_class == SIMT:
            return self.depth
        return self.depth_taps * (1 if self.promotes and self.op_class == WGMMA else LINE // SLICE)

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


WINDOWS, TILED, INTERLEAVED = "windows", "tiled", "interleaved"


class Feed(NamedTuple):
    """How TMA loads a factor."""

    mode: str  # of the tensor map
    rank: int  # coordinates between the first and the last


class PackForm(NamedTuple):
    rows: int  # of a thread
    down: int  # rows in one load
    across: int  # columns in one load
    straddles: bool  # whether a chunk may pass the end of the innermost dimension


class PackHeader(NamedTuple):
    """A copy of a strided matrix into dense rows. The dimensions of its rows follow, then its columns'.

    An item's index counts the near chunks of a row, then taps, middle chunks, rows and far chunks.
    """

    source: Source
    target: Source
    items: int
    near: Divisor
    taps: Divisor
    middle: Divisor
    rows: Divisor  # in threads
    tap_chunks: int
    all_rows: int
    filled_rows: int  # the others are zeros
    filled_columns: int
    counter: Long  # elements outside its bounds are zeros too
    fields: Fields
    pitch: Long
    row_dims: int
    column_dims: int


class PackDim(NamedTuple):
    extent: Divisor
    step: Long
    counter_step: Long


PACK_WORDS = 400  # of a table, within the 4 KB of parameters that every driver takes


class SplitKHeader(NamedTuple):
    """A `Target` for the partial sums follows. An *item* is a vector of columns, summed by `ways` threads."""

    items: int
    near_rows: Divisor  # its index counts so many rows before the vectors
    vectors: Divisor  # in a row
    width: Divisor  # items in a block
    ways: int
    splits: int


class TapsLastHeader(NamedTuple):
    chunks: int  # of a filter
    tap_chunks: Divisor
    taps: Divisor
    pitch: int  # of the taps in shared memory


class Strip(NamedTuple):
    """The outputs that a thread of the direct kernel owns along one axis, and the taps it takes at once."""

    outputs: int
    taps: int
    stride: int  # both are 0 where windows share too few pixels to load them only once
    dilation: int
    spacing: int = 1  # of the pixels, among the places that the strip's windows cover
    phase: int = 0  # the first of those places with a pixel


class DirectForm(NamedTuple):
    strip: Strip
    rank: int
    border: int
    real_zeros: bool
    whole: bool  # whether the strip's taps divide the kernel
    by_groups: bool  # whether a thread's lanes are groups, or else filters of one group
    compensated: bool
    spaced: bool  # whether another axis than the strip's is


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
    """Along the strip's axis, `windows` and `taps` count whole strips. Elsewhere `taps` are one phase's."""

    windows: Divisor
    taps: Divisor
    spacing: Divisor
    outputs: int
    kernel: int
    stride: int
    dilation: int
    before: int
    size: int
    pixel_step: int
    tap_step: int
    row_step: int
