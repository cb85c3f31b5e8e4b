"""im2col in tiles. A tile owns a box of the columns: it stages the pixels that they show, then copies runs."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol import indexmath, tables
from numcol.cpu import moves, staging, threads, tile_kernel
from numcol.cpu.moves import AxisTiles, Loop, Program
from numcol.cpu.staging import Arrangement, Patch, Segment, Staged
from numcol.indexmath import reach
from numcol.plan import Axis, Kernel, Plan, plain_axis
from numcol.tiling import Extents, Unsuitable, contiguous_bytes, shrink

_STAGED_BYTES = 64 << 10  # two copies of a tile stay well inside the second-level cache
_LEAST_TILES = 64  # so that any number of threads gets even shares
_LEAST_TILE_BYTES = 64 << 10
_MOST_BORDER_TILES = 512


class _Kind(NamedTuple):
    """A tile along one axis."""

    windows: int
    taps: int
    shown: tuple[Segment, ...]  # positions count from the tile's first, pixels from its offset
    inside: bool


def _tile_extents(axes: Sequence[Axis], itemsize: int, arrangement: Arrangement | None) -> list[int]:
    """The windows and the taps of a tile, for each axis in turn."""
    digits, order = staging.cols_digits(axes), staging.image_order(axes)
    full = [count for axis in axes for count in (axis.windows, axis.kernel)]
    most = max(math.prod(full) * itemsize // _LEAST_TILES, _LEAST_TILE_BYTES)

    def pixels(extents: Extents) -> list[int]:
        return [reach(*extents[2 * i : 2 * i + 2], axis.stride, axis.dilation) for i, axis in enumerate(axes)]

    def fits(extents: Extents) -> bool:
        staged = math.prod(staging.rounded_extents(pixels(extents), arrangement))
        return math.prod(extents) * itemsize <= most and staged * itemsize <= _STAGED_BYTES

    def cost(extents: Extents) -> float:
        """Per byte written: the pixels read, and the breaks in both streams."""
        box, entries = pixels(extents), math.prod(extents)
        written = contiguous_bytes(itemsize, [(d.step, extents[2 * d.axis + d.is_tap]) for d in digits])
        read = contiguous_bytes(itemsize, [(abs(axes[i].pixel_step), box[i]) for i in order])
        return math.prod(box) / entries * (0.5 + 128 / read) + 512 / written

    return shrink(full, fits, cost)


def _axis_tiles(axis: Axis, windows: int, taps: int, phases: int, border: int) -> AxisTiles:
    window, tap = (starts.ravel() for starts in np.mgrid[: axis.windows : windows, : axis.kernel : taps])
    counts = np.minimum(windows, axis.windows - window), np.minimum(taps, axis.kernel - tap)
    low = indexmath.place(window, tap, axis.stride, axis.dilation) - axis.before
    extent = indexmath.ceil_div(reach(*counts, axis.stride, axis.dilation), phases) * phases
    inside = (low >= 0) & (low + extent <= axis.size)
    usual = inside & (counts[0] == windows) & (counts[1] == taps)
    unusual = np.flatnonzero(~usual).tolist()
    if len(unusual) > _MOST_BORDER_TILES:
        raise Unsuitable

    kinds: dict[_Kind, int] = {}
    kind, pixel = np.zeros(len(low), np.int64), np.clip(low, 0, axis.size)
    for index in np.flatnonzero(usual)[:1].tolist() + unusual:
        start, base = int(low[index]), int(pixel[index])
        shown = tuple(
            segment._replace(position=segment.position - start, pixel=segment.pixel - base)
            for segment in staging.segments(start, start + int(extent[index]), axis.size, border)
        )
        found = _Kind(int(counts[0][index]), int(counts[1][index]), shown, bool(inside[index]))
        kind[index] = kinds.setdefault(found, len(kinds))
    cols = window * axis.window_step + tap * axis.tap_step
    return AxisTiles(list(kinds), kind, np.stack([pixel * axis.pixel_step, cols, 0 * cols], 1))


class _Writer:
    """Writes the program of each kind of tile, and keeps count of the scratch memory that they need."""

    def __init__(self, plan: Plan, axes: Sequence[Axis], arrangement: Arrangement | None) -> None:
        self.plan, self.axes, self.arrangement = plan, axes, arrangement
        self.itemsize, self.scratch = plan.pixel_bytes, 0

    def __call__(self, kinds: Sequence[_Kind]) -> Program:
        program, axes = Program(), self.axes
        spans = [reach(k.windows, k.taps, a.stride, a.dilation) for k, a in zip(kinds, axes, strict=True)]
        extents = staging.rounded_extents(spans, self.arrangement)
        tile = Staged(moves.SOURCE, 0, [axis.pixel_step for axis in axes])
        if not all(kind.inside for kind in kinds):
            tile = self._padded(program, kinds, extents)
        if self.arrangement:
            phased = staging.in_scratch(tile.end, extents, self.itemsize, self.arrangement)
            loops = staging.rearranging_loops(extents, phased, tile)
            staging.copy(program, phased.place(), tile.place(), loops, self.itemsize)
            tile = phased
        self.scratch = max(self.scratch, tile.end)
        for box in staging.boxes(axes, [[Patch(0, kind.taps, 0, kind.windows, 0)] for kind in kinds], tile):
            loops = [Loop(loop.times, loop.source, loop.target) for loop in box.loops]
            staging.copy(
                program, (moves.TARGET, box.offsets[1]), (tile.buffer, box.offsets[0]), loops, self.itemsize
            )
        return program

    def _padded(self, program: Program, kinds: Sequence[_Kind], extents: Sequence[int]) -> Staged:
        tile = staging.in_scratch(0, extents, self.itemsize, Arrangement(staging.image_order(self.axes)))
        if self.plan.border == indexmath.CONSTANT:
            staging.fill(program, tile, moves.ELEMENT, self.itemsize)
            program.end_setup()
        for parts in itertools.product(*(kind.shown for kind in kinds)):
            steps = list(zip(parts, tile.steps, (axis.pixel_step for axis in self.axes), strict=True))
            source = moves.SOURCE, sum(part.pixel * step for part, _, step in steps)
            loops = [Loop(part.length, staged, part.slope * step) for part, staged, step in steps]
            staging.copy(program, tile.place(part.position for part in parts), source, loops, self.itemsize)
        return tile


def tiled(plan: Plan, pad: bytes) -> Kernel:
    axes, itemsize = plan.axes or (plain_axis(1, 0, 0),), plan.pixel_bytes
    arrangement = staging.arrangement_for_runs(axes)
    if plan.entries < 1.5 * math.prod(axis.reach for axis in axes):
        arrangement = None  # with so little overlap, rearranging a pixel first would not pay for itself
    extents = _tile_extents(axes, itemsize, arrangement)
    phases = staging.rounded_extents([1] * len(axes), arrangement)
    tiles = [
        _axis_tiles(axis, *extents[2 * i : 2 * i + 2], phases[i], plan.border) for i, axis in enumerate(axes)
    ]
    writer = _Writer(plan, axes, arrangement)
    table = moves.assemble(tiles, writer, (*tables.element_words(pad), 0, 0), (0, plan.cols_start, 0))
    moved = (plan.entries + plan.pixels) * itemsize
    return threads.launcher(
        tile_kernel.copying(itemsize), table, writer.scratch, moves.tile_count(table), moved
    )
