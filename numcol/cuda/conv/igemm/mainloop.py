"""The ways in which a forward GEMM may load its factors: in place or staged, and by threads or by TMA."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from numcol.core.tiles import Unsuitable
from numcol.cuda.conv import packing
from numcol.cuda.conv.igemm import (
    cells,
    factors,
    merged_groups,
    op_classes,
    row_reuse,
    space_to_depth,
    staging,
    tiled,
)
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.records import LINE, MMA, WGMMA, Source
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits
from numcol.jit.scalars import factor_conversions
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import IMAGE

THREADS, WINDOWS, CHANNELS_LAST, CHANNELS_FIRST = "threads", "windows", "channels last", "channels first"
_MOST_SHARED_TAPS = 12
_EVEN_COLUMNS = 256  # with this many, multiplying a line takes longer than loading it


class Way(NamedTuple):
    loader: str  # of the image: threads, or TMA in one of its modes
    width: int = LINE  # of TMA's boxes
    taps: int = 1  # that share a load
    in_cells: bool = False  # whether it goes through space-to-depth


class Mainloop:
    """Raises `Unsuitable` if the plan cannot go that way."""

    def __init__(self, plan: ConvPlan, way: Way, limits: Limits) -> None:
        self.plan, self.way, self.limits, self.by_tma = plan, way, limits, way.loader != THREADS
        self.passes = [dims for dims in plan.passes if all(dim.kernel for dim in dims)]
        taps = max(math.prod(dim.kernel for dim in dims) for dims in self.passes)
        gemm = op_classes.gemm_config(plan.product, False, taps * plan.image.shape[2], limits)
        self.gemm = gemm = gemm._replace(op_class=WGMMA) if self.by_tma and gemm.op_class == MMA else gemm
        self.merge = merged_groups.count(plan, gemm)
        self.merged = merged_groups.applied(plan, self.merge)
        to_image, self.to_weight = factor_conversions(plan.product, gemm.factors)
        self.image, self.groups = (
            Factor(self.merged.image, Source(IMAGE), to_image),
            self.merged.image.shape[1],
        )
        self.cells = [cells.of(self.merged, dims) for dims in self.passes]
        self.columns = self.merged.result.shape[2] * self.cells[0].phases
        self.s2d = space_to_depth.choose(plan, gemm) if way.in_cells else None
        if way.in_cells and not (self.s2d and to_image.copies and self.to_weight.copies):
            raise Unsuitable

    def walked(self, index: int) -> Pass:
        """A pass as it goes over the image that the kernel loads."""
        return self.s2d.walked if self.s2d else self.cells[index].dims

    @property
    def is_staged(self) -> bool:
        if self.by_tma:
            return bool(self.s2d or (self.image.gathers and self.way.loader != CHANNELS_FIRST))
        reads = sum(math.prod(dim.kernel / dim.stride for dim in each.dims) for each in self.cells)
        return staging.beats_gathering(self.image, self.gemm, reads, self.columns)

    def staged(self, image: Factor) -> Factor:
        return self.s2d.staged(image) if self.s2d else image.staged(0, self.by_tma)

    def staging(self, image: Factor) -> list[Launch]:
        if self.s2d:
            return [self.s2d.staging(image, self.limits)]
        return packing.launches([image.staging(self.staged(image))], image.conversion, self.limits)


def _tma_ways(loop: Mainloop) -> Iterator[tuple[ConvPlan, Way]]:
    plan, way, dims = loop.plan, loop.way, loop.walked(0)
    view = (loop.staged(loop.image) if loop.is_staged else loop.image).view
    size = view.shape[2] * view.dtype.itemsize
    if len(loop.passes) == 1 and factors.is_pointwise(view, dims):
        is_dense = loop.is_staged or tiled.channels_last(loop.image)
        widths = (
            factors.box_widths(view.shape[2], view.dtype.itemsize)
            if size < LINE and not loop.gemm.tf32x3
            else []
        )
        loaders = [
            CHANNELS_LAST if is_dense else WINDOWS,
            *[CHANNELS_FIRST] * (loop.is_staged and not loop.s2d),
        ]
        yield from (
            (plan, Way(loader, width, 1, way.in_cells)) for loader in loaders for width in widths or [LINE]
        )
    elif loop.gemm.tf32x3:
        yield from [(plan, way)] * (2 * size >= LINE)
    elif loop.s2d or 2 * loop.image.view.shape[2] * view.dtype.itemsize > CHUNK:
        free = all(abs(each.strides[2]) == each.dtype.itemsize for each in (plan.image, plan.result))
        axis, shared = row_reuse.best_axis(dims, free, _MOST_SHARED_TAPS)
        turned = plan.with_last_axis(axis)
        for width in factors.box_widths(view.shape[2], view.dtype.itemsize):
            yield plan, way._replace(width=width)
            if len(plan.passes) == 1 and loop.columns * width < LINE * _EVEN_COLUMNS:
                yield from ((turned, way._replace(width=width, taps=taps)) for taps in shared)


def candidates(plan: ConvPlan, limits: Limits) -> Iterator[Mainloop]:
    plain = Mainloop(plan, Way(THREADS), limits)
    yield plain
    for in_cells in (False, True) if op_classes.has_tma(plain.gemm, limits) else ():
        with contextlib.suppress(Unsuitable):
            loop = Mainloop(plan, Way(WINDOWS, in_cells=in_cells), limits)
            yield from (Mainloop(*each, limits) for each in _tma_ways(loop))
