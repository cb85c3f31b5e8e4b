"""im2col in tiles. A tile owns a box of the columns: it stages the pixels that they show, then copies runs.

Short rows are joined: where a window starts on every pixel, a tap is the whole plane, shifted, with a mask
over the pixels that wrapped round from the next row.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, reach
from numcol.core.tiles import Extents, contiguous_bytes, shrink
from numcol.cpu.columns import budget, window_tiles
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided import interpreter, prefault, staging, streaming
from numcol.cpu.columns.strided.instructions import Loop, Program
from numcol.cpu.columns.strided.staging import Arrangement, Patch, Segment, Staged
from numcol.cpu.columns.window_tiles import Kind
from numcol.cpu.runtime import threads
from numcol.jit import host, tables
from numcol.ops.columns.plan import Axis, Plan, image_order, plain_axis

# A tile's pixels fill at most half a second-level cache, and in scratch memory a small share of the result.
_SCRATCH_SHARE, _LEAST_SCRATCH, _MOST_SCRATCH = 384, 48 << 10, 256 << 10
_SMALL_TILE = 24 << 10  # stays in the first-level cache
_SMALL_TILE_GAIN = 1.15
_LONG_ROW = 128  # bytes from which a row is worth a run of its own
_MOST_MASK_BYTES = 64 << 10
# Where a window's taps cross the padding in so many tiles, each of its own kind, tiles are so much larger.
_MOST_STEPS, _GROWTH = 32, 6
_PHASE_BYTES = 32  # of each phase of a row, to fill the vectors that split it


def _thinned(axis: Axis, border: int) -> tuple[Axis, int]:
    """The axis without the pixels that lie between all taps, and the offset of the first that stays."""
    every = math.gcd(axis.stride * (axis.windows > 1), axis.dilation * (axis.kernel > 1))
    first = -axis.before % max(every, 1)
    if every < 2 or first >= axis.size or (axis.padded and border != indexmath.CONSTANT):
        return axis, 0
    return axis._replace(size=axis.size - first).thinned(every), first * axis.pixel_step


def _tile_extents(
    axes: Sequence[Axis], itemsize: int, arrangement: Arrangement | None, growth: int
) -> list[int]:
    """The windows and the taps of a tile, for each axis in turn. It has `growth` times its usual share."""
    digits, order = staging.cols_digits(axes), image_order(axes)
    full = [count for axis in axes for count in (axis.windows, axis.kernel)]
    total = math.prod(full) * itemsize
    most = threads.tile_bytes(total) * growth

    def pixels(extents: Extents) -> list[int]:
        return [reach(extents[2 * i], extents[2 * i + 1], a.stride, a.dilation) for i, a in enumerate(axes)]

    def staged(extents: Extents) -> int:
        return math.prod(staging.rounded_extents(pixels(extents), arrangement)) * itemsize

    def cost(extents: Extents) -> float:
        """Per byte written: the byte itself, the pixels read, and the breaks in both streams."""
        budget.spend(10 + 4 * len(axes))
        box, entries = pixels(extents), math.prod(extents)
        written = contiguous_bytes(itemsize, [(d.step, extents[2 * d.axis + d.is_tap]) for d in digits])
        read = contiguous_bytes(itemsize, [(abs(axes[i].pixel_step), box[i]) for i in order])
        return 1 + math.prod(box) / entries * (0.5 + 128 / read) + 512 / written

    def within(extents: Extents, room: int) -> list[int]:
        def excess(extents: Extents) -> float:
            return max(staged(extents) / room, math.prod(extents) * itemsize / most)

        # The excess rules out cuts that are cheap only because they gain no room.
        return shrink(extents, lambda tile: excess(tile) <= 1, lambda tile: cost(tile) * excess(tile))

    if arrangement is None and not any(axis.padded for axis in axes):
        return within(full, _MOST_SCRATCH)
    large = within(full, min(max(total // _SCRATCH_SHARE, _LEAST_SCRATCH), _MOST_SCRATCH))
    small = within(large, max(_SMALL_TILE, staged([1] * len(full))))
    return small if cost(small) < cost(large) * _SMALL_TILE_GAIN else large


class _Part(NamedTuple):
    """Along one axis, pixels that a box brings into the tile."""

    position: int
    source: int
    loops: list[Loop]


def _parts(segment: Segment, tile: Staged, index: int, step: int) -> Iterator[_Part]:
    """A segment is one box, unless the tile has phases: then its whole rounds are one, between two ends."""
    phases, step, source = tile.phases(index), segment.slope * step, segment.pixel * step
    head = min(-segment.position % phases, segment.length) if phases > 2 else 0  # any two phases make a loop
    rounds, tail = divmod(segment.length - head, phases)
    for skipped, count, times in (0, head, 1), (head, phases, rounds), (segment.length - tail, tail, 1):
        at = segment.position + skipped
        across = Loop(count, tile.offset(index, at + 1) - tile.offset(index, at), step)
        if count and times:
            yield _Part(at, source + skipped * step, [across, Loop(times, tile.steps[index], phases * step)])


class _Writer:
    """Writes the program of each kind of tile, and keeps count of the scratch memory that they need."""

    def __init__(self, plan: Plan, axes: Sequence[Axis], arrangement: Arrangement | None, pad: bytes) -> None:
        self.axes, self.arrangement = axes, arrangement
        self.constant, self.pads_zeros = plan.border == indexmath.CONSTANT, not any(pad)
        self.plain = Arrangement(image_order(axes))
        self.itemsize, self.scratch = plan.pixel_bytes, 0

    def __call__(self, program: Program, kinds: Sequence[Kind]) -> None:
        axes = self.axes
        budget.spend(15 * len(axes))
        spans = [reach(k.windows, k.taps, a.stride, a.dilation) for k, a in zip(kinds, axes, strict=True)]
        patches = [[Patch(0, kind.taps, 0, kind.windows, 0)] for kind in kinds]
        if self._joins_rows(program, kinds):
            return self._copy_planes(program, kinds, spans, patches)
        tile = self._tile(program, kinds, staging.rounded_extents(spans, self.arrangement))
        for (at, cols, _), loops, _ in staging.boxes(axes, patches, tile):
            loops = [Loop(loop.times, loop.source, loop.target) for loop in loops]
            staging.copy(program, (moves.TARGET, cols), (tile.buffer, at), loops, self.itemsize)

    def _tile(self, program: Program, kinds: Sequence[Kind], extents: Sequence[int]) -> Staged:
        """The pixels, padded and arranged."""
        arrangement = self.arrangement
        if arrangement is None:
            if all(kind.inside for kind in kinds):
                return Staged(moves.SOURCE, 0, [axis.pixel_step for axis in self.axes])
            return self._stage(program, kinds, extents, self.plain)
        longest = max((segment.length for segment in kinds[arrangement.order[0]].shown), default=0)
        long = longest // arrangement.phases * self.itemsize >= _PHASE_BYTES
        if arrangement.phases == 1 or long or all(kind.inside for kind in kinds):
            return self._stage(program, kinds, extents, arrangement)
        # Short rows are padded first, so that the whole tile splits into phases as one run.
        padded = self._stage(program, kinds, extents, self.plain)
        tile = self._reserve(padded.end, extents, arrangement)
        loops = staging.rearranging_loops(extents, tile, padded)
        staging.copy(program, tile.place(), padded.place(), loops, self.itemsize)
        return tile

    def _reserve(self, start: int, extents: Sequence[int], arrangement: Arrangement) -> Staged:
        tile = staging.in_scratch(start, extents, self.itemsize, arrangement)
        self.scratch = max(self.scratch, tile.end)
        return tile

    def _stage(
        self,
        program: Program,
        kinds: Sequence[Kind],
        extents: Sequence[int],
        arrangement: Arrangement,
        start: int = 0,
    ) -> Staged:
        tile = self._reserve(start, extents, arrangement)
        if self.constant:
            self._pad(program, kinds, extents, tile)
            program.end_setup()
        per_axis = [
            [part for segment in kind.shown for part in _parts(segment, tile, index, axis.pixel_step)]
            for index, (kind, axis) in enumerate(zip(kinds, self.axes, strict=True))
        ]
        for parts in itertools.product(*per_axis):
            source = moves.SOURCE, sum(part.source for part in parts)
            loops = [loop for part in parts for loop in part.loops]
            staging.copy(program, tile.place(part.position for part in parts), source, loops, self.itemsize)
        return tile

    def _pad(self, program: Program, kinds: Sequence[Kind], extents: Sequence[int], tile: Staged) -> None:
        """Fills the slabs of padding round the pixels, or the whole tile if they come in short runs."""
        padded = [index for index, kind in enumerate(kinds) if not kind.inside]
        if any(not kinds[i].shown or tile.steps[i] < host.LINE or tile.phase_count > 1 for i in padded):
            return staging.fill(program, tile, moves.ELEMENT, self.itemsize)
        for index in padded:
            (shown,) = kinds[index].shown
            for low, high in (0, shown.position), (shown.position + shown.length, extents[index]):
                counts = [high - low if other == index else extent for other, extent in enumerate(extents)]
                target = moves.SCRATCH, tile.origin + tile.offset(index, low)
                if low < high:
                    program.sweep(
                        moves.FILL, [target, moves.ELEMENT], map(Loop, counts, tile.steps), [self.itemsize]
                    )

    def _joins_rows(self, program: Program, kinds: Sequence[Kind]) -> bool:
        if self.arrangement or not (self.constant and self.pads_zeros) or len(kinds) < 2:
            return False
        inner, outer = self.plain.order[:2]
        row, rows, length = self.axes[inner], self.axes[outer], self.axes[inner].size * self.itemsize
        whole = (kinds[inner].windows, kinds[inner].taps) == (
            row.size,
            row.kernel,
        ) and row.windows == row.size
        continues = (row.stride, rows.stride, row.window_step, rows.window_step) == (
            1,
            1,
            self.itemsize,
            length,
        )
        small = (
            length <= _LONG_ROW
            and row.reach < 3 * row.size
            and row.kernel > 1
            and row.kernel * kinds[outer].windows * length <= _MOST_MASK_BYTES
        )
        return whole and continues and small and not streaming.suits(length, program.stream_unit)

    def _copy_planes(
        self,
        program: Program,
        kinds: Sequence[Kind],
        spans: Sequence[int],
        patches: Sequence[Sequence[Patch]],
    ) -> None:
        """The tile's rows have no padding, and the masks stand in the place of weights."""
        axes, kinds, spans, itemsize = list(self.axes), list(kinds), list(spans), self.itemsize
        inner, outer = self.plain.order[:2]
        row = axes[inner]
        kinds[inner], spans[inner] = (
            kinds[inner]._replace(shown=(Segment(0, row.size, 0, 1),), inside=True),
            row.size,
        )
        margin = ceil_div((row.reach - row.size) * itemsize, host.LINE) * host.LINE
        tile = self._stage(program, kinds, spans, self.plain, margin)
        self.scratch = max(self.scratch, tile.end + margin)

        window, tap = np.arange(row.size), np.arange(row.kernel)[:, None]
        position = np.asarray(indexmath.place(window, tap, row.stride, row.dilation)) - row.before
        kept = ((position >= 0) & (position < row.size)).repeat(itemsize, 1)
        masks = np.tile(-kept.astype(np.int8), kinds[outer].windows)
        axes[inner] = row._replace(tap_weight_step=masks.shape[1], window_weight_step=itemsize)
        axes[outer] = axes[outer]._replace(window_weight_step=row.size * itemsize)
        (((at, cols, _), loops, _),) = staging.boxes(axes, patches, tile)
        places = (
            (moves.TARGET, cols),
            (moves.SCRATCH, at - row.before * itemsize),
            (moves.TABLE, program.data.add(masks)),
        )
        loops = [Loop(loop.times, loop.source, loop.target, loop.extra) for loop in loops]
        program.sweep(moves.COPY_MASKED, places, [Loop(itemsize, 1, 1, 1), *loops], (1, 1, 1))


