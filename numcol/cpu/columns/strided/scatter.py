"""col2im by scattering: a tile adds runs of the columns to its pixels' accumulators, then rounds them."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, span, steps_within
from numcol.core.tiles import Extents, Unsuitable, contiguous_bytes, shrink
from numcol.cpu.columns import budget, geometry, pixel_tiles
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided import interpreter, staging, streaming
from numcol.cpu.columns.strided.instructions import Loop, Program
from numcol.cpu.columns.strided.staging import Arrangement, Patch, Segment, Staged
from numcol.cpu.runtime import threads
from numcol.jit import tables
from numcol.ops.columns.plan import Axis, Plan, image_order

# A thread's scratch memory fills at most half a second-level cache, and that of sixteen threads is under 5%
# of a large result. With less than the least, the pieces that a tile reads are too short.
_SCRATCH_SHARE, _LEAST_SCRATCH, _MOST_SCRATCH = 336, 80 << 10, 256 << 10
_IN_PLACE_BYTES = 128 << 10  # shares the second-level cache with the columns that pass through
_SCRATCH_LIMIT = 8 << 20  # only very wide padding gets here
_LEAST_SLANTED = 12  # fewer patches are cheap enough to list, and then keep the order of memory
_SPARE_MARGIN = 8  # padding up to this wide gets accumulators that are thrown away, which keeps runs whole


class _Kind(NamedTuple):
    """A tile along one axis. Its accumulators cover the pixels, and the padding that shows them."""

    pixels: int
    first: int  # the accumulator of its first pixel
    extent: int
    patches: tuple[Patch, ...]
    folds: tuple[Segment, ...]  # from accumulators of the padding to those of the pixels


def _patches(axis: Axis, low: int, high: int, at: int, may_grow: bool) -> Iterator[Patch]:
    """The taps at places low to high - 1, as few patches that follow the columns' order."""
    taps, windows = (axis.kernel, axis.dilation), (axis.windows, axis.stride)
    taps_outside = staging.taps_outside(axis)
    (outer, jump), (inner, step) = (taps, windows) if taps_outside else (windows, taps)

    def within(index: int) -> tuple[int, int]:
        first, stop = steps_within(index * jump, step, low, high, inner)
        return first, stop - first

    def in_line(start: int, slant: int, growth: int) -> int:
        """How many indices from `start` on have ranges that change so much from each to the next."""
        first, count = within(start)

        def differs(i: int) -> bool:
            return within(start + i) != (first + i * slant, count + i * growth)

        bound = 1  # most lines are short
        while bound < end - start and not differs(bound):
            bound *= 4
        budget.spend(4 + 3 * bound.bit_length())
        return bisect.bisect(range(end - start), False, bound // 4 + 1, min(bound, end - start), key=differs)

    index, end = steps_within(0, jump, low - (inner - 1) * step, high, outer)
    while index < end:
        (first, count), following = within(index), within(index + 1)
        slant, growth = following[0] - first, following[1] - count
        alike = in_line(index, slant, growth) if jump % step == 0 and (may_grow or not growth) else 0
        if alike < _LEAST_SLANTED:
            alike, slant, growth = in_line(index, 0, 0), 0, 0
        budget.spend(8)
        if count:
            outside, inside = (index, alike), (first, count)
            (tap, tap_count), (window, window_count) = (
                (outside, inside) if taps_outside else (inside, outside)
            )
            place = indexmath.place(window, tap, axis.stride, axis.dilation)
            yield Patch(tap, tap_count, window, window_count, at + place - low, slant, growth)
        index += alike


def _kind(
    axis: Axis, low: int, high: int, padding: Sequence[Segment], margin: int, may_grow: bool
) -> tuple[_Kind, int]:
    """The tile of pixels low to high - 1, and the window from which its patches count."""
    parts = [part for segment in padding if (part := pixel_tiles.showing(segment, low, high)).length]
    ranges = [(part.position, part.position + part.length) for part in parts]
    margin = 0 if padding else margin
    after = axis.reach - axis.before - axis.size
    ranges.append((
        -axis.before if low == 0 and axis.before <= margin else low,
        high + after if high == axis.size and 0 < after <= margin else high,
    ))  # fmt: skip
    spans: list[list[int]] = []
    for start, stop in sorted(ranges):
        if spans and spans[-1][1] >= start:
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])

    def accumulator(position: int) -> int:
        return sum(min(stop, position) - start for start, stop in spans if start < position)

    patches = [
        patch
        for start, stop in spans
        for patch in _patches(axis, start + axis.before, stop + axis.before, accumulator(start), may_grow)
    ]
    base = min((patch.window for patch in patches), default=0)
    folds = [
        part._replace(position=accumulator(part.position), pixel=accumulator(part.pixel)) for part in parts
    ]
    relative = tuple(patch._replace(window=patch.window - base) for patch in patches)
    return _Kind(high - low, accumulator(low), accumulator(spans[-1][1]), relative, tuple(folds)), base


