"""col2im by scattering: a tile adds runs of the columns to its pixels' accumulators, then rounds them."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, round_up, span, steps_within
from numcol.core.tiles import Extents, Unsuitable, contiguous_bytes, shrink
from numcol.cpu.columns import budget, geometry, partition
from numcol.cpu.columns.strided import copies, interpreter, staging, unfolding
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided.instructions import Assembler, Operand
from numcol.cpu.columns.strided.staging import Blocks
from numcol.cpu.runtime import threads
from numcol.ops.columns.plan import Axis, Plan, image_order

# A thread's scratch memory fills at most half a second-level cache, and that of sixteen threads is under 5%
# of a large result. With less than the least, the pieces that a tile reads are too short.
_SCRATCH_SHARE, _LEAST_SCRATCH, _MOST_SCRATCH = 336, 80 << 10, 256 << 10
_SCRATCH_LIMIT = 8 << 20  # only very wide padding gets here
_LEAST_SKEWED = 12  # rows of a skewed block; fewer are cheap to list one by one, in the order of memory
# Adding short runs that overlap costs more than copying them: a load must wait for the stores before it.
_LEVEL_COSTS = unfolding.Costs(longest_run=24, run=3, level=1.3)
_LONGEST_SPAN = 32  # of the windows in a level
_FEW_TAPS = 9  # on a pixel; with more, reading the columns takes most of the time
_SPARE_MARGIN = 8  # padding up to this wide gets accumulators that are thrown away, which keeps runs whole


class _Kind(NamedTuple):
    """A tile along one axis. Its accumulators cover its pixels, and the padding that maps to them."""

    pixels: int
    first: int  # the accumulator of its first pixel
    extent: int  # in accumulators
    blocks: tuple[staging.TapBlock, ...]
    padding: tuple[geometry.Segment, ...]  # from accumulators of the padding to those of the pixels


def _blocks(axis: Axis, low: int, high: int, at: int, may_grow: bool) -> Iterator[staging.TapBlock]:
    """The taps at places low to high - 1, as few blocks in the columns' order. `low` is accumulator `at`."""
    taps, windows = (axis.kernel, axis.dilation), (axis.windows, axis.stride)
    tap_major = geometry.is_tap_major(axis)
    (outer, jump), (inner, step) = (taps, windows) if tap_major else (windows, taps)

    def row(index: int) -> tuple[int, int]:
        """For one value of the outer index: the first value of the inner one, and their count."""
        first, stop = steps_within(index * jump, step, low, high, inner)
        return first, stop - first

    def regular_rows(start: int, skew: int, growth: int) -> int:
        """How many rows from `start` on change by so much from each to the next. A galloping search."""
        first, count = row(start)

        def differs(i: int) -> bool:
            return row(start + i) != (first + i * skew, count + i * growth)

        bound = 1
        while bound < end - start and not differs(bound):
            bound *= 4
        budget.spend(4 + 3 * bound.bit_length())
        return bisect.bisect(range(end - start), False, bound // 4 + 1, min(bound, end - start), key=differs)

    index, end = steps_within(0, jump, low - (inner - 1) * step, high, outer)
    while index < end:
        (first, count), following = row(index), row(index + 1)
        skew, growth = following[0] - first, following[1] - count
        rows = regular_rows(index, skew, growth) if jump % step == 0 and (may_grow or not growth) else 0
        if rows < _LEAST_SKEWED:
            rows, skew, growth = regular_rows(index, 0, 0), 0, 0
        budget.spend(8)
        if count:
            place, ranges = index * jump + first * step, [(index, rows), (first, count)]
            (tap, tap_count), (window, window_count) = ranges if tap_major else ranges[::-1]
            yield staging.TapBlock(tap, tap_count, window, window_count, at + place - low, skew, growth)
        index += rows


def _kind(
    axis: Axis, low: int, high: int, padding: Sequence[geometry.Segment], margin: int, may_grow: bool
) -> tuple[_Kind, int]:
    """The tile of pixels low to high - 1, and the window from which its blocks count."""
    parts = [part for segment in padding if (part := geometry.clip(segment, low, high)).length]
    margin, after = 0 if padding else margin, axis.reach - axis.before - axis.size
    first = -axis.before if low == 0 and axis.before <= margin else low
    end = high + after if high == axis.size and 0 < after <= margin else high
    spans: list[list[int]] = []  # of the positions that have accumulators
    for start, stop in sorted([(first, end), *((at, at + length) for at, length, _, _ in parts)]):
        if spans and spans[-1][1] >= start:
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])

    def accumulator(position: int) -> int:
        return sum(min(stop, position) - start for start, stop in spans if start < position)

    blocks = [
        block
        for start, stop in spans
        for block in _blocks(axis, start + axis.before, stop + axis.before, accumulator(start), may_grow)
    ]
    base = min((block.window for block in blocks), default=0)
    parts = [
        geometry.Segment(accumulator(at), length, accumulator(pixel), slope)
        for at, length, pixel, slope in parts
    ]
    relative = tuple(block._replace(window=block.window - base) for block in blocks)
    return _Kind(high - low, accumulator(low), accumulator(spans[-1][1]), relative, tuple(parts)), base


