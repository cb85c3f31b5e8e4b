"""Space-to-depth: a strided convolution of few channels, as one at stride 1 of many.

Each *cell* of stride by stride pixels becomes one pixel with all their channels, and so does each cell of
taps. Both copies are an im2col, whose padding supplies the zeros that complete the cells.
"""

import math
from typing import NamedTuple

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.cuda.columns import im2col_gather
from numcol.cuda.conv.igemm.factors import Factor
from numcol.cuda.conv.packing import first_tap
from numcol.cuda.conv.records import SLICE, WGMMA, GemmConfig, Source
from numcol.cuda.runtime.launch import Launch, Limits
from numcol.ops.columns.plan import Axis, Plan, plain_axis
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim, View
from numcol.ops.program import PACKED, WORKSPACE

_MOST_ZEROS = 1.5  # products with zero for each true one; without TMA there would be about as many


def _side(dim: PassDim) -> int:
    return min(dim.stride, dim.kernel)


class SpaceToDepth(NamedTuple):
    dims: Pass
    channels: int  # of a pixel of the image, with the zeros that pad them

    @property
    def cell(self) -> tuple[int, ...]:
        return *map(_side, self.dims), self.channels

    @property
    def walked(self) -> Pass:
        return tuple(PassDim(ceil_div(c.kernel, c.stride), 1, 1, 0, c.windows) for c in self.dims)

    def _copy(
        self, view: View, outer: Axis, axes: list[Axis], ends: tuple[Source, Source], limits: Limits
    ) -> Launch:
        """An im2col of cells. The `axes` get their tap steps here."""
        itemsize = view.dtype.itemsize
        steps = contiguous_strides(self.cell, itemsize)
        channels = Axis(view.shape[2], self.channels, 1, 1, 0, 1, view.strides[2], itemsize, 0)
        axes = [axis._replace(tap_step=step) for axis, step in zip(axes, steps, strict=False)]
        plan = Plan((), (outer, *axes, channels), itemsize, itemsize)
        alignment = math.gcd(view.alignment, ends[0].start)
        return im2col_gather.launch(plan, bytes(itemsize), alignment, limits)._replace(ends=ends)

    def staged(self, image: Factor) -> Factor:
        batch, dtype, depth = image.view.shape[0], image.view.dtype, math.prod(self.cell)
        sizes = [dim.windows + dim.kernel - 1 for dim in self.walked]
        step, *steps, _ = contiguous_strides((batch, *sizes, depth), dtype.itemsize)
        view = View((batch, 1, depth, *sizes), (step, 0, dtype.itemsize, *steps), dtype)
        return Factor(view, Source(WORKSPACE), image.conversion)

    def staging(self, image: Factor, limits: Limits) -> Launch:
        given, made = image.view, self.staged(image).view
        sides = zip(
            self.dims, given.shape[3:], made.shape[3:], given.strides[3:], made.strides[3:], strict=True
        )
        axes = [
            Axis(size, _side(dim), dim.stride, 1, dim.before, cells, step, 0, cell_step)
            for dim, size, cells, step, cell_step in sides
        ]
        batch = plain_axis(given.shape[0], given.strides[0], made.strides[0])
        return self._copy(given, batch, axes, (image.source, Source(WORKSPACE)), limits)

    def packing(self, weight: View, rows: int, limits: Limits) -> Launch:
        """A row for each filter, and rows of zeros after them."""
        counts = [dim.kernel for dim in self.walked]
        pitch, *steps, _ = contiguous_strides((rows, *counts, math.prod(self.cell)), weight.dtype.itemsize)
        axes = [
            Axis(dim.kernel, _side(dim), dim.stride, 1, 0, count, step * dim.tap_stride, 0, cell_step)
            for dim, step, count, cell_step in zip(self.dims, weight.strides[3:], counts, steps, strict=True)
        ]
        filters = plain_axis(rows, weight.strides[1], pitch)._replace(size=weight.shape[1])
        return self._copy(weight, filters, axes, (first_tap(weight, self.dims), Source(PACKED)), limits)


def choose(plan: ConvPlan, gemm: GemmConfig) -> SpaceToDepth | None:
    """Where pixels are too narrow for TMA, and cells are not."""
    (dims, *others), (_, groups, channels) = plan.passes, plan.image.shape[:3]
    itemsize, plain = plan.image.dtype.itemsize, not others and groups == 1 and plan.border == CONSTANT
    if gemm.op_class != WGMMA or gemm.tf32x3 or not plain or 0 in plan.image.shape:
        return None
    if channels * itemsize >= SLICE or any(c.dilation > 1 or c.before < 0 for c in dims):
        return None
    cell = math.prod(map(_side, dims))
    s2d = SpaceToDepth(dims, channels + -channels % (SLICE // math.gcd(SLICE, cell * itemsize)))
    depth = math.prod(s2d.cell) * math.prod(dim.kernel for dim in s2d.walked)
    true_depth = channels * math.prod(dim.kernel for dim in dims)
    return s2d if cell > 1 and depth <= (1 + _MOST_ZEROS) * true_depth else None
