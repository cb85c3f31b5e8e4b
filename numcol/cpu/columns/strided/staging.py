"""A tile's pixels in scratch memory: their layout, and the loops that pair them with the columns.

Padding is settled while a tile is staged, so the loops over the columns test nothing. Where the columns'
innermost dimension skips pixels (a stride, or a dilation), the tile is split into *phases* as in a polyphase
filter: pixels with equal remainders lie together, so that every run of the columns is a run in the tile too.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, lattice, round_up
from numcol.cpu.columns import budget, geometry
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided.instructions import Assembler, Operand
from numcol.jit.host import LINE
from numcol.ops.columns.plan import Axis, image_order


class TileLayout(NamedTuple):
    order: list[int]  # of the axes, innermost first
    phases: int = 1  # of the innermost axis
    runs_are_taps: bool = False  # or else windows
    flipped: bool = False  # whether the innermost axis is stored backwards


def layout_for_runs(axes: Sequence[Axis]) -> TileLayout | None:
    """The layout in which the columns' runs are contiguous, or None if they are so in the image."""
    dims = geometry.cols_dims(axes)
    if not dims:
        return None
    (inner, is_tap), image = next(iter(dims)), image_order(axes)
    phases = axes[inner].dilation if is_tap else axes[inner].stride
    flipped = is_tap and axes[inner].tap_step < 0 and phases == 1
    if phases == 1 and inner == image[0] and not flipped:
        return None
    order = image if inner == image[0] else [*dict.fromkeys([*(axis for axis, _ in dims), *image])]
    return TileLayout(order, phases, is_tap, flipped)


def rounded_extents(extents: Sequence[int], phases: Sequence[int]) -> list[int]:
    """Extents that make all the phases of each axis equally long."""
    return list(map(round_up, extents, phases))


class TileView(NamedTuple):
    """Where a tile's pixels lie: in scratch memory from `start` to `end`, or in the image itself."""

    buffer: int
    origin: int
    steps: list[int]
    layout: TileLayout = TileLayout([-1])  # by default, no axis has phases
    phase_step: int = 0
    start: int = 0
    end: int = 0
    unfolded: dict[int, tuple[int, int]] | None = (
        None  # the steps of the axes that have windows and taps here
    )

    def phases(self, axis: int) -> int:
        return self.layout.phases if self.layout.order[0] == axis else 1

    def offset(self, axis: int, at: int) -> int:
        index, phase = divmod(at, self.phases(axis))
        return index * self.steps[axis] + phase * self.phase_step

    def at(self, corner: Iterable[int] = ()) -> Operand:
        return self.buffer, self.origin + sum(itertools.starmap(self.offset, enumerate(corner)))


def allocate(asm: Assembler, start: int, extents: Sequence[int], size: int, layout: TileLayout) -> TileView:
    """A tile of elements of `size` bytes, from `start` on in scratch memory."""
    steps, step, origin = [0] * len(extents), size, start
    for axis in layout.order:
        count = extents[axis] // layout.phases if axis == layout.order[0] else extents[axis]
        steps[axis] = step
        if layout.flipped and axis == layout.order[0]:
            steps[axis], origin = -step, origin + (count - 1) * step
        step *= count
    if layout.phases > 1 and step % 512 == 0:
        step += LINE  # or all phases would compete for a few sets of the cache
    end = start + round_up(step * layout.phases, LINE)
    asm.scratch = max(asm.scratch, end)
    return TileView(isa.SCRATCH, origin, steps, layout, step, start, end)