def _tile_extents(
    plan: Plan, room: int, buffers: int, phases: Sequence[int], levels: Sequence[unfolding.Level] = ()
) -> list[int]:
    """For `room` accumulators, of which each pixel has so many `buffers`."""
    axes, moved = plan.axes, geometry.moved_bytes(plan)
    dims, order = geometry.cols_dims(axes), image_order(axes)
    share = plan.pixels * threads.tile_bytes(moved) // moved
    margins = [min(axis.reach - axis.size, 2 * _SPARE_MARGIN) if axis.padded else 0 for axis in axes]

    def fits(extents: Extents) -> bool:
        box = [
            round_up(extent + max(margin, 0) * (extent > margin), count)
            for extent, margin, count in zip(extents, margins, phases, strict=True)
        ]
        staged = math.prod(box) * buffers
        for level in levels:
            windows = [
                ceil_div(n + span(a.kernel, a.dilation) - 1, a.stride)
                for n, a in zip(extents, axes, strict=True)
            ]
            staged += level.elements(
                [(min(n, a.windows), a.kernel) for n, a in zip(windows, axes, strict=True)], box
            )
        return staged <= room and math.prod(extents) <= max(share, 1)

    def cost(extents: Extents) -> float:
        """Per byte read: penalties for short pieces of either array, and for windows that an edge cuts."""
        budget.spend(5 + 3 * len(axes))
        counts, cut = [], 0.0
        for (index, is_tap), (whole, (step,)) in dims.items():
            axis, extent = axes[index], extents[index]
            gap = axis.dilation if is_tap else axis.stride
            counts.append((step, whole if extent == axis.size else min(whole, ceil_div(extent, gap))))
            if is_tap and extent < axis.size and not geometry.is_tap_major(axis):
                overlap = max(0, span(axis.kernel, axis.dilation) - axis.stride)
                cut += min(1, overlap / extent) * 256 / (max(step, plan.cols_bytes) * axis.kernel)
        read = contiguous_bytes(plan.cols_bytes, counts)
        written = contiguous_bytes(plan.pixel_bytes, [(abs(axes[i].pixel_step), extents[i]) for i in order])
        return 512 / read + cut + plan.pixels / max(plan.entries, 1) * 256 / written

    return shrink([axis.size for axis in axes], fits, cost)


def _staging(plan: Plan, reduction: Reduction) -> unfolding.Staging:
    """A level holds all the windows from a tile's first to its last, whole."""
    axes = plan.axes
    if not plan.is_constant:  # which may bring far windows to a tile
        return unfolding.Staging(staging.layout_for_runs(axes), [])
    scattered = {  # along these axes, many of the entries of those windows land on other tiles
        index
        for index, axis in enumerate(axes)
        if axis.kernel > 1
        and (geometry.is_tap_major(axis) or span(axis.kernel, axis.dilation) > _LONGEST_SPAN)
    }
    layout, levels = unfolding.choose(axes, plan.cols_bytes, reduction.accumulator.itemsize, _LEVEL_COSTS)
    return unfolding.Staging(layout, [level for level in levels if not level.unfolded & scattered])


