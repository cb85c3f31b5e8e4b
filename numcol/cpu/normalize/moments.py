"""Means and variances, in stages. Each sums pieces of one loop, whatever the number of threads."""

import functools
from collections.abc import Callable

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32, FLOAT64, LONGEST_FLOAT32_SUM
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.pointwise import sweep
from numcol.cpu.pointwise.sweep import Cursor, Lane, Sweep
from numcol.cpu.pointwise.vectors import TILE
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit.graph.nodes import Node
from numcol.ops.normalize import sums
from numcol.ops.normalize.plan import MomentsPlan
from numcol.ops.pointwise.plan import in_order_of, size_of
from numcol.ops.program import Addresses, Program

LANES = 16  # on narrow vectors, several sums then hide the latency of an addition
_FEW_TERMS = 64  # of a lane's float32 sum of squares, whose anchor may be an outlier
_LONG_RUN = 256  # that pays for adding its lanes together
_RUN_AHEAD = 2048  # bytes, of a prefetch along a run
_PIECE_BYTES = 128 << 10  # of a tile, which is prefetched while the one before it is summed


class _Sums:
    """The graph of a stage."""

    def __init__(self, source: Lane, powers: int) -> None:
        self.graph, self.powers, self.is_partial = Sweep(LANES), powers, source.dtype == FLOAT64
        self.zeros = [self.graph.constant(0, FLOAT64 if self.is_partial else FLOAT32)] * powers
        self.source_plane, self.result_plane, self.ahead = (self.graph.number() for _ in range(3))
        self.share, self.eps = self.graph.number(FLOAT64), self.graph.number(FLOAT32)

    def terms(self, source: Cursor, at: Node, rest: Node | None, anchor: Node) -> list[Node]:
        if self.is_partial:
            return [
                self.graph.get(source.moved(self.source_plane * power), at, rest)
                for power in range(self.powers)
            ]
        number = self.graph.get(source, at, rest)
        return sums.powers_of(number - anchor if self.powers > 1 else number, self.powers)

    def results(
        self, result: Cursor, totals: list[Node], anchor: Node, count: Node
    ) -> list[tuple[Cursor, Node]]:
        totals = totals if self.is_partial else sums.widened(totals, anchor, count)
        totals = totals if result.lane.dtype == FLOAT64 else sums.finished(totals, self.share, self.eps)
        return [(result.moved(self.result_plane * power), each) for power, each in enumerate(totals)]


@functools.cache
def _down_columns(arrays: tuple[Lane, Lane], powers: int) -> Compiled:
    own = _Sums(arrays[0], powers)
    graph = own.graph

    def column(at: Node, rest: Node | None) -> None:
        anchor, following = (
            graph.get(source, at, rest),
            source.address + own.ahead + at * tile.rows * source.step,
        )
        totals = graph.summed(
            (0, tile.rows, 1),
            own.zeros,
            lambda row: own.terms(source.row(row), at, rest, anchor),
            lambda row: following + row * (LANES * source.step),
        )
        for plane, number in own.results(result, totals, anchor, tile.rows):
            graph.put(plane, at, rest, number)

    with graph.tiles(arrays) as tile:
        source, result = tile.cursors
        for at, rest in graph.vectors(tile.run):
            column(at, rest)
    return graph.compile()


@functools.cache
def _along_rows(arrays: tuple[Lane, Lane], powers: int) -> Compiled:
    own = _Sums(arrays[0], powers)
    graph = own.graph
    with graph.tiles(arrays) as tile, graph.loop(tile.rows) as row:
        source, result = (cursor.row(row) for cursor in tile.cursors)
        anchor = graph.run_sums(tile.run.minimum(LANES), own.zeros[:1], lambda *at: [graph.get(source, *at)])[
            0
        ]
        anchor /= tile.run.minimum(LANES).astype(anchor.dtype)
        totals = graph.run_sums(
            tile.run,
            own.zeros,
            lambda at, rest: own.terms(source, at, rest, anchor),
            lambda at: source.address + own.ahead + at * source.step,
        )
        for plane, number in own.results(result, totals, anchor, tile.run):
            graph.write(plane.address, number.encoded(plane.lane.dtype))
    return graph.compile()


def _even(extent: int, most: int, multiple: int = 1) -> int:
    return min(round_up(ceil_div(extent, ceil_div(extent, most)), multiple), extent)


def _stage(plan: MomentsPlan) -> tuple[Callable[[Addresses, int], None], MomentsPlan | None]:
    """With the plan of what it leaves to do."""
    kept, reduced, size = list(plan.kept), list(plan.reduced), plan.source.dtype.itemsize
    most = _FEW_TERMS if plan.powers > 1 and plan.source.dtype != FLOAT64 else LONGEST_FLOAT32_SUM
    is_innermost = kept[0].extent == 1 or abs(reduced[0].steps[0]) < abs(kept[0].steps[0])
    summed = (
        reduced[0]
        if is_innermost and reduced[0].extent >= _LONG_RUN
        else max(reduced, key=lambda dim: dim.extent)
    )
    is_row = is_innermost and summed is reduced[0]
    reduced.remove(summed)
    fitting = max(_PIECE_BYTES // max(abs(summed.steps[0]), 1), _FEW_TERMS)
    piece = _even(summed.extent, most * LANES, LANES) if is_row else _even(summed.extent, min(most, fitting))
    pieces = LoopDim(ceil_div(summed.extent, piece), (summed.steps[0] * piece, 0))
    others, result, following, planes = kept, plan.result, None, plan.planes
    if reduced or pieces.extent > 1:
        (*steps, last), following = plan.through_partial_sums(kept, [*reduced, pieces])
        others = [
            LoopDim(dim.extent, (dim.steps[0], step)) for dim, step in zip(kept + reduced, steps, strict=True)
        ]
        summed = LoopDim(summed.extent, (summed.steps[0], last))
        result, planes = following.source, (planes[0], following.planes[0])
    beside, *outer = in_order_of(0, others, 2)
    if is_row:
        dims, blocks = [summed, beside, *outer], (piece, ceil_div(TILE, piece) if pieces.extent == 1 else 1)
        ahead, arrays = _RUN_AHEAD, (Lane.of(plan.source, summed.steps[0]), Lane(result.dtype, 0))
    else:
        dims, blocks = (
            [beside, summed, *outer],
            (_even(beside.extent, 4 * _PIECE_BYTES // (piece * size), LANES), piece),
        )
        ahead, arrays = (
            pieces.steps[0],
            (Lane.of(plan.source, beside.steps[0]), Lane.of(result, beside.steps[1])),
        )
    kernel = (_along_rows if is_row else _down_columns)(arrays, plan.powers)
    numbers = *planes, ahead, sums.word_of(1 / plan.terms, FLOAT64), sums.word_of(plan.eps or 0, FLOAT32)
    work = size_of(dims) * size * plan.powers
    return sweep.launcher(
        kernel, (plan.source, result), dims, blocks, numbers, work, int(not is_row)
    ), following


def mean(plan: MomentsPlan) -> Program:
    if not plan.terms * size_of(plan.kept):
        raise Unsuitable
    stages, (stage, following) = [], _stage(plan)
    while following:
        stages.append(stage)
        stage, following = _stage(plan := following)

    def run(addresses: Addresses, stream: int) -> None:
        for each in stages:
            each(addresses, stream)
        stage(addresses, stream)

    return Program(run, plan.workspace_bytes)
