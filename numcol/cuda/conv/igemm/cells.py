"""Depth-to-space: a strided transposed convolution as one GEMM, with a row for each *cell* of the stride.

A cell's outputs are its *phases*, and each phase of each filter is a column. All phases see the same few
pixels; where one has no tap for a pixel, its weight is zero. A tile skips the taps that all its columns lack.
"""

import itertools
import math
from typing import NamedTuple

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv import space
from numcol.cuda.conv.records import MOST_LIVE_TAPS
from numcol.cuda.conv.space import Space
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim

FILTERS = -1  # among the axes that the columns count
_SKIPPING_FILTERS = 32  # with fewer, a tile holds several phases, and seldom skips
_MOST_PHASES = 64  # for which skipping is planned
_SKIPPING_COST = 1.06  # over a cell whose phases have all its taps


def _cell_dim(spaced: PassDim, origin: int) -> PassDim:
    """The first cell starts `origin` outputs early."""
    stride, start = spaced.spacing, spaced.before + origin
    first, last = ceil_div(-start, stride), (spaced.kernel + stride - 2 - start) // stride
    first_tap = spaced.first_tap + (first * stride + start) * spaced.tap_stride
    cells = ceil_div(spaced.windows + origin, stride)
    return PassDim(
        last - first + 1, 1, 1, -first, cells, first_tap, stride * spaced.tap_stride, -origin, stride
    )


def _best_cell_dim(spaced: PassDim, skips: bool) -> PassDim:
    """Cells start with the outputs; or with the padding, for fewer taps but maybe more cells."""
    if spaced.spacing == 1:
        return spaced
    plain, early = (_cell_dim(spaced, at % spaced.spacing) for at in (0, spaced.kernel - 1 - spaced.before))
    cost = min(plain.kernel / early.kernel, _SKIPPING_COST if skips else math.inf)
    return early if early.windows < plain.windows * cost else plain


class Cells(NamedTuple):
    """Without spacing, a cell is one output."""

    given: Pass
    dims: Pass
    order: tuple[int, ...]  # of the columns, innermost first: `FILTERS`, and the axes that have phases

    @property
    def phases(self) -> int:
        return math.prod(dim.spacing for dim in self.given)

    @property
    def live_share(self) -> float:
        """Of the weights, which are not zeros for taps that the kernel lacks."""
        return math.prod(
            given.kernel / (dim.kernel * given.spacing)
            for given, dim in zip(self.given, self.dims, strict=True)
        )

    def space(self, plan: ConvPlan) -> Space:
        where, rank = space.of_pass(plan, self.given), len(self.dims)
        rows, starts, columns = list(where.rows), where.starts, {FILTERS: where.columns[0]}
        for axis in set(self.order) - {FILTERS}:
            dim, steps = self.dims[axis], rows[rank - 1 - axis].steps
            starts = tuple(at + dim.first_output * step for at, step in zip(starts, steps, strict=True))
            rows[rank - 1 - axis] = LoopDim(dim.windows, tuple(step * dim.output_stride for step in steps))
            columns[axis] = LoopDim(dim.output_stride, steps)
        where = where._replace(starts=starts, rows=rows, columns=[columns[axis] for axis in self.order])
        for at, axis in enumerate(self.order, len(rows)):
            if axis != FILTERS:
                dim = self.dims[axis]
                moves = {rank - 1 - axis: dim.output_stride, at: 1}
                where = where.cropped(dim.first_output, self.given[axis].windows, moves)
        return where

    def live_taps(self) -> tuple[frozenset[int], ...]:
        """For each phase that the columns count outside the filters; empty if there is nothing to skip."""
        outer, taps = self.order[self.order.index(FILTERS) + 1 :], math.prod(dim.kernel for dim in self.dims)
        if self.live_share == 1 or taps > MOST_LIVE_TAPS or self.phases > _MOST_PHASES:
            return ()

        def has(axis: int, tap: int, phase: int) -> bool:
            dim, given = self.dims[axis], self.given[axis]
            return 0 <= dim.first_tap + tap * dim.tap_stride - phase * given.tap_stride < given.kernel

        every = list(enumerate(itertools.product(*(range(dim.kernel) for dim in self.dims))))
        return tuple(
            frozenset(
                at for at, tap in every if all(map(has, outer, (tap[axis] for axis in outer), phase[::-1]))
            )
            for phase in itertools.product(*(range(self.given[axis].spacing) for axis in outer[::-1]))
        )


def of(plan: ConvPlan, given: Pass) -> Cells:
    """The columns follow the result's memory, except that phases which can skip taps go outermost."""
    steps = {axis: abs(plan.result.strides[3 + axis]) for axis, dim in enumerate(given) if dim.spacing > 1}
    if not steps:
        return Cells(given, given, (FILTERS,))
    many = math.prod(plan.result.shape[1:3]) >= _SKIPPING_FILTERS
    steps[FILTERS] = abs(plan.result.strides[2]) or max(steps.values()) + 1
    first, *others = sorted(steps, key=steps.__getitem__)
    dims = tuple(_best_cell_dim(dim, many and axis != first) for axis, dim in enumerate(given))

    def skips(axis: int) -> bool:
        return many and axis != FILTERS and dims[axis].kernel * given[axis].spacing > given[axis].kernel

    return Cells(given, dims, (first, *(others if first == FILTERS else sorted(others, key=skips))))
