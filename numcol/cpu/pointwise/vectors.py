"""A pointwise formula, a vector at a time along the result's innermost loop."""

import functools

from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.cpu.pointwise import sweep
from numcol.cpu.pointwise.sweep import LANES, VARIES, Lane, Sweep
from numcol.cpu.runtime.compiler import Compiled
from numcol.ops.pointwise.applying import Applied
from numcol.ops.pointwise.plan import PointwisePlan, once
from numcol.ops.program import Program

TILE = 4096  # elements
_MOST_MEMBERS = 4  # an innermost loop as short as this is unrolled, and the lanes go along the next
_CROSSING_RUN = 32  # lines of a transposed input, which must stay in the cache from one row to the next
_STEP_BYTES = 2  # a step of a formula takes as long as moving so many


@functools.cache
def _kernel(applied: Applied, arrays: tuple[Lane, ...], members: int) -> Compiled:
    graph = Sweep(LANES)
    apart = [graph.number() for _ in arrays]  # from one member to the next
    with graph.tiles(arrays) as tile, graph.loop(tile.rows) as row:
        rows = [
            [cursor.row(row).moved(step * member) for cursor, step in zip(tile.cursors, apart, strict=True)]
            for member in range(members)
        ]
        for at, rest in graph.vectors(tile.run):
            values = [applied.to([graph.get(cursor, at, rest) for cursor in own[:-1]]) for own in rows]
            if arrays[-1].step is VARIES:
                for own, value in zip(rows, values, strict=True):
                    graph.put(own[-1], at, rest, value)
            else:
                graph.put(rows[0][-1], at, rest, *values)
    return graph.compile()


def work_of(plan: PointwisePlan) -> int:
    """In bytes moved."""
    moving = zip(plan.buffers, *(dim.steps for dim in plan.dims), strict=True)
    stored = sum(buffer.dtype.itemsize for buffer, *steps in moving if all(steps))
    return plan.size * (stored + _STEP_BYTES * len(plan.formula.steps))


def _with_rows(plan: PointwisePlan) -> tuple[list[LoopDim], int]:
    """The loops with a tile's two first, and the longest run of a tile."""
    run, *outer = plan.dims
    outer, longest = outer or [once(len(plan.buffers))], TILE
    if crossing := plan.crossing():
        rows, longest = crossing[1] - 1, _CROSSING_RUN
    else:  # finding a tile takes as long as several vectors
        rows = int(len(outer) > 1 and outer[0].extent <= _MOST_MEMBERS < outer[1].extent)
    return [run, outer.pop(rows), *outer], longest


def pointwise(plan: PointwisePlan) -> Program:
    if not plan.size:
        raise Unsuitable
    (members, *dims), (*inputs, result), work = plan.dims, plan.buffers, work_of(plan)
    if dims and members.extent <= _MOST_MEMBERS < dims[0].extent:
        plan = plan._replace(dims=tuple(dims))
    else:
        members = once(len(plan.buffers))
    dims, longest = _with_rows(plan)
    size = result.dtype.itemsize
    is_dense = dims[0].steps[-1] == members.extent * size and members.steps[-1] in (0, size)
    arrays = (
        *sweep.input_lanes(inputs, dims[0]),
        Lane(result.dtype, dims[0].steps[-1] if is_dense else VARIES),
    )
    kernel = _kernel(Applied.of(plan.formula, result.dtype), arrays, members.extent)
    run = min(dims[0].extent, longest)
    return Program(sweep.launcher(kernel, plan.buffers, dims, (run, TILE // run), members.steps, work))