def fill(asm: Assembler, tile: TileView, element: Operand, itemsize: int) -> None:
    asm.emit(isa.FILL, (tile.end - tile.start) // itemsize, [(tile.buffer, tile.start), element])


def relayout_loops(extents: Sequence[int], target: TileView, source: TileView) -> list[LoopDim]:
    """The loops that copy a whole tile from one layout to another."""
    loops = []
    for axis, extent in enumerate(extents):
        phases = max(target.phases(axis), source.phases(axis))
        for count, step in (phases, 1), (extent // phases, phases):
            loops.append(LoopDim(count, (target.offset(axis, step), source.offset(axis, step), 0)))
    return loops


class TapBlock(NamedTuple):
    """Some taps of some windows along one axis. The first lands on the tile's pixel `at`.

    A tile's edge cuts a long window diagonally. Then, for each step of the index that is outermost in the
    columns, the other one starts `skew` further on and has `growth` more values.
    """

    tap: int
    taps: int
    window: int
    windows: int
    at: int
    skew: int = 0
    growth: int = 0


Blocks = Sequence[Sequence[TapBlock]]  # for each axis


class Nest(NamedTuple):
    """Offsets and loops over (tile, columns, weights), and a `growth` as in `Assembler.vectorise`."""

    offsets: tuple[int, ...]
    loops: list[LoopDim]
    growth: int


def _axis_nests(axis: Axis, index: int, block: TapBlock, tile: TileView) -> Iterator[Nest]:
    """A block is one nest, unless the tile has phases: then its outer loop must be split by phase."""
    taps = block.taps, axis.dilation, axis.tap_step, axis.tap_weight_step
    windows = block.windows, axis.stride, axis.window_step, axis.window_weight_step
    cols = block.tap * axis.tap_step + block.window * axis.window_step
    weights = block.tap * axis.tap_weight_step + block.window * axis.window_weight_step
    if tile.unfolded and index in tile.unfolded:
        across, down = tile.unfolded[index]
        loops = [LoopDim(windows[0], (across, *windows[2:])), LoopDim(taps[0], (down, *taps[2:]))]
        yield Nest((block.window * across + block.tap * down, cols, weights), loops, 0)
        return
    phases = tile.phases(index)
    runs_are_taps = tile.layout.runs_are_taps if phases > 1 else not geometry.is_tap_major(axis)
    (length, *inner), (extent, *outer) = (taps, windows) if runs_are_taps else (windows, taps)
    if block.skew:
        outer = [step + block.skew * more for step, more in zip(outer, inner, strict=True)]
    run, (jump, cols_step, weight_step) = LoopDim(length, (tile.offset(index, inner[0]), *inner[1:])), outer

    def nest(first: int, count: int, every: int) -> Nest:
        budget.spend(4)
        at = tile.offset(index, block.at + first * jump)
        loop = LoopDim(count, (tile.offset(index, every * jump), every * cols_step, every * weight_step))
        return Nest((at, cols + first * cols_step, weights + first * weight_step), [run, loop], block.growth)

    budget.spend(6)
    period = lattice(phases, jump).period
    cuts = [0, *range(phases - block.at % phases, extent, phases), extent] if phases > 1 else []
    if jump == 1 and 0 < len(cuts) - 1 < period:  # fewer nests, if each steps from phase to phase
        for first, stop in itertools.pairwise(cuts):
            yield nest(first, stop - first, 1)
    else:
        for first in range(min(period, extent)):
            yield nest(first, ceil_div(extent - first, period), period)


def nests(axes: Sequence[Axis], blocks: Blocks, tile: TileView) -> Iterator[Nest]:
    """For every combination of one block from each axis. Only one axis may have blocks that grow."""
    per_axis = [
        [nest for block in blocks[index] for nest in _axis_nests(axis, index, block, tile)]
        for index, axis in enumerate(axes)
    ]
    budget.require(math.prod(map(len, per_axis)) * isa.INSTRUCTION_MICROSECONDS)
    for chosen in itertools.product(*per_axis):
        offsets = tuple(map(sum, zip((tile.origin, 0, 0), *(nest.offsets for nest in chosen), strict=True)))
        ordered = sorted(chosen, key=lambda nest: not nest.growth)
        yield Nest(offsets, [loop for nest in ordered for loop in nest.loops], ordered[0].growth)