def _tile_extents(plan: Plan, most_pixels: int, phases: Sequence[int]) -> list[int]:
    axes = plan.axes
    digits, order = staging.cols_digits(axes), image_order(axes)
    moved = geometry.moved_bytes(plan)
    share = plan.pixels * threads.tile_bytes(moved) // moved
    margins = [min(axis.reach - axis.size, 2 * _SPARE_MARGIN) if axis.padded else 0 for axis in axes]

    def fits(extents: Extents) -> bool:
        staged = math.prod(
            ceil_div(extent + max(margin, 0) * (extent > margin), count) * count
            for extent, margin, count in zip(extents, margins, phases, strict=True)
        )
        return staged <= most_pixels and math.prod(extents) <= max(share, 1)

    def cost(extents: Extents) -> float:
        """Per byte read: the breaks in both streams, and the windows that the tile's edges cut."""
        budget.spend(5 + 3 * len(axes))
        counts, cut = [], 0.0
        for digit in digits:
            axis, extent = axes[digit.axis], extents[digit.axis]
            whole, step = (axis.kernel, axis.dilation) if digit.is_tap else (axis.windows, axis.stride)
            counts.append((digit.step, whole if extent == axis.size else min(whole, ceil_div(extent, step))))
            if digit.is_tap and extent < axis.size and abs(axis.tap_step) < abs(axis.window_step):
                overlap = max(0, span(axis.kernel, axis.dilation) - axis.stride)
                cut += min(1, overlap / extent) * 256 / (max(digit.step, plan.cols_bytes) * axis.kernel)
        read = contiguous_bytes(plan.cols_bytes, counts)
        written = contiguous_bytes(plan.pixel_bytes, [(abs(axes[i].pixel_step), extents[i]) for i in order])
        return 512 / read + cut + plan.pixels / max(plan.entries, 1) * 256 / written

    return shrink([axis.size for axis in axes], fits, cost)


