"""Plans the stores of a pass: the records for `epilogue_device`, and the launch that starts with them."""

from collections.abc import Sequence
from typing import Any

from numcol.core.axes import LoopDim, coalesce
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv.records import (
    BY_VALUE,
    MOST_DIMS,
    STRIDED,
    VECTOR,
    Outputs,
    Recomputing,
    Storing,
    Target,
)
from numcol.cuda.conv.space import Space
from numcol.cuda.runtime.launch import Launch, Variant
from numcol.jit import tables
from numcol.jit.tables import divisor
from numcol.ops.algorithm import encode, indices
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan, Pass, View
from numcol.ops.program import RESULT


def access_to(where: Space, array: int, itemsize: int, alignment: int, lanes: int) -> str:
    whole = lanes > 1 and where.vector_length(array, itemsize, alignment, lanes) == lanes
    return VECTOR if whole else STRIDED


def per_column(where: Space, operands: Sequence[View]) -> tuple[int, ...]:
    """For `Storing`. With outer columns or cropped ones, a column's index does not tell whether it exists."""
    if where.columns[1:] or any(dim.steps[where.counter] for dim in (*where.columns, where.groups)):
        return ()
    return tuple(
        array
        for array, view in enumerate(operands, 1)
        if not (view.scalar or any(dim.steps[array] for dim in where.rows))
    )


def target_records(where: Space, arrays: Sequence[int], slot: int, split_step: int, strip: int) -> list[Any]:
    rows = coalesce(LoopDim(extent, tuple(steps[array] for array in arrays)) for extent, steps in where.rows)
    (inner, *outer), unused = where.columns, MOST_DIMS + 1 - len(rows) - len(where.columns)
    if unused < 0:
        raise Unsuitable
    extents = [*(dim.extent for dim in rows), *[1] * unused, *(dim.extent for dim in where.columns[:-1])]
    counts = where.row_count, where.column_count, len(rows) or 1
    records: list[Any] = [Outputs(*counts, slot, where.bounds.fields), *map(divisor, extents)]
    for index, array in enumerate(arrays):
        group, column, row = (dim.steps[array] for dim in (where.groups, inner, where.rows[strip]))
        steps = [dim.steps[index] for dim in rows], [0] * unused, [dim.steps[array] for dim in outer]
        records.append((Target(where.starts[array], group, column, split_step, row), steps))
    return records


def _recomputing(plan: ConvPlan, dims: Pass) -> tuple[Recomputing, list[int]]:
    nest = algorithm.one_pass(plan, dims)
    words: list[int] = []
    parts = indices(nest.shape[:2]), indices(nest.shape[2:]), nest.arguments
    kinds, ends = zip(*[(encode(part, words), len(words)) for part in parts], strict=True)
    return Recomputing(kinds, ends, any(dim.spacing > 1 for dim in dims)), words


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
    cropped, count = bool(where.bounds.grains), len(views)
    storing = Storing(plan.output_stage, lanes, access, form, cropped, len(where.columns) - 1)
    storing = storing._replace(per_column=per_column(where, plan.operands))
    arrays = [*range(count + cropped), *[count + 1, count + 2] * recomputes, *more]
    records = target_records(where, arrays, RESULT, 0, strip)
    records.insert(len(records) - len(more), general)
    return storing, records


def launch(
    module: str, constants: tuple[Any, ...], records: list[Any], tiles: int, threads: int, shared: int
) -> Launch:
    """Of a kernel whose last constant is its `Storing`."""
    storing, words = constants[-1], list(tables.flatten(records))
    variant = Variant(module, constants, storing.first_record + len(words))
    return Launch(variant, tiles, threads, shared, words, first_record=storing.first_record)