def _tiles_interleave(axes: Sequence[Axis], extents: Extents, itemsize: int) -> bool:
    """Whether the columns have no gaps and a tile spans their outermost axis: threads then share pages."""
    digits = staging.cols_digits(axes)
    counts = [axes[digit.axis].kernel if digit.is_tap else axes[digit.axis].windows for digit in digits]
    whole = contiguous_bytes(itemsize, zip((digit.step for digit in digits), counts, strict=True))
    if whole != math.prod(counts) * itemsize or not digits or any(axis.window_step < 0 for axis in axes):
        return False
    return 2 * extents[2 * digits[-1].axis + digits[-1].is_tap] > counts[-1]


def tiled(plan: Plan, pad: bytes, alignment: int) -> Choice:
    itemsize, moved = plan.pixel_bytes, (plan.entries + plan.pixels) * plan.pixel_bytes
    # Neighbouring pixels stay, since vectors split them into phases faster than a loop picks them out.
    thinned = [
        (axis, 0) if abs(axis.pixel_step) == itemsize else _thinned(axis, plan.border)
        for axis in plan.axes or (plain_axis(1, 0, 0),)
    ]
    axes = [axis for axis, _ in thinned]
    arrangement = staging.arrangement_for_runs(axes)
    if plan.entries < 1.5 * math.prod(axis.reach for axis in axes) and not any(axis.padded for axis in axes):
        arrangement = None  # with so little overlap, rearranging a pixel first would not pay for itself
    extents = _tile_extents(axes, itemsize, arrangement, 1)
    if any(axis.padded and axis.kernel > _MOST_STEPS * extents[2 * i + 1] for i, axis in enumerate(axes)):
        extents = _tile_extents(axes, itemsize, arrangement, _GROWTH)
    phases = staging.rounded_extents([1] * len(axes), arrangement)
    tiles = [
        window_tiles.axis_tiles(axis, (extents[2 * i], extents[2 * i + 1]), plan.border, phases[i])
        for i, axis in enumerate(axes)
    ]
    writer = _Writer(plan, axes, arrangement, pad)
    origin = sum(offset for _, offset in thinned), plan.cols_start, 0
    table = moves.assemble(
        tiles,
        writer,
        (*tables.element_words(pad), 0, 0),
        origin,
        streaming.unit(moved, alignment),
        costly_setup=max(phases) > 1,
    )
    choice = interpreter.launcher(interpreter.copying(itemsize), table, writer.scratch, moved)
    size = plan.entries * itemsize
    if size >= prefault.LEAST_BYTES and _tiles_interleave(axes, extents, itemsize):
        return choice._replace(kernel=prefault.paged_in(choice.kernel, plan.cols_low, size, itemsize))
    return choice
