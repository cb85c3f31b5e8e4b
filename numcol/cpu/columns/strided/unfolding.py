"""Short runs made long, by unfolding a tile one axis at a time, as a separable filter is applied.

Between a tile's pixels and the columns lie *levels* in scratch memory. In each, the inner axes have their
windows and taps, as in the columns, and the outer axes still have their pixels. Then the overlapping windows
of the next axis are runs that span the inner ones, and only a level, which is smaller, moves in short runs.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Extents, contiguous_bytes
from numcol.cpu.columns import budget, geometry
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided.staging import Blocks, TapBlock, TileLayout, TileView, layout_for_runs
from numcol.jit.host import LINE, VECTOR_BYTES
from numcol.ops.columns.plan import Axis, plain_axis


class Costs(NamedTuple):
    longest_run: int  # in bytes, of those that a level improves
    run: float  # of starting one, in vectors
    level: float  # a factor: a level also holds the pixels round a tile, and takes room in the cache


class Level(NamedTuple):
    dims: tuple[tuple[int, bool], ...]  # the columns', as (axis, whether it counts taps), innermost first
    unfolded: frozenset[int]
    layout: TileLayout  # its one axis is the next to be unfolded

    def extents(
        self, counts: Sequence[tuple[int, int]], pixels: Extents
    ) -> dict[tuple[int, bool | None], int]:
        """Its dimensions, innermost first, from each axis' (windows, taps) and pixels. None counts pixels."""
        found: dict[tuple[int, bool | None], int] = {}
        for axis, is_tap in *self.dims, *((axis, False) for axis in range(len(pixels))):
            if axis in self.unfolded:
                found.setdefault((axis, is_tap), counts[axis][is_tap])
            else:
                found.setdefault((axis, None), pixels[axis])
        return found

    def elements(self, counts: Sequence[tuple[int, int]], pixels: Extents) -> int:
        return math.prod(
            math.prod(counts[axis]) if axis in self.unfolded else extent for axis, extent in enumerate(pixels)
        )


class Staging(NamedTuple):
    layout: TileLayout | None  # of a tile's pixels, unless it is the image's
    levels: list[Level]  # from the pixels' side on

    def phases(self, axes: int) -> list[int]:
        """For each axis, the number of which a tile's pixels must be a multiple."""
        layouts = filter(None, [self.layout, *(level.layout for level in self.levels)])
        found = {each.order[0]: each.phases for each in layouts}
        return [found.get(axis, 1) for axis in range(axes)]


def _candidates(axes: Sequence[Axis], itemsize: int, size: int) -> Iterator[tuple[Level, int, int]]:
    """Each possible level, with the bytes of the runs that it lengthens, before and after."""
    dims = geometry.cols_dims(axes)
    keys, pieces = tuple(dims), [(loop.steps[0], loop.extent) for loop in dims.values()]
    for position, (index, is_tap) in enumerate(keys):
        axis, inner = axes[index], frozenset(axis for axis, _ in keys[:position])
        phases = axis.dilation if is_tap else axis.stride
        before, after = (
            contiguous_bytes(itemsize, pieces[:n]) // itemsize * size for n in (position, position + 1)
        )
        breaks = phases > 1 or any(axes[each].kernel > 1 for each in inner)
        if inner and index not in inner and breaks and before < after:
            yield Level(keys, inner, TileLayout([index], phases, is_tap)), before, after


def choose(axes: Sequence[Axis], itemsize: int, size: int, costs: Costs) -> Staging:
    """What costs least, for elements of `itemsize` bytes in the columns and of `size` in scratch memory."""
    layout = layout_for_runs(axes)
    candidates = [each for each in _candidates(axes, itemsize, size) if each[1] <= costs.longest_run][:4]
    if not candidates or any(axis.tap_step < 0 or axis.window_step < 0 for axis in axes):
        return Staging(layout, [])
    counts, pixels = [(axis.windows, axis.kernel) for axis in axes], [axis.reach for axis in axes]
    entries = math.prod(map(math.prod, counts))

    def cost(chosen: Sequence[tuple[Level, int, int]]) -> float:
        budget.spend(3 + 4 * len(chosen))
        runs = [candidates[0][1], *(after for _, _, after in chosen)]
        moved = [*(costs.level * level.elements(counts, pixels) / entries for level, _, _ in chosen), 1]
        each = [(costs.run + ceil_div(run, VECTOR_BYTES)) / run for run in runs]
        return sum(map(operator.mul, moved, each))

    subsets = (itertools.combinations(candidates, count) for count in range(len(candidates) + 1))
    best = min(itertools.chain(*subsets), key=cost)
    return Staging(layout, [level for level, _, _ in best])


def allocate(
    asm: isa.Assembler,
    start: int,
    level: Level,
    counts: Sequence[tuple[int, int]],
    pixels: Extents,
    size: int,
) -> TileView:
    """A level of elements of `size` bytes, from `start` on in scratch memory."""
    budget.spend(10 + 2 * len(pixels))
    steps, step, layout = {}, size, level.layout
    for key, extent in level.extents(counts, pixels).items():
        steps[key] = step
        step *= extent // layout.phases if key[0] == layout.order[0] else extent
        step += LINE * (step % 512 == 0 and key[0] not in level.unfolded)  # or a few sets would hold it all
    end = start + round_up(step * layout.phases, LINE)
    asm.scratch = max(asm.scratch, end)
    folded = [steps.get((axis, None), 0) for axis in range(len(pixels))]
    unfolded = {axis: (steps[axis, False], steps.get((axis, True), 0)) for axis in level.unfolded}
    return TileView(isa.SCRATCH, start, folded, layout, step, start, end, unfolded)


def as_columns(
    view: TileView, axes: Sequence[Axis], blocks: Blocks, pixels: Extents
) -> tuple[list[Axis], Blocks]:
    """The axes and blocks whose columns are a level. A folded axis has windows that only touch."""
    found: list[tuple[Axis, Sequence[TapBlock]]] = []
    for index, axis in enumerate(axes):
        if view.unfolded and index in view.unfolded:
            window_step, tap_step = view.unfolded[index]
            axis = axis._replace(
                window_step=window_step, tap_step=tap_step, tap_weight_step=0, window_weight_step=0
            )
            found.append((axis, blocks[index]))
        else:
            taps = view.phases(index)
            axis = plain_axis(pixels[index] // taps, 0, view.steps[index])
            axis = axis._replace(kernel=taps, stride=taps, tap_step=view.phase_step)
            found.append((axis, [TapBlock(0, taps, 0, axis.windows, 0)]))
    return [axis for axis, _ in found], [own for _, own in found]
