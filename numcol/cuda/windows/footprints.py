"""Sums, means, variances, minima and maxima over a footprint, such as a disk.

A block stages the states of a tile's pixels. The footprint is cut into runs down the image, and a thread
slides each of them over a column of windows. Runs too short for that are taken a tap at a time.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import Limits, Schedule
from numcol.cuda.windows import sliding
from numcol.cuda.windows.kernel_graph import KernelGraph, Place
from numcol.cuda.windows.states import States
from numcol.cuda.windows.tiles import Stores, moved, staged_tile
from numcol.jit.graph import folds
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import INT32, Node
from numcol.ops.windows.footprint import runs_of
from numcol.ops.windows.plan import PLAIN, WindowsPlan
from numcol.ops.windows.statistic import Statistic

Run = tuple[int, int]  # the flat index of its first tap, and its length
_MOST_RUNS = 440  # that fit the 4 KB of parameters that every driver allows
_LEAST_TAPS = folds.MOST_UNROLLED + 1  # fewer are unrolled, and `tiled` is faster
_REGISTERS = 80


def _cut(runs: Sequence[Run], rows: int) -> tuple[list[Run], list[Run]]:
    """Those that so many windows can share, and the others."""
    return [run for run in runs if run[1] >= rows], [run for run in runs if run[1] < rows]


def _steps(runs: Sequence[Run], rows: int) -> float:
    """For each window: loads, which count twice, combinations, and the turns of loops."""
    long, short = ([length for _, length in each] for each in _cut(runs, rows))
    return (sum(4 * length + 4 * rows + 20 for length in long) + sum(short) * (3 * rows + 4)) / rows


class _Columns:
    """The results of a column of windows, by loops over the runs."""

    def __init__(self, plan: WindowsPlan, limits: Limits, down: int) -> None:
        self.order = [at for at, axis in enumerate(plan.axes) if axis.spatial != PLAIN and at != down] + [
            down
        ]
        mask = np.transpose(plan.function.footprint.mask, [plan.axes[at].spatial for at in self.order])
        table = runs_of(mask)
        lengths = table[:, -1]
        if not 0 < len(lengths) <= _MOST_RUNS:
            raise Unsuitable
        runs = [(int(np.ravel_multi_index(index, mask.shape)), length) for *index, length in table.tolist()]
        self.graph, self.shape, self.down = KernelGraph(plan, limits), mask.shape, down
        self.states = States(plan, limits, max(len(runs), int(lengths.max())))
        self.tile, self.staged = staged_tile(self.graph, self.states.fields(1))
        self.states.restrict(self.tile)
        most = min(max(self.states.longest_run // 2, 2), self.tile.extents[down])
        self.rows = min((1 << at for at in range(most.bit_length())), key=functools.partial(_steps, runs))
        self.long, self.short = _cut(runs, self.rows)

    def _of_long(self, element: sliding.Element, length: Node) -> list[State]:
        monoid, start = self.states.monoid, self.rows - 1
        identity = monoid.identity(self.graph)
        core = self.graph.fold(
            length - start, identity, lambda at, now: monoid.combine(now, element(at + start))
        )

        def around(index: Node | int) -> State:
            """As if the core were one element."""
            return element(index if index < start else length + (index - self.rows))

        return sliding.slid(monoid, around, lambda span: core, self.rows, 1, self.rows)

    def _of_short(self, element: sliding.Element, length: Node) -> list[State]:
        empty = [self.states.monoid.identity(self.graph)] * self.rows
        return self._folded(length, empty, lambda at: [element(at + row) for row in range(self.rows)])

    def _folded(self, count: Node, start: list[State], more: Callable[[Node], list[State]]) -> list[State]:
        """Combines each window's state with `more(index)`, for each index."""

        def apart(flat: Sequence[Node]) -> list[State]:
            return [flat[at : at + len(start[0])] for at in range(0, len(flat), len(start[0]))]

        def step(index: Node, flat: list[Node]) -> State:
            return [
                node for state in map(self.states.monoid.combine, apart(flat), more(index)) for node in state
            ]

        return apart(self.graph.fold(count, [node for state in start for node in state], step))

    def stores(self, checked: bool, place: Place) -> Stores:
        graph, states, axes = self.graph, self.states, self.graph.plan.axes
        first = [each * self.rows if at == self.down else each for at, each in enumerate(place)]

        def of_run(
            table: Callable[[Node], Node], way: Callable[..., list[State]], index: Node
        ) -> list[State]:
            start, run = [each * axis.stride for each, axis in zip(first, axes, strict=True)], table(index)
            for at, tap in zip(self.order, folds.unravelled(self.shape, run.astype(INT32)), strict=True):
                start = moved(start, at, tap * axes[at].dilation)
            length = (run >> 32).astype(INT32)
            return way(lambda at: states.loaded(self.staged, moved(start, self.down, at), 1, checked), length)

        totals = [states.monoid.identity(graph)] * self.rows
        for name, runs, way in ("long", self.long, self._of_long), ("short", self.short, self._of_short):
            if runs:
                table = graph.table(name, [tap | length << 32 for tap, length in runs])
                totals = self._folded(
                    graph.given(name, len(runs)), totals, functools.partial(of_run, table, way)
                )
        stores = []
        for row, (count, *fields) in enumerate(totals):
            own = moved(first, self.down, row)
            state = count if states.varies(checked) else count.like(states.statistic.taps), *fields
            stores += self.tile.store(own, states.bits(self.tile, own, state))
        return stores

    def loops(self, checked: bool, only: Node | None) -> Stores:
        counts = [each // self.rows if at == self.down else each for at, each in enumerate(self.tile.extents)]
        return self.tile.sweep(counts, functools.partial(self.stores, checked), only)


def schedule(plan: WindowsPlan, limits: Limits) -> Schedule:
    plan = plan.with_channels_in_rows()
    dense = [at for at, axis in enumerate(plan.axes[:-1]) if axis.kernel > axis.stride == axis.dilation == 1]
    if not (dense and isinstance(plan.function, Statistic) and plan.function.footprint.packed):
        raise Unsuitable
    if plan.function.taps < _LEAST_TAPS:
        raise Unsuitable
    columns = _Columns(plan, limits, dense[-1])
    tile, states = columns.tile, columns.states
    phases = [states.stage(tile, columns.staged), states.each_way(tile, columns.loops)]
    return tile.schedule(phases, _REGISTERS, columns.staged.end)
