"""Sums, means, variances, minima and maxima of whole boxes, an axis at a time.

In each *pass* a thread slides along one axis, over a run of windows. The first pass reads the image, and each
leaves its states in shared memory for the next. Rows are read and written by neighbouring threads, so a pass
along the rows has a copy before it or after it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Extents, Unsuitable
from numcol.cuda.runtime.launch import Limits, Schedule
from numcol.cuda.windows import sliding
from numcol.cuda.windows.kernel_graph import KernelGraph, Place
from numcol.cuda.windows.states import States
from numcol.cuda.windows.tiles import Buffer, Stores, Tile, fitted, moved, reaches, read_bytes
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import Node, bits_dtype
from numcol.ops.windows.plan import Axis, WindowsPlan

_LEAST_RUNS_IN_CORE = 6  # from which on the runs' totals are worth a phase
_REGISTERS = 64


def _spacing(axis: Axis) -> int:
    """Between the windows of a run: those a dilation apart share their pixels."""
    return axis.dilation if axis.stride == 1 else 1


class _Pass(NamedTuple):
    at: int  # its axis
    run: int
    source: Buffer | None  # None for the image
    totals: Buffer | None  # of the source's runs, which make up a long core
    target: Buffer | None  # None for the result
    extents: list[int]  # of what it makes
    taps: int  # in each state of the source

    @property
    def runs(self) -> int:
        return math.prod(self.extents) // self.run


class _Layout:
    """The passes of a tile, and their buffers. `units` are its extents, in windows of a spacing."""

    def __init__(self, plan: WindowsPlan, states: States, units: Extents) -> None:
        axes, last, self.plan = plan.axes, len(plan.axes) - 1, plan
        runs = [
            min(unit, 1 << max(states.longest_run // axis.stride, 1).bit_length() - 1)
            if axis.kernel > axis.stride and 1 in (axis.stride, axis.dilation)
            else 1
            for axis, unit in zip(axes, units, strict=True)
        ]
        units = list(units)
        if (
            math.prod(units[:-1]) < runs[-1] // 2
        ):  # threads lie along the row: odd runs keep their banks apart
            units[-1], runs[-1] = units[-1] // runs[-1] * (runs[-1] - 1), runs[-1] - 1
        self.extents = [unit * _spacing(axis) for axis, unit in zip(axes, units, strict=True)]
        now, taps, self.passes = reaches(plan, self.extents), 1, []
        moving = [at for at, axis in enumerate(axes) if axis.kernel > 1 or axis.stride > 1]
        source = Buffer(now, states.fields(1)) if moving[0] == last else None
        self.shared_bytes = source.end if source else 0
        for at in moving:
            axis, totals, target = axes[at], None, None
            if (
                source
                and axis.stride == 1
                and axis.kernel >= _LEAST_RUNS_IN_CORE * runs[at] > _LEAST_RUNS_IN_CORE
            ):
                count = now[at] // (runs[at] * axis.dilation) * axis.dilation
                totals = self._buffer([*now[:at], count, *now[at + 1 :]], states.fields(taps * runs[at]))
            now = [*now[:at], self.extents[at], *now[at + 1 :]]
            if at != moving[-1] or at == last:
                fields = [bits_dtype(plan.result.dtype)] if at == last else states.fields(taps * axis.kernel)
                target = self._buffer(now, fields, source.start if source else 0)
            self.passes.append(_Pass(at, runs[at], source, totals, target, now, taps))
            source, taps = target, taps * axis.kernel

    def _buffer(self, extents: Extents, fields: list, free: int = 0) -> Buffer:
        """Before `free`, where all buffers are spent, or else at the end."""
        buffer = Buffer(extents, fields)
        buffer = buffer if buffer.end <= free else Buffer(extents, fields, self.shared_bytes)
        self.shared_bytes = max(self.shared_bytes, buffer.end)
        return buffer

    @property
    def cost(self) -> float:
        """For each window, in bytes read. Those of shared memory count for half."""
        cost: float = read_bytes(self.plan, reaches(self.plan, self.extents)) + read_bytes(
            self.plan, self.extents
        )
        for each in self.passes:
            axis = self.plan.axes[each.at]
            elements = (
                4 * each.run + axis.kernel / each.run if each.totals else axis.reach(each.run) / axis.dilation
            )
            cost += each.runs * elements * (2 if each.source else 4)
        return cost / math.prod(self.extents)


class _Phases:
    def __init__(self, tile: Tile, states: States) -> None:
        self.tile, self.states, self.graph = tile, states, tile.graph

    def _by_runs(
        self, each: _Pass, extents: Extents, run: int, body: Callable[[Place, Node, bool], Stores]
    ) -> Stores:
        """`body(first place, that place counted in runs, checked)`. Where there are rows enough, neighbouring
        threads take the same run of neighbouring rows, and so of different banks."""
        at, spacing = each.at, _spacing(self.tile.plan.axes[each.at])
        counts = [*extents[:at], extents[at] // run, *extents[at + 1 :]]
        turned = at == len(extents) - 1 and each.run % 2 == 0

        def one(checked: bool, digits: Place) -> Stores:
            place = [*digits[1:], digits[0]] if turned else list(digits)
            counted = place[at]
            place[at] = counted + counted // spacing * (spacing * (run - 1))
            return body(place, counted, checked)

        def loops(checked: bool, only: Node | None) -> Stores:
            return self.tile.sweep(
                counts[-1:] + counts[:-1] if turned else counts, functools.partial(one, checked), only
            )

        return self.states.each_way(self.tile, loops) if each.source else self.tile.both_ways(loops)

    def _elements(self, each: _Pass, first: Place, checked: bool) -> sliding.Element:
        axis = self.tile.plan.axes[each.at]
        first = [place * axis.stride if at == each.at else place for at, place in enumerate(first)]

        def element(index: Node | int) -> State:
            place = moved(first, each.at, index * axis.dilation)
            if each.source:
                return self.states.loaded(each.source, place, each.taps, checked)
            return self.states.of_pixel(self.tile, place, checked)

        return functools.cache(element)

    def totals(self, each: _Pass, totals: Buffer) -> Stores:
        def body(first: Place, counted: Node, checked: bool) -> Stores:
            elements = self._elements(each, first, checked)
            state = sliding.total(self.graph, self.states.monoid, elements, range(each.run))
            place = [*first[: each.at], counted, *first[each.at + 1 :]]
            return totals.store(place, self.states.stored(totals, state, checked))

        extents = [count * each.run if at == each.at else count for at, count in enumerate(totals.extents)]
        return self._by_runs(each, extents, each.run, body)

    def slide(self, each: _Pass, is_last: bool) -> Stores:
        states, axis, monoid = self.states, self.tile.plan.axes[each.at], self.states.monoid

        def body(first: Place, counted: Node, checked: bool) -> Stores:
            element = self._elements(each, first, checked)

            def of_run(index: Node | int) -> State:
                place = [*first[: each.at], counted + index * axis.dilation, *first[each.at + 1 :]]
                return states.loaded(each.totals, place, each.taps * each.run, checked)  # type: ignore[arg-type]

            def core(span: range) -> State:
                runs = range(1, span.stop // each.run)
                parts = [
                    (element, span[:1]),
                    (of_run, runs),
                    (element, range(runs.stop * each.run, span.stop)),
                ]
                parts = parts if each.totals else [(element, span)]
                return functools.reduce(
                    monoid.combine, [sliding.total(self.graph, monoid, *p) for p in parts if p[1]]
                )

            stride = axis.stride if each.run > 1 else 1
            stores = []
            for window, state in enumerate(
                sliding.slid(monoid, element, core, axis.kernel, stride, each.run)
            ):
                place = moved(first, each.at, window * _spacing(axis))
                if not each.target:
                    stores += self.tile.store(place, states.bits(self.tile, place, state))
                else:
                    values = (
                        [states.bits(self.tile, place, state)]
                        if is_last
                        else states.stored(each.target, state, checked)
                    )
                    stores += each.target.store(place, values)
            return stores

        return self._by_runs(each, each.extents, each.run, body)


def schedule(plan: WindowsPlan, limits: Limits) -> Schedule:
    plan = plan.with_channels_in_rows()
    graph = KernelGraph(plan, limits)
    states = States(plan, limits, sliding.longest_chain(max(axis.kernel for axis in plan.axes)))
    if plan.function.footprint.packed or plan.taps == 1:
        raise Unsuitable
    laid_out = functools.cache(lambda *units: _Layout(plan, states, units))
    units = fitted(
        [ceil_div(axis.windows, _spacing(axis)) for axis in plan.axes],
        limits,
        lambda units: laid_out(*units).shared_bytes,
        lambda units: laid_out(*units).cost,
        growth=2,
    )
    layout = laid_out(*units)
    first, last = layout.passes[0], layout.passes[-1]
    threads = ceil_div(first.runs, ceil_div(first.runs, limits.threads))  # so that its turns are full
    tile = Tile(graph, layout.extents, max(threads + -threads % limits.warp, limits.threads // 4))
    states.restrict(tile)
    builder, phases = _Phases(tile, states), []
    if first.source:
        phases.append(states.stage(tile, first.source))
    for each in layout.passes:
        phases += [builder.totals(each, each.totals)] if each.totals else []
        phases.append(builder.slide(each, each is last))
    if results := last.target:
        phases.append(
            tile.copy(layout.extents, lambda at: functools.partial(tile.store, at, results.load(0, at)))
        )
    registers = max(_REGISTERS, 2 * states.words * first.run)
    return tile.schedule(phases, registers, layout.shared_bytes)
