"""Plans the stores of a pass: the records for `epilogue_device`, and the launch that starts with them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim, coalesce
from numcol.cuda.conv.records import (
    BY_VALUE,
    MOST_ROW_DIMS,
    STRIDED,
    VECTOR,
    Outputs,
    Recomputing,
    Storing,
    Target,
)
from numcol.cuda.runtime.launch import CHUNK, Launch, Variant, check_short
from numcol.jit import tables
from numcol.jit.tables import divisor
from numcol.ops.algorithm import encode, indices
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, Pass
from numcol.ops.program import RESULT


class Space(NamedTuple):
    """A pass's outputs, with steps in the result, the operands, and `Storing.recompute`'s counters."""

    starts: tuple[int, ...]
    rows: list[LoopDim]  # innermost first
    columns: LoopDim
    groups: LoopDim
    unused: int = 0  # windows at the end of each padded row that are not outputs

    @property
    def row_count(self) -> int:
        return math.prod(dim.extent for dim in self.rows)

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


def access_to(where: Space, array: int, itemsize: int, alignment: int, lanes: int) -> str:
    steps = [dim.steps[array] for dim in (*where.rows, where.groups) if dim.extent > 1]
    whole = math.gcd(alignment, where.starts[array], *steps) % min(CHUNK, lanes * itemsize) == 0
    together = where.columns.steps[array] == itemsize and where.columns.extent % lanes == 0
    return VECTOR if lanes > 1 and whole and together else STRIDED


def target_records(where: Space, arrays: Sequence[int], slot: int, split_step: int, strip: int) -> list[Any]:
    rows = coalesce(LoopDim(extent, tuple(steps[array] for array in arrays)) for extent, steps in where.rows)
    period = where.rows[0].extent if where.unused else 1
    padded = rows + [LoopDim(1, (0,) * len(arrays))] * (MOST_ROW_DIMS - len(rows))
    counts = where.row_count, where.columns.extent, len(rows) or 1
    records: list[Any] = [Outputs(*counts, slot, divisor(period), period - where.unused)]
    records += [divisor(dim.extent) for dim in padded]
    for index, array in enumerate(arrays):
        group, column, row = (dim.steps[array] for dim in (where.groups, where.columns, where.rows[strip]))
        target = Target(where.starts[array], group, column, split_step, row)
        records.append((target, [dim.steps[index] for dim in padded]))
    return records


def _recomputing(plan: ConvPlan, dims: Pass) -> tuple[Recomputing, list[int]]:
    nest = algorithm.one_pass(plan, dims)
    words: list[int] = []
    parts = indices(nest.shape[:2]), indices(nest.shape[2:]), nest.arguments
    return Recomputing(*zip(*[(encode(part, words), len(words)) for part in parts], strict=True)), words


Stored = tuple[Storing, list[Any]]


def finished(
    plan: ConvPlan,
    dims: Pass,
    where: Space,
    lanes: int,
    recomputes: bool,
    strip: int = 0,
    more: Sequence[int] = (),
) -> Stored:
    """To store through the epilogue. A thread may step along the row dimension `strip`. The records end with
    a `Target` for each of the arrays `more`."""
    views = plan.result, *plan.operands
    access = tuple(
        BY_VALUE if view.scalar else access_to(where, array, view.dtype.itemsize, view.alignment, lanes)
        for array, view in enumerate(views)
    )
    form, general = _recomputing(plan, dims) if recomputes else (None, [])
    storing = Storing(plan.output_stage, lanes, access, form)
    records = target_records(where, [*range(storing.targets), *more], RESULT, 0, strip)
    records.insert(len(records) - len(more), general)
    return storing, records


def launch(
    module: str, constants: tuple[Any, ...], records: list[Any], tiles: int, threads: int, shared: int
) -> Launch:
    """Of a kernel whose last constant is its `Storing`."""
    storing, words = constants[-1], list(tables.flatten(records))
    variant = Variant(module, constants, storing.first_record + len(words))
    return Launch(variant, tiles, threads, shared, words, first_record=storing.first_record)