class _Writer:
    """Writes the program of each kind of tile, and keeps count of the scratch memory that they need."""

    def __init__(self, plan: Plan, reduction: Reduction) -> None:
        self.axes, self.reduction, self.size = plan.axes, reduction, reduction.accumulator.itemsize
        self.arrangement = staging.arrangement_for_runs(plan.axes)
        self.plain = Arrangement(image_order(plan.axes))
        self.scratch = 0

    def __call__(self, program: Program, kinds: Sequence[_Kind]) -> None:
        reduction = self.reduction
        extents = staging.rounded_extents([kind.extent for kind in kinds], self.arrangement)
        counts = totals = staging.in_scratch(0, extents, self.size, self.plain)
        if reduction.counted:
            totals = staging.in_scratch(counts.end, extents, self.size, self.plain)
            self._gather(program, kinds, extents, counts, totals.end, counting=True)
            program.end_setup()
        self._gather(program, kinds, extents, totals, totals.end, counting=False)

        corner = [kind.first for kind in kinds]
        loops = [
            Loop(kind.pixels, axis.pixel_step, step, step * reduction.counted)
            for kind, axis, step in zip(kinds, self.axes, totals.steps, strict=True)
        ]
        places = (moves.TARGET, 0), totals.place(corner), counts.place(corner)
        program.sweep(
            moves.FINISH, places, loops, (reduction.result.itemsize, self.size, self.size * reduction.counted)
        )

    def _gather(
        self,
        program: Program,
        kinds: Sequence[_Kind],
        extents: list[int],
        tile: Staged,
        spare: int,
        counting: bool,
    ) -> None:
        """Reduces the taps, or their weights if `counting`, into `tile`."""
        size, weighted = self.size, self.reduction.weighted
        phased = staging.in_scratch(spare, extents, size, self.arrangement) if self.arrangement else tile
        self.scratch = max(self.scratch, phased.end, spare)
        if self.scratch > _SCRATCH_LIMIT:
            raise Unsuitable
        sizes = size, self.reduction.source.itemsize, size * weighted
        staging.fill(program, phased, moves.IDENTITY, size)
        for (at, cols, weights), loops, growth in staging.boxes(
            self.axes, [kind.patches for kind in kinds], phased
        ):
            places = [
                (moves.SCRATCH, at),
                (moves.SOURCE, cols),
                (moves.WEIGHTS, weights) if weighted else moves.ONE,
            ]
            if counting:
                program.sweep(
                    moves.MERGE, places, [loop._replace(source=0) for loop in loops], (size, 0, size), growth
                )
            else:
                program.sweep(moves.REDUCE, places, loops, sizes, growth)
        if phased is not tile:
            loops = staging.rearranging_loops(extents, tile, phased)
            if not staging.transposed(program, tile.place(), phased.place(), loops, size):
                staging.fill(program, tile, moves.IDENTITY, size)
                self._merge(program, tile.place(), phased.place(), loops)
        for index, kind in enumerate(kinds):
            for fold in kind.folds:
                step = tile.steps[index]
                loops = [Loop(extent, each, each) for extent, each in zip(extents, tile.steps, strict=True)]
                loops[index] = Loop(fold.length, fold.slope * step, step)
                pixels, padding = (
                    (moves.SCRATCH, tile.origin + at * step) for at in (fold.pixel, fold.position)
                )
                self._merge(program, pixels, padding, loops)

    def _merge(self, program: Program, target: moves.Place, source: moves.Place, loops: list[Loop]) -> None:
        loops = [Loop(loop.times, loop.target, 0, loop.source) for loop in loops]
        program.sweep(moves.MERGE, [target, source, source], loops, (self.size, 0, self.size))


def _tiles(plan: Plan, extents: Extents, margin: int, may_grow: bool = True) -> list[moves.AxisTiles]:
    longest = max(plan.axes, key=lambda axis: min(axis.kernel, axis.windows), default=None)
    return [
        pixel_tiles.axis_tiles(
            axis,
            extent,
            plan.border,
            functools.partial(_kind, margin=margin, may_grow=may_grow and axis is longest),
        )
        for axis, extent in zip(plan.axes, extents, strict=True)
    ]


def _folds(plan: Plan) -> bool:
    return plan.border != indexmath.CONSTANT and any(axis.padded for axis in plan.spatial)


def _fill_pixels(program: Program, plan: Plan, kinds: Sequence[_Kind], element: moves.Place) -> None:
    loops = [Loop(kind.pixels, axis.pixel_step) for kind, axis in zip(kinds, plan.axes, strict=True)]
    program.sweep(moves.FILL, [(moves.TARGET, 0), element], loops, (plan.pixel_bytes,))


