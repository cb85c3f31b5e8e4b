"""What both kernels do with a tile: share its work among the threads, sum along staged rows, and store."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import INT64
from numcol.core.indexmath import place
from numcol.cuda.runtime.launch import CHUNK
from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import BlockGraph, divide
from numcol.cuda.separable.records import COLUMNS, PLANES, ROWS, Form, Layout, Place, Span, Taps, Weights
from numcol.jit.arithmetic import working
from numcol.jit.graph.nodes import BOOL, Node, Operand, bits_dtype
from numcol.jit.tables import Divisor
from numcol.ops.algorithm import address_count, address_place
from numcol.ops.program import WEIGHT

Numbers = list[Node]
Weight = Callable[[Node, int], Node]  # of the tap that lies so many after a first one
Add = Callable[[list[Any], Node, int], None]  # (sums, first tap, count)
Later = Callable[[Node], None]  # stores what was loaded, if a node is true
_RESULT = 1  # among a form's arrays
_EXCHANGED = 4  # vectors that a thread stores at once


def accumulate(sums: list[Any], at: int, pixel: Node, weight: Node | None) -> None:
    """A sum starts as None."""
    term = pixel if weight is None else pixel * weight
    sums[at] = term if sums[at] is None else sums[at] + term


def products(outputs: int, taps: int, offset: Callable[[int, int], int]) -> list[tuple[int, int, int]]:
    """(pixel, output, tap). Each pixel is used up before the next: so few take registers at once, and the
    assembler finds more operands in different banks of registers."""
    return sorted((offset(at, tap), at, tap) for at in range(outputs) for tap in range(max(taps, 1)))


class Tile:
    def __init__(self, form: Form) -> None:
        self.form, self.dtype = form, form.stage.accumulator
        self.graph = graph = BlockGraph(address_count(len(form.stage.operands)))
        self.true, self.zero = graph.constant(True, BOOL), graph.constant(0, self.dtype)
        self.layout = graph.record(Layout, long=["pad"])
        self.spans = [graph.record(Span, long=["first_weight"]) for _ in form.taps]
        counts = [
            *(span.tiles for span in self.spans),
            *(graph.record(Divisor) for _ in range(form.batch_axes)),
        ]
        batch = [PLANES, *range(len(self.spans), len(counts))]
        *inner, last = [*batch, COLUMNS, ROWS] if form.batch_first else [COLUMNS, ROWS, *batch]
        index = {last: graph.block}
        for axis in inner:
            index[last], index[axis] = divide(index[last], counts[axis])
        self.first = [index[axis] * span.tile for axis, span in enumerate(self.spans)]
        self.places = []
        for access in form.arrays:
            where = graph.record(Place, long=["start", "plane_step"])
            start = graph.word(address_place(access.slot)) + where.start
            for axis in batch[1:]:
                start += index[axis].astype(INT64) * graph.record(np.int64)
            self.places.append(where._replace(start=start))
        self.corner = [
            first * taps.stride - span.before
            for first, taps, span in zip(self.first, form.taps, self.spans, strict=True)
        ]
        self.pad, bits = self.layout.pad, bits_dtype(self.dtype)
        for _ in range(form.pad_factors):
            total = self._total(graph.record(Weights, long=["start"]))
            self.pad = (self.pad.astype(bits).view(self.dtype) * total).view(bits)

    def weight(self, start: Node, tap: Node, step: Node) -> Node:
        """`start` and `step` are in bytes."""
        address = (self.graph.word(address_place(WEIGHT)) + start) + tap.astype(INT64) * step.astype(INT64)
        return elements.numbers(self.graph, address, self.form.weight, 1, self.dtype)[0]

    def own_weight(self, axis: int, tap: Operand) -> Node:
        """Of a separable filter."""
        span, step, integer = self.spans[axis], self.form.taps[axis].weight_step, self.graph.integer
        return self.weight(span.first_weight, integer(tap), integer(step if step else span.weight_step))

    def _total(self, weights: Any) -> Node:
        wide = np.dtype(f"{self.dtype.kind}8")

        def add(tap: Node, state: Numbers) -> Numbers:
            return [state[0] + self.weight(weights.start, tap, weights.step).astype(wide)]

        return self.graph.repeat(weights.kernel, [self.graph.constant(0, wide)], add)[0].astype(self.dtype)

    def shared_weights(self, start: Node) -> Weight:
        size = self.dtype.itemsize
        return lambda first, tap: elements.shared_number(self.graph, start + first * size, self.dtype, tap)

    def sweep(
        self, count: Operand, body: Callable[[Node], Later], together: int = 1, backwards: bool = False
    ) -> None:
        """Shares a range among the threads. Each loads for several indices before it stores."""
        graph, threads = self.graph, self.form.threads
        last = graph.integer(count) - 1

        def several(first: Node, _: Numbers) -> Numbers:
            others = [first + at * threads for at in range(1, together)]
            stores = [body(first), *(body(index.minimum(last)) for index in others)]
            for store, wanted in zip(stores, [self.true, *(index <= last for index in others)], strict=True):
                store(wanted)
            return []

        start = threads - 1 - graph.thread if backwards else graph.thread
        graph.repeat(count, [], several, start, threads * together)

    def address(self, array: int, plane: Node, column: Node) -> Node:
        where, channels = self.places[array], self.form.channels
        start = where.start + plane.astype(INT64) * where.plane_step
        if self.form.arrays[array].lanes > 1:
            return start.stepped(column, column.like(self.form.arrays[array].dtype.itemsize))
        if channels > 1:
            start = start.stepped(column % channels, where.channel_step)
        return start.stepped(column // channels, where.pixel_step)

    def summed(self, taps: Taps, turns: Node, sums: list[Any], add: Add, ends: Node | None = None) -> Numbers:
        """After the taps of an axis. `ends` tells whether the unrolled ones are among them."""

        def turn(index: Node, state: Numbers) -> Numbers:
            add(state, index * taps.looped, taps.looped)
            return state

        if taps.looped:
            sums = self.graph.repeat(turns, [self.zero if each is None else each for each in sums], turn)

        def rest(state: list[Any]) -> Numbers:
            add(state, turns * taps.looped, taps.unrolled)
            return state

        return rest(sums) if ends is None else self.graph.when(ends, lambda: rest(sums[:]), sums)

    def run_of(self, item: Node) -> tuple[Node, Node]:
        """Its row and its first column in the tile."""
        rest, turn = item // self.form.interleaved, item % self.form.interleaved
        rows, run = divide(rest, self.layout.runs)
        return rows * self.form.interleaved + turn, run * self.form.run

    @property
    def runs(self) -> Node:
        return self.spans[ROWS].tile * self.layout.runs.value

    def add_along(
        self, row: Node, column: Node, weight: Weight, sums: list[Any], first: Node, count: int
    ) -> None:
        """Adds a few taps to the sums of a run. `row` is where its staged row starts."""
        form, channels = self.form, self.form.channels
        stride, dilation = form.taps[COLUMNS][2:4]
        start = row + (column * stride + first * (dilation * channels)) * self.dtype.itemsize

        def offset(output: int, tap: int) -> int:
            return (
                form.shift + place(output // channels, tap, stride, dilation) * channels + output % channels
            )

        for at, output, tap in products(form.run, count, offset):
            pixel = elements.shared_number(self.graph, start, self.dtype, at)
            accumulate(sums, output, pixel, weight(first, tap) if count else None)

    def finish(self, plane: Node, row: Node, column: Node, sums: Numbers, wanted: Node) -> None:
        """Of a run. `exchange` must follow."""
        if self.form.exchanges:
            elements.share(self.graph, self.sums_at(row, column), sums, wanted)
        else:
            self._finished(plane, row, column, sums)(wanted)

    def sums_at(self, row: Node, column: Node) -> Node:
        return self.layout.sums_at + row * self.layout.sums_pitch + column * self.form.staged.itemsize

    def exchange(self, plane: Node) -> None:
        lanes = self.form.arrays[_RESULT].lanes

        def vector(item: Node) -> Later:
            row, at = divide(item, self.layout.stores)
            start, count = self.sums_at(row, at * lanes), min(lanes, CHUNK // self.dtype.itemsize)
            places = [start + first * self.dtype.itemsize for first in range(0, lanes, count)]
            sums = [each for at in places for each in self.graph.read(at, self.dtype, count, shared=True)]
            return self._finished(plane, row, at * lanes, sums)

        if self.form.exchanges:
            self.graph.barrier()
            self.sweep(self.spans[ROWS].tile * self.layout.stores.value, vector, _EXCHANGED)

    def _finished(self, plane: Node, row: Node, column: Node, sums: Numbers) -> Later:
        graph, form, (_, rows, columns), result = self.graph, self.form, self.spans, self.form.arrays[_RESULT]
        top, left = self.first[ROWS] + row, self.first[COLUMNS] + column

        @functools.cache
        def operand(array: int, at: int) -> Numbers:
            slot, dtype, lanes = form.arrays[array]
            if not lanes:
                return [graph.word(address_place(slot), dtype)]
            address = self.address(array, plane, (left + at).minimum(columns.windows - lanes))
            address = address.stepped(top.minimum(rows.windows - 1), self.places[array].row_step)
            return elements.numbers(graph, address, dtype, lanes, working(dtype))

        numbers = []
        for at, total in enumerate(sums):
            lanes = [at % access.lanes if access.lanes else 0 for access in form.arrays[_RESULT + 1 :]]
            given = [operand(array, at - lane)[lane] for array, lane in enumerate(lanes, _RESULT + 1)]
            number = graph.activated(form.stage, total, given)
            numbers.append(elements.after_epilogue(number, result.dtype) if form.stage.epilogue else number)

        def store(wanted: Node) -> None:
            for at in range(0, len(sums), result.lanes):
                values = elements.encoded(numbers[at : at + result.lanes], result.dtype)
                self.store(plane, row, column, at, values, wanted)

        return store

    def store(
        self, plane: Node, row: Node, column: Node, at: int, values: Sequence[Node], wanted: Node
    ) -> None:
        """A vector of results, `at` columns after a place in the tile, unless it is past the last window."""
        (_, rows, columns), (_, dtype, lanes) = self.spans, self.form.arrays[_RESULT]
        row, column = self.first[ROWS] + row, self.first[COLUMNS] + column
        address = self.address(_RESULT, plane, column + at * (lanes == 1)).stepped(
            row, self.places[_RESULT].row_step
        )
        exists = wanted & (row < rows.windows) & (column < columns.windows - at)
        self.graph.write(address + at * dtype.itemsize * (lanes > 1), *values, wanted=exists)

    def kernel(self) -> Any:
        return self.graph.kernel(self.form.threads, self.form.blocks)
