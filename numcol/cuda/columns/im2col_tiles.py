"""Plans `im2col_tiles_kernel`, for any layout and order.

All tiles have one shape: the last along an axis moves back to overlap its neighbour. A tile is read, and
written, as rows of a contiguous *line*. A thread keeps one place in the line that is read, and one in the
line that is written. Whatever differs between rows or tiles comes from a table in shared memory.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cuda.columns import costs
from numcol.cuda.columns import im2col_tiles_shape as shapes
from numcol.cuda.columns.costs import Estimate
from numcol.cuda.columns.im2col_tiles_shape import ExtentPart, packet_size
from numcol.cuda.columns.widening import SINGLE
from numcol.cuda.primitives.shared import ROW_BYTES
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.tables import Divisor, TableDim, divisor, table_dim
from numcol.ops.columns.plan import Plan, image_order, merge_channels

MOST_THREADS = 512
GUARD_BYTES = 32  # round the pixels in shared memory, since unaligned packets are read past their ends
# What a multiprocessor's blocks must write to pay for their set-up. Beyond that, more waves balance better.
_BYTES_PER_WAVE, _MOST_WAVES = 320 << 10, 16
_SHORT_LINE_BYTES = 2048  # unaligned lines shorter than this share many sectors with other tiles
_LONG_CALL_BYTES = 96 << 20  # of columns; such a call loses more than it gains by an early start
_SHORT_TABLE, _LONG_TABLE = 300, 500  # words: parameters may fill 4 KB, but a launch copies them all
_MOST_SHARED_BYTES = 48 << 10


class Split(NamedTuple):
    """How the windows or the taps of an axis are divided among the tiles."""

    tiles: TableDim
    extent: int
    last: int  # where the last tile starts
    position_step: int
    cols_step: tables.Long


class Polyphase(NamedTuple):
    """Index i of an axis lies at `i // phases` times `jump` plus `i % phases` times `step`."""

    phases: Divisor
    jump: int
    step: int


class StagedAxis(NamedTuple):
    """An axis of the staged pixels. The *cut* axis lies partly in the line and partly in the rows."""

    length: Divisor
    in_image: Polyphase  # in pixels
    in_shared: Polyphase  # in bytes
    before: int
    size: int
    border: int
    pixel_step: tables.Long
    is_cut: int
    first_split: int  # its splits, as places in the table
    stop_split: int


class WrittenAxis(NamedTuple):
    """A dimension of a tile of the columns. Its index i shows the staged index `start + i * step`."""

    length: Divisor
    start: int
    step: int
    in_shared: Polyphase
    cols_step: tables.Long


class Box(NamedTuple):
    """Rows of a line. The records from `first` to `middle` make the line, and those up to `stop` the rows."""

    first: int
    middle: int
    stop: int
    length: int
    rows: int
    row_table: int  # in shared memory
    width: Divisor  # threads side by side
    height: int


class Header(NamedTuple):
    pad: tables.Element
    tiles: int
    first_split: int
    stop_split: int
    cols_start: tables.Long
    row_tables: int  # the sum of the offsets of the two tables of staged rows, which take turns
    cut_size: int
    cut_border: int
    cut_step: tables.Long
    packet_reads: int
    aligned_writes: int
    contiguous: int  # whether each packet that is written is contiguous in shared memory
    staged: Box
    written: Box


def variant(plan: Plan) -> Variant:
    words = _SHORT_TABLE if len(plan.spatial) in (1, 2) else _LONG_TABLE
    return Variant(".columns.im2col_tiles_kernel", (plan.pixel_bytes, not plan.is_constant), words)


class _Tile:
    """Works out a tile's records. Its axes are in the image's order, innermost first."""

    def __init__(self, plan: Plan, alignment: int, limits: Limits) -> None:
        self.plan, self.itemsize, self.packet = plan, plan.pixel_bytes, packet_size(plan.pixel_bytes)
        axes = plan.axes or (SINGLE,)
        self.axes = [axes[index] for index in image_order(axes)]
        self.full = shapes.full_extents(self.axes)
        self.extents = shapes.tile_extents(self.axes, self.itemsize, limits)
        self.spans = shapes.spans(self.axes, self.extents)
        self.in_packets = self._align_reads(alignment)
        self.splits, self.tiles = self._split_axes()

        self.line, self.rows = shapes.line_and_rows(self.axes, self.extents, self.itemsize, limits)
        if self.spans[0].lead and self.extents[1] == 1:
            self.rows.append(ExtentPart(1, 1))  # the lead belongs to the taps, even to a single one
        length, rows = (math.prod(part.length for part in parts) for parts in (self.line, self.rows))
        self.aligned = self._writes_are_aligned(length, alignment)
        self.packets = ceil_div(length + (0 if self.aligned else self.packet - 1), self.packet)
        self.threads = shapes.block_size(self.packets, rows, self.spans[0].phases, limits)

        self.cut_axis, self.line_jumps = self._cut_staged_line()
        steps, self.elements = shapes.shared_layout(self.axes, self.spans, self.extents)
        self.layouts = [
            Polyphase(divisor(span.phases), jump * self.itemsize, step * self.itemsize)
            for span, (jump, step) in zip(self.spans, steps, strict=True)
        ]

    def _is_split(self, axis: int) -> bool:
        return self.extents[2 * axis : 2 * axis + 2] != self.full[2 * axis : 2 * axis + 2]

    def _align_reads(self, alignment: int) -> bool:
        """Widens the innermost span so that it is read in aligned packets, if padding never cuts one."""
        axis, (windows, taps), packet = self.axes[0], self.extents[:2], self.packet
        dilation, before = axis.as_stored()
        lead = (min(0, dilation) * (taps - 1) - before) % packet
        span = shapes.span(axis, windows, taps, lead, packet)
        dims = (windows, axis.windows, axis.stride), (taps, axis.kernel, dilation)
        moves = [step * count for part, whole, step in dims if part < whole for count in (part, whole)]
        steps = [other.pixel_step for other in self.axes[1:] if other.size > 1]
        possible = (
            axis.pixel_step == self.itemsize
            and span.unit == 1
            and (span.phases == span.jump or span.phases % packet == span.jump % packet == 0)
            and not axis.pads_with_pixels
            and math.gcd(axis.size, *moves) % packet == 0
            and math.gcd(alignment, *steps) % (packet * self.itemsize) == 0
        )
        if possible:
            self.spans[0] = span
        return possible

    def _split_axes(self) -> tuple[list[list[Split]], int]:
        """Each axis' splits, and the number of tiles. Consecutive tiles are neighbours in the columns."""
        splits: list[list[Split]] = [[] for _ in self.axes]
        tiles = 1
        for step, index in shapes.cols_dims(self.axes):
            extent, whole, axis = self.extents[index], self.full[index], self.axes[index // 2]
            if extent < whole:
                count, move = ceil_div(whole, extent), axis.as_stored()[0] if index % 2 else axis.stride
                splits[index // 2] += [Split(table_dim(tiles, count), extent, whole - extent, move, step)]
                tiles *= count
        return splits, tiles

    def _writes_are_aligned(self, length: int, alignment: int) -> bool:
        steps = {index: step for step, index in shapes.cols_dims(self.axes)}
        moves = [steps[part.extent] * part.scale for part in self.rows if part.length > 1]
        for split in itertools.chain(*self.splits):
            moves += [split.cols_step * split.extent, split.cols_step * split.last]
        common = math.gcd(alignment, self.plan.cols_low, length * self.itemsize, *moves)
        return common % (self.packet * self.itemsize) == 0

    def _cut_staged_line(self) -> tuple[int, int]:
        """The cut axis, and how many of its jumps lie in the line. Its span grows to whole rows."""
        per_thread = self.packet if self.in_packets else 1
        room, cut = self.threads * per_thread, 0
        while cut + 1 < len(self.axes):
            # An axis wholly in the line must show the same pixels in every tile, give or take an offset.
            axis, pixels = self.axes[cut], self.spans[cut].pixels
            settled = not self._is_split(cut) or (axis.kernel == axis.stride == 1 and not axis.padded)
            if not settled or pixels * self.spans[cut + 1].phases > room:
                break
            room, cut = room // pixels, cut + 1
        span = self.spans[cut]
        whole = per_thread // math.gcd(per_thread, span.phases) if cut == 0 else 1
        most = room // (span.phases * whole) * whole  # a block has a thread for each phase

        def usefulness(jumps: int) -> float:
            """Little staged in vain, few threads idle, and a line not much narrower than the block."""
            needed, width = span.jumps / (ceil_div(span.jumps, jumps) * jumps), jumps * span.phases / room
            return needed**3 * width * int(1 / width) * math.sqrt(min(1, 4 * width))

        jumps = max(range(min(most, span.jumps), 0, -whole), key=usefulness)
        self.spans[cut] = span._replace(jumps=ceil_div(span.jumps, jumps) * jumps)
        return cut, jumps

    def staged(self, places: Sequence[int]) -> tuple[list[StagedAxis], list[StagedAxis]]:
        """The records of the line and of the rows. `places` are where the axes' splits lie in the table."""
        line, rows = [], []
        for index, (axis, span) in enumerate(zip(self.axes, self.spans, strict=True)):
            dilation, before = axis.as_stored()
            record = StagedAxis(
                length=divisor(span.pixels),
                in_image=Polyphase(divisor(span.phases), span.jump, span.unit),
                in_shared=self.layouts[index],
                before=before + span.lead + (self.extents[2 * index + 1] - 1) * max(0, -dilation),
                size=axis.size,
                border=axis.border if axis.padded else CONSTANT,
                pixel_step=axis.pixel_step,
                is_cut=index == self.cut_axis,
                first_split=places[index],
                stop_split=places[index + 1],
            )
            if index > self.cut_axis:
                rows.append(record)
                continue
            in_line = span.phases * self.line_jumps if record.is_cut else span.pixels
            line.append(record._replace(length=divisor(in_line), stop_split=record.first_split))
            if record.is_cut or self._is_split(index):  # the tile's origin travels with the rows
                in_image, in_shared = (
                    Polyphase(divisor(1), layout.jump * self.line_jumps, 0)
                    for layout in (record.in_image, record.in_shared)
                )
                length = divisor(span.pixels // in_line)
                rows.append(record._replace(length=length, in_image=in_image, in_shared=in_shared, before=0))
        return line, rows

    def written(self, part: ExtentPart) -> WrittenAxis:
        index, is_tap = divmod(part.extent, 2)
        axis, span, layout = self.axes[index], self.spans[index], self.layouts[index]
        length = divisor(part.length)
        if not is_tap:
            return WrittenAxis(length, 0, span.phases * part.scale, layout, axis.window_step * part.scale)
        step = axis.as_stored()[0] // span.unit if part.length > 1 else 0
        return WrittenAxis(
            length, span.lead + (part.length - 1) * max(0, -step), step, layout, abs(axis.tap_step)
        )


def _is_contiguous(line: Sequence[WrittenAxis], aligned: bool, itemsize: int) -> bool:
    if not line:
        return False
    length, start, step, (phases, jump, phase_step), _ = line[0]
    places = (divmod(start + index * step, phases.value) for index in range(length.value))
    offsets = [jumps * jump + phase * phase_step for jumps, phase in places]
    whole = len(line) == 1 or (aligned and length.value % packet_size(itemsize) == 0)
    return whole and all(after - before == itemsize for before, after in itertools.pairwise(offsets))


def _length(records: Sequence[StagedAxis | WrittenAxis]) -> int:
    return math.prod(record.length.value for record in records)


def _box(
    at: int, records: tuple[Sequence[StagedAxis | WrittenAxis], ...], row_table: int, width: int, threads: int
) -> Box:
    line, rows = records
    middle = at + tables.words_of(line)
    stop = middle + tables.words_of(rows)
    return Box(at, middle, stop, _length(line), _length(rows), row_table, divisor(width), threads // width)


def _waves(plan: Plan, header: Header, limits: Limits) -> int:
    if not header.aligned_writes and header.written.length * plan.cols_bytes < _SHORT_LINE_BYTES:
        return 1  # so that neighbouring blocks keep in step
    wave_bytes = limits.multiprocessors * _BYTES_PER_WAVE * (1 if header.contiguous else 2)
    return min(max(plan.entries * plan.cols_bytes // wave_bytes, 1), _MOST_WAVES)


def _cycles(plan: Plan, header: Header, limits: Limits) -> float:
    staged, written = header.staged, header.written
    staging = staged.rows * (7.4 + 0.39 * staged.length / (4 if header.packet_reads else 1))
    unaligned = 0 if header.aligned_writes else 3.5 + 0.065 * written.length
    writing = written.rows * (unaligned + written.length * (0.05 if header.contiguous else 0.069))
    memory = 1.32 * costs.memory(plan.pixels * plan.pixel_bytes, plan.entries * plan.cols_bytes)
    start = 1800 + 2500 * len(plan.spatial)
    return start + costs.overlapped(header.tiles * (staging + writing), memory) / limits.multiprocessors


def estimate(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Estimate:
    plan = merge_channels(plan)
    if any(axis.reach + 8 * axis.stride + axis.dilation + axis.size > INDEX_LIMIT // 4 for axis in plan.axes):
        raise Unsuitable
    tile = _Tile(plan, alignment, limits)
    first = tables.FIRST_RECORD + tables.words_in(Header)
    places = [*itertools.accumulate(map(tables.words_of, tile.splits), initial=first)]
    staged, written = tile.staged(places), ([*map(tile.written, tile.line)], [*map(tile.written, tile.rows)])

    # Shared memory: the pixels, two tables of staged rows with one row more, and the table of written rows.
    pixel_bytes = ceil_div(tile.elements * tile.itemsize, ROW_BYTES) * ROW_BYTES + 2 * GUARD_BYTES
    table_bytes = (_length(staged[1]) + 1) * ROW_BYTES
    width = _length(staged[0]) // (tile.packet if tile.in_packets else 1)
    reads = _box(places[-1], staged, pixel_bytes, width, tile.threads)
    writes = _box(reads.stop, written, pixel_bytes + 2 * table_bytes, tile.packets, tile.threads)
    shared_bytes = writes.row_table + writes.rows * ROW_BYTES
    if (
        tile.tiles > INDEX_LIMIT
        or shared_bytes > _MOST_SHARED_BYTES
        or writes.stop > variant(plan).table_words
    ):
        raise Unsuitable

    cut_axis = staged[0][-1]
    header = Header(
        pad=tables.element_words(pad),
        tiles=tile.tiles,
        first_split=first,
        stop_split=places[-1],
        cols_start=plan.cols_low,
        row_tables=2 * pixel_bytes + table_bytes,
        cut_size=cut_axis.size,
        cut_border=cut_axis.border,
        cut_step=cut_axis.pixel_step,
        packet_reads=tile.in_packets,
        aligned_writes=tile.aligned,
        contiguous=_is_contiguous(written[0], tile.aligned, tile.itemsize),
        staged=reads,
        written=writes,
    )
    records = [header, tile.splits, staged, written]
    waves, early = _waves(plan, header, limits), plan.entries * plan.cols_bytes < _LONG_CALL_BYTES
    made = Launch(variant(plan), tile.tiles, tile.threads, shared_bytes, records, waves, early=early)
    return Estimate(_cycles(plan, header, limits), made)


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    return estimate(plan, pad, alignment, limits).launch