def tiled(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    """The accumulators lie in scratch memory, so this takes any reduction, order and padding."""
    writer = _Writer(plan, reduction)
    scratch = min(max(plan.pixels * plan.pixel_bytes // _SCRATCH_SHARE, _LEAST_SCRATCH), _MOST_SCRATCH)
    copies = 1 + reduction.counted + (writer.arrangement is not None)
    phases = staging.rounded_extents([1] * len(plan.axes), writer.arrangement)
    tiles = _tiles(plan, _tile_extents(plan, scratch // (copies * writer.size), phases), _SPARE_MARGIN)
    origin = plan.cols_start, 0, plan.weights_start
    table = moves.assemble(
        tiles, writer, pixel_tiles.constants(reduction, fill), origin, costly_setup=reduction.counted
    )
    return interpreter.launcher(
        interpreter.reducing(reduction), table, writer.scratch, geometry.moved_bytes(plan)
    )


def in_place(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    """Where a sum needs no rounding and no rearranging, the pixels are their own accumulators."""
    axes, size = plan.axes, plan.pixel_bytes
    if reduction.counted or reduction.accumulate or reduction.result != reduction.accumulator:
        raise Unsuitable
    if _folds(plan) or staging.arrangement_for_runs(axes) or all(axis.pixel_step != size for axis in axes):
        raise Unsuitable
    image = Staged(moves.TARGET, 0, [axis.pixel_step for axis in axes])

    def write(program: Program, kinds: Sequence[_Kind]) -> None:
        _fill_pixels(program, plan, kinds, moves.IDENTITY)
        for (at, cols, weights), loops, growth in staging.boxes(
            axes, [kind.patches for kind in kinds], image
        ):
            places = (moves.TARGET, at), (moves.SOURCE, cols), (moves.WEIGHTS, weights)
            program.sweep(
                moves.REDUCE, places, loops, (size, plan.cols_bytes, size * reduction.weighted), growth
            )

    tiles = _tiles(plan, _tile_extents(plan, _IN_PLACE_BYTES // size, [1] * len(axes)), 0)
    table = moves.assemble(tiles, write, (0, 0, 0, 0), (plan.cols_start, 0, plan.weights_start))
    return interpreter.launcher(interpreter.reducing(reduction), table, 0, geometry.moved_bytes(plan))


def disjoint(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    """Where no pixel gets two taps and no dtype changes, every reduction is a copy."""
    overlapping = any(axis.stride < span(axis.kernel, axis.dilation) for axis in plan.spatial)
    if overlapping or not reduction.only_copies:
        raise Unsuitable
    if plan.border != indexmath.CONSTANT:
        # Whether there is padding to fold may depend on the image's size, which must never need a compile.
        interpreter.copying(plan.pixel_bytes)
        interpreter.reducing(reduction)
    if _folds(plan):
        raise Unsuitable
    axes, itemsize = plan.axes, plan.pixel_bytes
    image = Staged(moves.TARGET, 0, [axis.pixel_step for axis in axes])

    def write(program: Program, kinds: Sequence[_Kind]) -> None:
        if any(sum(patch.taps * patch.windows for patch in kind.patches) < kind.pixels for kind in kinds):
            _fill_pixels(program, plan, kinds, moves.ELEMENT)
        for (at, cols, _), loops, _ in staging.boxes(axes, [kind.patches for kind in kinds], image):
            staging.copy(program, (moves.TARGET, at), (moves.SOURCE, cols), loops, itemsize)

    tiles = _tiles(plan, _tile_extents(plan, _MOST_SCRATCH // itemsize, [1] * len(axes)), 0, may_grow=False)
    unit = streaming.unit(geometry.moved_bytes(plan), alignment)
    table = moves.assemble(tiles, write, (*tables.element_words(fill), 0, 0), (plan.cols_start, 0, 0), unit)
    return interpreter.launcher(interpreter.copying(itemsize), table, 0, geometry.moved_bytes(plan))
