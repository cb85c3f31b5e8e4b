"""Plans where a pass's sums go: through the epilogue to the result, or to partial sums to be collected."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim, coalesce, contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.cuda.conv.records import (
    BY_VALUE,
    MOST_DIGITS,
    STRIDED,
    VECTOR,
    Collector,
    Outputs,
    Storing,
    Target,
)
from numcol.cuda.conv.schedule import aligned, check_short
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Variant
from numcol.jit import tables
from numcol.jit.arithmetic import OutputStage
from numcol.jit.divisors import divisor
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import RESULT, WORKSPACE

_SPLITS_PER_THREAD = 16  # in collecting: two rounds of loads


class Space(NamedTuple):
    """A pass's outputs. Its arrays: the result, the operands, and the general kernel's pixel and column."""

    starts: tuple[int, ...]
    rows: list[LoopDim]  # innermost first
    columns: LoopDim
    groups: LoopDim
    unused: int = 0  # so many of the first dimension's last rows are no outputs

    @property
    def row_count(self) -> int:
        return math.prod(dimension.extent for dimension in self.rows)

    @property
    def size(self) -> int:
        return self.row_count * self.columns.extent * self.groups.extent


def space(plan: ConvPlan, dims: Pass, batch_first: bool = False) -> Space:
    """The rows count the windows and then the batch, unless `batch_first`."""
    views, (batch, groups, filters) = (plan.result, *plan.operands), plan.result.shape[:3]

    def along(axis: int, extent: int, scale: int, *counters: int) -> LoopDim:
        return LoopDim(extent, (*(view.strides[axis] * scale for view in views), *counters))

    rows, pixels = [], 1
    for axis, dim in reversed(list(enumerate(dims, 3))):
        rows.append(along(axis, dim.windows, dim.output_stride, pixels, 0))
        pixels *= dim.windows
    rows.insert(0 if batch_first else len(rows), along(0, batch, 1, pixels, 0))
    starts = [
        sum(c.first_output * step for c, step in zip(dims, view.strides[3:], strict=True)) for view in views
    ]
    check_short(pixels * batch, groups * filters)
    return Space((*starts, 0, 0), rows, along(2, filters, 1, 0, 1), along(1, groups, 1, 0, filters))


def _access(where: Space, array: int, itemsize: int, alignment: int, lanes: int, *others: int) -> str:
    steps = [dimension.steps[array] for dimension in (*where.rows, where.groups) if dimension.extent > 1]
    whole = math.gcd(alignment, where.starts[array], *steps, *others) % min(CHUNK, lanes * itemsize) == 0
    together = where.columns.steps[array] == itemsize and where.columns.extent % lanes == 0
    return VECTOR if lanes > 1 and whole and together else STRIDED


def _targets(where: Space, arrays: Sequence[int], slot: int, split_step: int, strip: int) -> list[Any]:
    rows = coalesce(LoopDim(extent, tuple(steps[array] for array in arrays)) for extent, steps in where.rows)
    rows = rows or [LoopDim(1, (0,) * len(arrays))]
    period = where.rows[0].extent if where.unused else 1
    padded = rows + [LoopDim(1, (0,) * len(arrays))] * (MOST_DIGITS - len(rows))
    records: list[Any] = [
        Outputs(
            where.row_count, where.columns.extent, len(rows), slot, divisor(period), period - where.unused
        )
    ]
    records += [divisor(dimension.extent) for dimension in padded]
    for index, array in enumerate(arrays):
        steps = (
            where.groups.steps[array],
            where.columns.steps[array],
            split_step,
            where.rows[strip].steps[array],
        )
        records.append((Target(where.starts[array], *steps), [row.steps[index] for row in padded]))
    return records


Stored = tuple[Storing, list[Any]]


def finished(
    plan: ConvPlan,
    dims: Pass,
    where: Space,
    lanes: int,
    mends: bool,
    strip: int = 0,
    more: Sequence[int] = (),
) -> Stored:
    """A kernel's form and first records. `strip` is the row dimension along which a thread may step, and the
    targets of `more` arrays follow the records."""
    views = plan.result, *plan.operands
    access = tuple(
        BY_VALUE if view.scalar else _access(where, array, view.dtype.itemsize, view.alignment, lanes)
        for array, view in enumerate(views)
    )
    storing = Storing(plan.output_stage, lanes, access, algorithm.form(plan) if mends else None)
    records = _targets(where, [*range(storing.targets), *more], RESULT, 0, strip)
    general = algorithm.records(plan, dims) if mends else []
    general += [0] * (storing.end - storing.general_at - len(general))
    records.insert(len(records) - len(more), general)
    return storing, records


def _with_sums(where: Space, start: int, rows: Sequence[int], columns: int, groups: int) -> Space:
    """With partial sums, of these steps, as one more array."""
    *spread, last_but_one, last = (
        LoopDim(extent, (*steps, step))
        for (extent, steps), step in zip(
            (*where.rows, where.columns, where.groups), (*rows, columns, groups), strict=True
        )
    )
    return Space((*where.starts, start), spread, last_but_one, last)


class Partials(NamedTuple):
    """Each split of the depth has its own sums in the workspace, which is the last array of both spaces."""

    plan: ConvPlan
    dims: Pass
    written: Space
    read: Space
    split_bytes: int

    @classmethod
    def beside(cls, plan: ConvPlan, dims: Pass, where: Space, start: int) -> "Partials":
        """One sum for each output, from `start` on, with neighbouring columns together."""
        itemsize = plan.product.accumulator.itemsize
        group, extents = where.columns.extent * itemsize, [dimension.extent for dimension in where.rows]
        rows = contiguous_strides(extents[::-1], group * where.groups.extent)[::-1]
        spread = _with_sums(where, start, rows, itemsize, group)
        return cls(plan, dims, spread, spread, aligned(where.size * itemsize))

    @classmethod
    def of_gradient(cls, plan: ConvPlan, where: Space, start: int, channels: int, bundle: int) -> "Partials":
        """With neighbouring rows together, of which a tap has `channels`. In a bundle of groups, those blocks
        alone are read where a group's filters meet its own channels."""
        (own, *taps), itemsize = (
            [dimension.extent for dimension in where.rows],
            plan.product.accumulator.itemsize,
        )
        rows, filters, groups = channels * math.prod(taps), where.columns.extent, where.groups.extent
        steps = contiguous_strides([*taps[::-1], channels], itemsize)[::-1]
        group = (filters * rows + own * (bundle > 1)) * itemsize
        written = Space(
            (start,), [LoopDim(rows, (itemsize,))], LoopDim(filters * bundle, (rows * itemsize,)),
            LoopDim(groups // bundle, (group * bundle,)),
        )  # fmt: skip
        read = _with_sums(where, start, steps, rows * itemsize, group)
        return cls(plan, plan.passes[0], written, read, aligned(groups * group))

    def stored(self, lanes: int, first_split: int = 0, strip: int = 0) -> Stored:
        where, dtype = self.written, self.plan.product.accumulator
        where = where._replace(starts=(where.starts[-1] + first_split * self.split_bytes,))
        storing = Storing(
            OutputStage(dtype, dtype), lanes, (_access(where, -1, dtype.itemsize, CHUNK, lanes),)
        )
        return storing, _targets(where, [-1], WORKSPACE, self.split_bytes, strip)

    def collected(self, splits: int, mends: bool, limits: Limits) -> Launch:
        """With no splits, the sums are zero."""
        spread, itemsize = self.read, self.plan.product.accumulator.itemsize
        dimensions = [*spread.rows, spread.columns, spread.groups]
        if not mends:  # the counters would keep them from merging
            dimensions = [LoopDim(extent, (*steps[:-3], 0, 0, steps[-1])) for extent, steps in dimensions]
        if not splits:
            dimensions = [LoopDim(extent, (*steps[:-1], 0)) for extent, steps in dimensions]
        single = LoopDim(1, (0,) * len(spread.starts))
        columns, *rows = coalesce(sorted(dimensions, key=lambda d: (d.steps[-1], abs(d.steps[0])))) or [
            single
        ]
        where = Space(spread.starts, rows or [single], columns, single)
        lanes = CHUNK // itemsize
        if where.columns.extent % lanes or (splits and _access(where, -1, itemsize, CHUNK, lanes) != VECTOR):
            lanes = 1
        items, threads = where.size // lanes, limits.threads // 2
        check_short(where.size)
        ways = min(threads // 4, 1 << (max(1, splits // _SPLITS_PER_THREAD) - 1).bit_length())
        storing, records = finished(self.plan, self.dims, where, lanes, mends, more=[-1])
        target, row_steps = records.pop()
        records += [
            Collector(items, divisor(where.columns.extent // lanes), divisor(threads // ways), ways, splits),
            target._replace(split_step=self.split_bytes), row_steps,
        ]  # fmt: skip
        return launch(
            ".conv.split_k_kernel",
            (storing,),
            storing,
            records,
            ceil_div(items, threads // ways),
            threads,
            threads * CHUNK,
        )


def launch(
    module: str,
    constants: tuple[Any, ...],
    storing: Storing,
    records: list[Any],
    tiles: int,
    threads: int,
    shared: int,
) -> Launch:
    words = list(tables.flatten(records))
    variant = Variant(module, constants, storing.first_record + len(words))
    return Launch(variant, tiles, threads, shared, words, first_record=storing.first_record)


def filled(plan: ConvPlan, dims: Pass, limits: Limits) -> Launch:
    """For a pass without taps."""
    return Partials.beside(plan, dims, space(plan, dims), 0).collected(0, False, limits)