class _Writer:
    """Emits the program of each kind of tile."""

    def __init__(self, plan: Plan, reduction: Reduction) -> None:
        self.axes, self.reduction, self.size = plan.axes, reduction, reduction.accumulator.itemsize
        staged_as = _staging(plan, reduction)
        (self.layout, self.levels), self.phases = staged_as, staged_as.phases(len(plan.axes))
        self.image_layout = staging.TileLayout(image_order(plan.axes))

    def __call__(self, asm: Assembler, kinds: Sequence[_Kind]) -> None:
        size, counted = self.size, self.reduction.counted
        extents = staging.rounded_extents([kind.extent for kind in kinds], self.phases)
        counts = totals = staging.allocate(asm, 0, extents, size, self.image_layout)
        if counted:  # the counts are the same in all tiles of a kind
            totals = staging.allocate(asm, counts.end, extents, size, self.image_layout)
            self._reduce(asm, kinds, extents, counts, totals.end, counting=True)
            asm.end_setup()
        self._reduce(asm, kinds, extents, totals, totals.end, counting=False)

        corner = [kind.first for kind in kinds]
        loops = [
            LoopDim(kind.pixels, (axis.pixel_step, step, step * counted))
            for kind, axis, step in zip(kinds, self.axes, totals.steps, strict=True)
        ]
        operands = (isa.TARGET, 0), totals.at(corner), counts.at(corner)
        asm.vectorise(isa.EPILOGUE, operands, loops, (self.reduction.result.itemsize, size, size * counted))

    def _reduce(
        self,
        asm: Assembler,
        kinds: Sequence[_Kind],
        extents: Extents,
        tile: staging.TileView,
        free: int,
        counting: bool,
    ) -> None:
        """Reduces the taps, or their weights if `counting`, into `tile`. Scratch is unused from `free`."""
        size, blocks = self.size, [kind.blocks for kind in kinds]
        sums = staging.allocate(asm, free, extents, size, self.layout) if self.layout else tile
        counts = [
            (max((block.window + block.windows for block in own), default=0), axis.kernel)
            for own, axis in zip(blocks, self.axes, strict=True)
        ]
        views = [sums]
        for level in self.levels if all(blocks) else ():
            views.append(unfolding.allocate(asm, max(free, views[-1].end), level, counts, extents, size))
        if asm.scratch > _SCRATCH_LIMIT:
            raise Unsuitable

        def nests(view: staging.TileView, axes: Sequence[Axis], own: Blocks) -> Iterator[staging.Nest]:
            """An unfolded axis takes whole windows, even those that the tile's edge cuts."""
            whole = {i: [staging.TapBlock(0, counts[i][1], 0, counts[i][0], 0)] for i in view.unfolded or ()}
            return staging.nests(axes, [whole.get(index, each) for index, each in enumerate(own)], view)

        self._read(asm, views[-1], nests(views[-1], self.axes, blocks), counting)
        for wider, view in itertools.pairwise(views[::-1]):
            staging.fill(asm, view, isa.IDENTITY, size)
            axes, own = unfolding.as_columns(wider, self.axes, blocks, extents)
            for (at, cols, _), loops, growth in nests(view, axes, own):
                target, source = (isa.SCRATCH, at), (isa.SCRATCH, wider.origin + cols)
                self._merge(asm, target, source, loops, growth, leader=2)  # so that neighbours do not overlap
        if sums is not tile:
            loops = staging.relayout_loops(extents, tile, sums)
            if not copies.try_transpose(asm, tile.at(), sums.at(), loops, size):
                staging.fill(asm, tile, isa.IDENTITY, size)  # a reducing kernel has no plain copy
                self._merge(asm, tile.at(), sums.at(), loops)
        for index, (kind, step) in enumerate(zip(kinds, tile.steps, strict=True)):
            for position, length, pixel, slope in kind.padding:
                loops = [LoopDim(n, (each, each, 0)) for n, each in zip(extents, tile.steps, strict=True)]
                loops[index] = LoopDim(length, (slope * step, step, 0))
                target, source = ((isa.SCRATCH, tile.origin + at * step) for at in (pixel, position))
                self._merge(asm, target, source, loops)

    def _read(
        self, asm: Assembler, view: staging.TileView, nests: Iterator[staging.Nest], counting: bool
    ) -> None:
        """From the columns into a view."""
        size, weighted = self.size, self.reduction.weighted
        sizes = (size, 0, size) if counting else (size, self.reduction.source.itemsize, size * weighted)
        staging.fill(asm, view, isa.IDENTITY, size)
        for (at, cols, weight), loops, growth in nests:
            operands = (isa.SCRATCH, at), (isa.SOURCE, cols), (isa.WEIGHTS, weight) if weighted else isa.ONE
            if counting:
                loops = [LoopDim(extent, (to, 0, extra)) for extent, (to, _, extra) in loops]
            asm.vectorise(
                isa.MERGE if counting else isa.REDUCE, operands, loops, sizes, growth, int(not counting)
            )

    def _merge(
        self,
        asm: Assembler,
        target: Operand,
        source: Operand,
        loops: list[LoopDim],
        growth: int = 0,
        leader: int = 0,
    ) -> None:
        loops = [LoopDim(extent, (to, 0, read)) for extent, (to, read, _) in loops]
        asm.vectorise(isa.MERGE, [target, source, source], loops, (self.size, 0, self.size), growth, leader)


