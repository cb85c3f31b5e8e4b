"""Normalises one dense row after another. A row stays in the first-level cache for its three passes, which
prefetch meanwhile.
"""

import functools

from numcol.core.dtypes import FLOAT32
from numcol.core.indexmath import ceil_div
from numcol.cpu.normalize.moments import LANES
from numcol.cpu.pointwise import sweep, vectors
from numcol.cpu.pointwise.sweep import Lane, Sweep
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit.graph.nodes import Node
from numcol.ops.normalize import sums
from numcol.ops.normalize.plan import RowsPlan
from numcol.ops.pointwise.applying import Applied
from numcol.ops.program import Program

_AHEAD = 1024  # bytes past the next row, so that short rows arrive in time too


@functools.cache
def _kernel(applied: Applied, arrays: tuple[Lane, ...]) -> Compiled:
    graph = Sweep(LANES)
    share, eps, zero = graph.number(FLOAT32), graph.number(FLOAT32), graph.constant(0, FLOAT32)
    with graph.tiles(arrays) as tile, graph.loop(tile.rows) as row:
        source, *operands, result = (cursor.row(row) for cursor in tile.cursors)
        anchor = graph.first(source)  # so that an offset costs no digits
        (total,) = graph.run_sums(tile.run, [zero], lambda *at: [graph.get(source, *at) - anchor])
        mean = total * share

        def deviation(at: Node, rest: Node | None) -> Node:
            return graph.get(source, at, rest) - anchor - mean

        (squares,) = graph.run_sums(
            tile.run,
            [zero],
            lambda *at: [deviation(*at) * deviation(*at)],
            lambda at: result.address + at * result.step,
        )
        scale = sums.scale_of(squares * share, eps)
        for at, rest in graph.vectors(tile.run):
            values = [deviation(at, rest) * scale, *(graph.get(each, at, rest) for each in operands)]
            graph.prefetch(source.address + source.pitch + _AHEAD + at * source.step, 1)
            graph.put(result, at, rest, applied.to(values))
    return graph.compile()


def normalize(plan: RowsPlan) -> Program:
    formula, dims, buffers = plan.pointwise
    (row, *_), (*inputs, result) = dims, buffers
    arrays = *sweep.input_lanes(inputs, row), Lane.of(result, row.steps[-1])
    kernel = _kernel(Applied.of(formula, result.dtype), arrays)
    numbers = [sums.word_of(each, FLOAT32) for each in (1 / row.extent, plan.eps)]
    blocks, work = (row.extent, ceil_div(vectors.TILE, row.extent)), 2 * vectors.work_of(plan.pointwise)
    return Program(sweep.launcher(kernel, buffers, dims, blocks, numbers, work))
