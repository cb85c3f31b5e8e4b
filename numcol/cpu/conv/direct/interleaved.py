"""Tiles that make all the phases of a transpose's stride, each with its own taps.

A phase alone would write every other pixel of the result, and read all the pixels and pack all the weights
again. Together they act as one pass whose window spans all of theirs, and has a box of outputs.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import geometry, packing
from numcol.cpu.conv.common.geometry import FIRST_PIXEL, PassView, Phases
from numcol.cpu.conv.common.schedule import Box, Commands, Split, Strided
from numcol.cpu.conv.common.staging import PixelAccess
from numcol.cpu.conv.direct import selection, sizing, tiles
from numcol.cpu.conv.direct.indirection import Chunk
from numcol.ops.conv.plan import ConvPlan, PassDim

_PHASES_PER_KIND = 3  # so many take as long to plan as a kind of tile


def _spanning(dims: Sequence[PassDim]) -> PassDim:
    before = max(dim.before for dim in dims)
    kernel, windows = before + max(dim.kernel - dim.before for dim in dims), max(dim.windows for dim in dims)
    return PassDim(kernel, 1, 1, before, windows, output_stride=dims[0].output_stride)


def _covers(plan: ConvPlan) -> bool:
    """Whether each output belongs to one phase, and every phase has neighbouring taps."""
    axes = [sorted(set(dims), key=lambda dim: dim.first_output) for dims in zip(*plan.passes, strict=True)]
    for dims, size in zip(axes, plan.result.shape[3:], strict=True):
        for index, dim in enumerate(dims):
            wanted = 1, 1, ceil_div(size - index, len(dims)), index, len(dims)
            found = dim.stride, dim.dilation, dim.windows, dim.first_output, dim.output_stride
            if not dim.kernel or found != wanted:
                return False
    return set(plan.passes) == set(itertools.product(*axes))


def _scaled(array: Strided, factors: Sequence[int], how: Callable[[int, int], int] = operator.mul) -> Strided:
    return array.with_steps(*array.steps[:FIRST_PIXEL], *map(how, array.steps[FIRST_PIXEL:], factors))


class Planner(tiles.Planner):
    def __init__(
        self, plan: ConvPlan, panels: packing.Panels, packs: bool = False, skips: bool = True
    ) -> None:
        if panels.config.joins_rows or not 1 < len(plan.passes) <= sizing.MOST_PHASES or not _covers(plan):
            raise Unsuitable
        dims = tuple(map(_spanning, zip(*plan.passes, strict=True)))
        view = geometry.view_of(plan, dims, coalesces=False)
        super().__init__(plan, Phases(view, [dims]), panels, packs, skips)
        views = [geometry.view_of(plan, each, coalesces=False) for each in plan.passes]
        skips = self.multiplier.skips
        self.parts = [selection.multiplier(self.config, v)(v, panels, self.chunk, skips) for v in views]
        for part in self.parts:
            part.overlaps = self.overlaps
        self.strides = [dim.output_stride for dim in view.dims]
        axes = [*zip(*(each.dims for each in views), strict=True)]
        self.sizes = [sum(dim.windows for dim in set(dims)) for dims in axes]  # of the result
        self.work = sum(sizing.work_of(Phases(each, [dims]), panels) for each in views)
        self.outputs_per_window, self.taps = len(views), panels.taps

    @property
    def skipping(self) -> set[bool]:
        return set().union(*(part.skipping for part in self.parts))

    def count_kinds(self) -> int:
        return super().count_kinds() * ceil_div(len(self.parts), _PHASES_PER_KIND)

    def _pixel_splits(self, windows: Sequence[int]) -> list[Split]:
        return self.view.pixel_splits(windows, [*map(operator.floordiv, self.sizes, self.strides)])

    def _outputs(self, box: Box) -> tuple[Box, list[Strided]]:
        axes = zip(box[FIRST_PIXEL:], self.strides, self.sizes, strict=True)
        written = [*box[:FIRST_PIXEL], *(range(s.start * n, min(s.stop * n, size)) for s, n, size in axes)]
        return written, [
            _scaled(each.within(box), self.strides, operator.floordiv) for each in self.view.outputs
        ]

    def _access(self, access: PixelAccess, view: PassView) -> PixelAccess:
        starts = (whole.before - dim.before for whole, dim in zip(self.view.dims, view.dims, strict=True))
        taps = [
            each[at : at + dim.kernel] for each, at, dim in zip(access.taps, starts, view.dims, strict=True)
        ]
        first = access.first.shifted(sum(int(each[0]) for each in taps))
        return PixelAccess(first, [each - each[0] for each in taps])

    def _products(self, commands: Commands, chunk: Chunk) -> Strided:
        for part in self.parts:
            dims, spans = part.view.dims, chunk.box[FIRST_PIXEL:]
            windows = [range(s.start, min(s.stop, dim.windows)) for s, dim in zip(spans, dims, strict=True)]
            if math.prod(map(len, windows)):
                sums = _scaled(chunk.sums.at([0, 0, *(dim.first_output for dim in dims)]), self.strides)
                box, access = [*chunk.box[:FIRST_PIXEL], *windows], self._access(chunk.access, part.view)
                part.multiply(commands, chunk._replace(box=box, access=access, sums=sums), commands.call)
        return chunk.sums
