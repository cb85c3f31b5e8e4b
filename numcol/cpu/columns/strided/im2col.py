"""im2col in tiles. A tile owns a box of the columns: it stages the pixels that they read, then copies runs.

Short rows are joined: where a window starts on every pixel, a tap is the whole plane, shifted, with a mask
over the pixels that wrapped round from the next row.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import CONSTANT, place, reach, round_up
from numcol.core.tiles import Extents, contiguous_bytes, shrink
from numcol.cpu.columns import budget, geometry
from numcol.cpu.columns.partition import WindowTile, window_tiles
from numcol.cpu.columns.strided import copies, interpreter, staging, streams, unfolding
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided.staging import Blocks, TapBlock, TileLayout, TileView
from numcol.cpu.columns.strided.unfolding import Staging
from numcol.cpu.runtime import threads
from numcol.jit.host import LINE
from numcol.ops.columns.plan import Axis, Plan, image_order, plain_axis

# A tile's pixels fill at most half a second-level cache, and in scratch memory a small share of the result.
_SCRATCH_SHARE, _LEAST_SCRATCH, _MOST_SCRATCH = 384, 48 << 10, 256 << 10
_SMALL_TILE, _SMALL_TILE_GAIN = 24 << 10, 1.05  # such a tile stays in the first-level cache
_LONG_ROW = 128  # bytes from which a row is worth a run of its own
_MOST_MASK_BYTES = 64 << 10  # for joined rows: the masks compete with the pixels for the cache
# If a padded window's taps span so many tiles, each a kind of its own, tiles grow by a factor to plan fewer.
_MOST_TAP_TILES, _GROWTH = 32, 6
_LEVEL_COSTS = unfolding.Costs(longest_run=11, run=2, level=2.2)
_FAR_LEVEL_COSTS = _LEVEL_COSTS._replace(longest_run=6)  # beyond the cache, memory hides all but the shortest
_BUSY_CYCLES = 0.085  # for a byte; memory hides fewer
_FEW_COPIES = 4  # of a pixel; with more, writing the columns takes most of the time
_FEW_THREADS = 8  # fewer than these get even shares of fewer tiles
_PHASE_BYTES = 32  # of each phase of a row, to fill the vectors that split it


def _subsampled(axis: Axis) -> tuple[Axis, int]:
    """The axis without the pixels that lie between all taps, and the offset of the first that stays."""
    every = math.gcd(axis.stride * (axis.windows > 1), axis.dilation * (axis.kernel > 1))
    first = -axis.before % max(every, 1)
    if every < 2 or first >= axis.size or axis.pads_with_pixels:
        return axis, 0
    return axis._replace(size=axis.size - first).thinned(every), first * axis.pixel_step


def _tile_extents(axes: Sequence[Axis], itemsize: int, staged_as: Staging, growth: int) -> list[int]:
    """A tile's windows and taps, for each axis in turn. It may write `growth` times the usual bytes."""
    dims = [(dim.steps[0], 2 * index + is_tap) for (index, is_tap), dim in geometry.cols_dims(axes).items()]
    full, order = [count for axis in axes for count in (axis.windows, axis.kernel)], image_order(axes)
    total = math.prod(full) * itemsize
    (layout, levels), phases = staged_as, staged_as.phases(len(axes))
    if total <= streams.LEAST_BYTES:  # a copy has the same bits however it is cut
        growth = max(growth, min(_FEW_THREADS // threads.available(), 4))
    most = threads.tile_bytes(total) * growth

    def pixels(extents: Extents) -> list[int]:
        return [reach(extents[2 * i], extents[2 * i + 1], a.stride, a.dilation) for i, a in enumerate(axes)]

    def unfolded(extents: Extents, box: Extents) -> int:
        return sum(level.elements([*zip(extents[::2], extents[1::2], strict=True)], box) for level in levels)

    def staged(extents: Extents) -> int:
        box = staging.rounded_extents(pixels(extents), phases)
        return (math.prod(box) + unfolded(extents, box)) * itemsize

    def cost(extents: Extents) -> float:
        """Per byte written: the byte itself, the pixels read, and a penalty for short pieces of either."""
        budget.spend(10 + (4 + len(levels)) * len(axes))
        box, entries = pixels(extents), math.prod(extents)
        written = contiguous_bytes(itemsize, [(step, extents[index]) for step, index in dims])
        read = contiguous_bytes(itemsize, [(abs(axes[i].pixel_step), box[i]) for i in order])
        return (
            1 + (math.prod(box) * (0.5 + 128 / read) + 2 * unfolded(extents, box)) / entries + 512 / written
        )

    def within(extents: Extents, room: int) -> list[int]:
        def excess(extents: Extents) -> float:
            return max(staged(extents) / room, math.prod(extents) * itemsize / most)

        # Weighing by the excess rules out halvings that are cheap only because they free no room.
        return shrink(extents, lambda tile: excess(tile) <= 1, lambda tile: cost(tile) * excess(tile))

    if layout is None and not levels and not any(axis.padded for axis in axes):
        return within(full, _MOST_SCRATCH)
    large = within(full, min(max(total // _SCRATCH_SHARE, _LEAST_SCRATCH), _MOST_SCRATCH))
    small = within(large, max(_SMALL_TILE, staged([1] * len(full))))
    return small if cost(small) < cost(large) * _SMALL_TILE_GAIN else large


def _loads(
    segment: geometry.Segment, tile: TileView, axis: int, step: int
) -> Iterator[tuple[int, int, list[LoopDim]]]:
    """The copies that stage a segment, each as (position in the tile, offset in the image, loops).

    With phases there are up to three: the whole rounds through all phases, and the ends on either side.
    """
    phases, step, source = tile.phases(axis), segment.slope * step, segment.pixel * step
    head = min(-segment.position % phases, segment.length) if phases > 2 else 0  # any two phases make a loop
    whole, tail = divmod(segment.length - head, phases)
    for skipped, count, rounds in (0, head, 1), (head, phases, whole), (segment.length - tail, tail, 1):
        if count and rounds:
            at = segment.position + skipped
            across = LoopDim(count, (tile.offset(axis, at + 1) - tile.offset(axis, at), step, 0))
            yield at, source + skipped * step, [across, LoopDim(rounds, (tile.steps[axis], phases * step, 0))]


def _cols_as_target(loops: Sequence[LoopDim]) -> list[LoopDim]:
    return [LoopDim(extent, (cols, tile, extra)) for extent, (tile, cols, extra) in loops]


def _joins_rows(plan: Plan, axes: Sequence[Axis], layout: TileLayout | None, pad: bytes) -> bool:
    if layout or not plan.is_constant or any(pad) or len(axes) < 2:
        return False
    row, rows = (axes[index] for index in image_order(axes)[:2])
    length = row.size * plan.pixel_bytes
    return (
        row.windows == row.size
        and row.kernel > 1
        and (row.stride, rows.stride, row.window_step, rows.window_step) == (1, 1, plan.pixel_bytes, length)
        and length <= _LONG_ROW
        and row.reach < 3 * row.size
    )


class _Writer:
    """Emits the program of each kind of tile."""

    def __init__(self, plan: Plan, axes: Sequence[Axis], staged_as: Staging, pad: bytes) -> None:
        (layout, self.levels), self.phases = staged_as, staged_as.phases(len(axes))
        self.axes, self.layout, self.itemsize = axes, layout, plan.pixel_bytes
        self.may_join = _joins_rows(plan, axes, layout, pad)
        self.image_layout = TileLayout(image_order(axes))

    def __call__(self, asm: isa.Assembler, kinds: Sequence[WindowTile]) -> None:
        axes = self.axes
        budget.spend(15 * len(axes))
        spans = [reach(k.windows, k.taps, a.stride, a.dilation) for k, a in zip(kinds, axes, strict=True)]
        blocks = [[TapBlock(0, kind.taps, 0, kind.windows, 0)] for kind in kinds]
        if self._has_whole_rows(asm, kinds):
            return self._copy_planes(asm, list(kinds), spans, blocks)
        extents, counts = staging.rounded_extents(spans, self.phases), [kind[:2] for kind in kinds]
        tile = self._tile(asm, kinds, extents)
        for level in self.levels:
            wider = unfolding.allocate(asm, tile.end, level, counts, extents, self.itemsize)
            self._unfold(asm, tile, wider.at(), *unfolding.as_columns(wider, axes, blocks, extents))
            tile = wider
        self._unfold(asm, tile, (isa.TARGET, 0), axes, blocks)

    def _unfold(
        self,
        asm: isa.Assembler,
        tile: TileView,
        target: isa.Operand,
        axes: Sequence[Axis],
        blocks: Blocks,
    ) -> None:
        for (at, cols, _), loops, _ in staging.nests(axes, blocks, tile):
            copies.copy(
                asm, (target[0], target[1] + cols), (tile.buffer, at), _cols_as_target(loops), self.itemsize
            )

    def _tile(self, asm: isa.Assembler, kinds: Sequence[WindowTile], extents: Extents) -> TileView:
        """The pixels, padded and in a layout that makes the columns' runs contiguous."""
        layout, inside = self.layout, all(kind.inside for kind in kinds)
        if layout is None:
            if inside and not self.levels:
                return TileView(isa.SOURCE, 0, [axis.pixel_step for axis in self.axes])
            return self._stage(asm, kinds, extents, self.image_layout)
        longest = max((segment.length for segment in kinds[layout.order[0]].segments), default=0)
        if layout.phases == 1 or inside or longest // layout.phases * self.itemsize >= _PHASE_BYTES:
            return self._stage(asm, kinds, extents, layout)
        # Short rows are padded first, so that the whole tile splits into phases as one run.
        padded = self._stage(asm, kinds, extents, self.image_layout)
        tile = staging.allocate(asm, padded.end, extents, self.itemsize, layout)
        copies.copy(asm, tile.at(), padded.at(), staging.relayout_loops(extents, tile, padded), self.itemsize)
        return tile

    def _stage(
        self,
        asm: isa.Assembler,
        kinds: Sequence[WindowTile],
        extents: Extents,
        layout: TileLayout,
        start: int = 0,
    ) -> TileView:
        tile = staging.allocate(asm, start, extents, self.itemsize, layout)
        if any(a.border == CONSTANT and not kind.inside for a, kind in zip(self.axes, kinds, strict=True)):
            staging.fill(asm, tile, isa.ELEMENT, self.itemsize)
            asm.end_setup()
        per_axis = [
            [load for segment in kind.segments for load in _loads(segment, tile, index, axis.pixel_step)]
            for index, (kind, axis) in enumerate(zip(kinds, self.axes, strict=True))
        ]
        for loads in itertools.product(*per_axis):
            corner, offsets, nests = zip(*loads, strict=True)
            loops = [*itertools.chain(*nests)]
            copies.copy(asm, tile.at(corner), (isa.SOURCE, sum(offsets)), loops, self.itemsize)
        return tile

    def _has_whole_rows(self, asm: isa.Assembler, kinds: Sequence[WindowTile]) -> bool:
        if not self.may_join:
            return False
        inner, outer = self.image_layout.order[:2]
        row, length = self.axes[inner], self.axes[inner].size * self.itemsize
        return (
            kinds[inner][:2] == (row.windows, row.kernel)
            and row.kernel * kinds[outer].windows * length <= _MOST_MASK_BYTES
            and not copies.can_stream(length, asm.alignment)
        )

    def _copy_planes(
        self, asm: isa.Assembler, kinds: list[WindowTile], spans: list[int], blocks: list[list[TapBlock]]
    ) -> None:
        """Stages the rows without their padding. The masks are addressed as weights would be."""
        axes, itemsize, (inner, outer) = list(self.axes), self.itemsize, self.image_layout.order[:2]
        row = axes[inner]
        kinds[inner] = kinds[inner]._replace(segments=(geometry.Segment(0, row.size, 0, 1),), inside=True)
        spans[inner] = row.size
        margin = round_up((row.reach - row.size) * itemsize, LINE)  # for shifted planes to overhang
        tile = self._stage(asm, kinds, spans, self.image_layout, margin)
        asm.scratch = max(asm.scratch, tile.end + margin)

        window, tap = np.arange(row.size), np.arange(row.kernel)[:, None]
        position = np.asarray(place(window, tap, row.stride, row.dilation)) - row.before
        kept = ((position >= 0) & (position < row.size)).repeat(itemsize, 1)
        masks = np.tile(-kept.astype(np.int8), kinds[outer].windows)
        axes[inner] = row._replace(tap_weight_step=masks.shape[1], window_weight_step=itemsize)
        axes[outer] = axes[outer]._replace(window_weight_step=row.size * itemsize)
        (((at, cols, _), loops, _),) = staging.nests(axes, blocks, tile)
        source, mask = (isa.SCRATCH, at - row.before * itemsize), (isa.TABLE, asm.table.add(masks))
        loops = [LoopDim(itemsize, (1, 1, 1)), *_cols_as_target(loops)]
        asm.vectorise(isa.COPY_MASKED, [(isa.TARGET, cols), source, mask], loops, (1, 1, 1))


def tiled(plan: Plan, pad: bytes, alignment: int) -> budget.Choice:
    itemsize, moved = plan.pixel_bytes, geometry.moved_bytes(plan)
    # A contiguous axis keeps all its pixels: vectors split them into phases faster than a loop picks some.
    subsampled = [
        (axis, 0) if abs(axis.pixel_step) == itemsize else _subsampled(axis)
        for axis in plan.axes or (plain_axis(1, 0, 0),)
    ]
    axes = [axis for axis, _ in subsampled]
    costs = _FAR_LEVEL_COSTS if moved > streams.LEAST_BYTES else _LEVEL_COSTS
    layout, levels = unfolding.choose(axes, itemsize, itemsize, costs)
    if plan.entries < 1.5 * math.prod(axis.reach for axis in axes) and not any(axis.padded for axis in axes):
        layout, levels = None, []  # with so little overlap, staging a pixel would not pay for itself
    staged_as = Staging(layout, [] if _joins_rows(plan, axes, layout, pad) else levels)
    extents = _tile_extents(axes, itemsize, staged_as, 1)
    if any(axis.padded and axis.kernel > _MOST_TAP_TILES * extents[2 * i + 1] for i, axis in enumerate(axes)):
        extents = _tile_extents(axes, itemsize, staged_as, _GROWTH)
    phases = staged_as.phases(len(axes))
    tiles = [
        window_tiles(axis, (extents[2 * i], extents[2 * i + 1]), phases[i]) for i, axis in enumerate(axes)
    ]
    origin = sum(offset for _, offset in subsampled), plan.cols_start, 0
    write, alignment = _Writer(plan, axes, staged_as, pad), copies.stream_alignment(moved, alignment)
    code = isa.assemble(tiles, write, isa.header_constants(pad), origin, moved, alignment, max(phases) > 1)
    is_busy = code.cycles > _BUSY_CYCLES * moved and len(plan.spatial) > 1  # one axis is read in order
    leap = is_busy and plan.entries < _FEW_COPIES * math.prod(axis.reach for axis in axes)
    return interpreter.launcher(interpreter.copying(itemsize), code, moved, leap)