def _tiles(plan: Plan, extents: Extents, margin: int, may_grow: bool) -> Iterator[partition.AxisTiles]:
    longest = max(plan.axes, key=lambda axis: min(axis.kernel, axis.windows), default=None)
    for axis, extent in zip(plan.axes, extents, strict=True):
        classify = functools.partial(_kind, margin=margin, may_grow=may_grow and axis is longest)
        yield partition.pixel_tiles(axis, extent, classify)


def tiled(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> budget.Choice:
    """The accumulators lie in scratch memory, so this takes any reduction, order and padding."""
    writer = _Writer(plan, reduction)
    scratch = min(max(plan.pixels * plan.pixel_bytes // _SCRATCH_SHARE, _LEAST_SCRATCH), _MOST_SCRATCH)
    buffers = 1 + reduction.counted + (writer.layout is not None)
    extents = _tile_extents(plan, scratch // writer.size, buffers, writer.phases, writer.levels)
    tiles = [*_tiles(plan, extents, _SPARE_MARGIN, may_grow=True)]
    constants, origin = isa.header_constants(fill, reduction), (plan.cols_start, 0, plan.weights_start)
    moved = geometry.moved_bytes(plan)
    code = isa.assemble(tiles, writer, constants, origin, moved, costly_setup=reduction.counted)
    return interpreter.launcher(
        interpreter.reducing(reduction), code, moved, geometry.most_taps(plan) <= _FEW_TAPS
    )


def _uncovered(axes: Sequence[Axis], kinds: Sequence[_Kind]) -> Iterator[tuple[list[int], list[int]]]:
    """Boxes, as (corner, extents), that hold a tile's pixels without a tap, if no pixel has two."""
    extents = [kind.pixels for kind in kinds]
    covered = [sum(block.taps * block.windows for block in kind.blocks) for kind in kinds]
    lacking = [axis for axis, count, extent in zip(axes, covered, extents, strict=True) if count < extent]
    if not all(covered) or any(axis.stride > axis.kernel or axis.before < 0 for axis in lacking):
        yield [0] * len(axes), extents
        return
    for index, count in enumerate(covered):  # only the end of an axis lacks windows
        if count < extents[index]:
            before, after = extents[:index], extents[index + 1 :]
            yield [0] * index + [count], [*before, extents[index] - count, *after]


def disjoint(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> budget.Choice:
    """Where no pixel gets two taps and no dtype changes, every reduction is a copy."""
    axes, itemsize, moved = plan.axes, plan.pixel_bytes, geometry.moved_bytes(plan)
    if not reduction.only_copies or any(a.stride < span(a.kernel, a.dilation) for a in plan.spatial):
        raise Unsuitable
    if not plan.is_constant:
        # Whether any tap lands on padding may depend on the image's size, which must never need a compile.
        interpreter.copying(itemsize)
        interpreter.reducing(reduction)
        if any(axis.padded for axis in plan.spatial):
            raise Unsuitable
    image = staging.TileView(isa.TARGET, 0, [axis.pixel_step for axis in axes])

    def write(asm: Assembler, kinds: Sequence[_Kind]) -> None:
        for corner, extents in _uncovered(axes, kinds):
            loops = [LoopDim(n, (step, 0, 0)) for n, step in zip(extents, image.steps, strict=True)]
            asm.vectorise(isa.FILL, [image.at(corner), isa.ELEMENT], loops, (itemsize,))
        for (at, cols, _), loops, _ in staging.nests(axes, [kind.blocks for kind in kinds], image):
            copies.copy(asm, (isa.TARGET, at), (isa.SOURCE, cols), loops, itemsize)

    extents = _tile_extents(plan, _MOST_SCRATCH // itemsize, 1, [1] * len(axes))
    tiles, alignment = [*_tiles(plan, extents, 0, may_grow=False)], copies.stream_alignment(moved, alignment)
    code = isa.assemble(tiles, write, isa.header_constants(fill), (plan.cols_start, 0, 0), moved, alignment)
    return interpreter.launcher(interpreter.copying(itemsize), code, moved, leap=True)
