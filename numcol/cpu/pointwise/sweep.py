"""The graph of a kernel whose threads share the tiles of some strided loops. A tile spans two of them.

Neither the sizes nor the number of loops is compiled in.
"""

import array
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import INT64
from numcol.core.indexmath import ceil_div
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.jit import host
from numcol.jit.graph.emit import emit
from numcol.jit.graph.nodes import BOOL, INT32, Loop, Node, Operand, bits_dtype
from numcol.jit.graph.procedure import Procedure
from numcol.jit.primitives import rename
from numcol.ops.pointwise.plan import Buffer
from numcol.ops.program import Addresses

LANES = host.VECTOR_BYTES // 4
VARIES = None  # a step between lanes that is not compiled in
_ADDRESSES, _THREAD, _THREADS = 1, 5, 6  # among the kernel's arguments
_MOST_NUMBERS = 16
_MOST_SHUFFLED = 4  # lanes that lie up to so many elements apart are loaded as vectors


class Lane(NamedTuple):
    """What is compiled in of an array."""

    dtype: np.dtype
    step: int | None  # in bytes, from one lane to the next

    @classmethod
    def of(cls, buffer: Buffer, step: int, most: int = 1) -> "Lane":
        size = buffer.dtype.itemsize
        return cls(buffer.dtype, step if step in range(0, most * size + 1, size) else VARIES)


def input_lanes(buffers: Sequence[Buffer], run: LoopDim) -> tuple[Lane, ...]:
    return tuple(
        Lane.of(buffer, step, _MOST_SHUFFLED) for buffer, step in zip(buffers, run.steps, strict=False)
    )


class Cursor(NamedTuple):
    """An array within a tile."""

    lane: Lane
    address: Node
    step: Node  # along a run
    pitch: Node  # from one row to the next

    def moved(self, offset: Node) -> "Cursor":
        return self._replace(address=self.address + offset)

    def row(self, index: Node) -> "Cursor":
        return self.moved(index * self.pitch)


class Tile(NamedTuple):
    run: Node  # its extents
    rows: Node
    cursors: list[Cursor]


class Sweep(Procedure):
    """`at` is the place of a vector in a run, and `rest` the number of its lanes, or None if it is whole."""

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes, self._numbers = lanes, iter(range(_MOST_NUMBERS))

    def number(self, dtype: np.dtype = INT64) -> Node:
        """The next of those that `launcher` is given."""
        return self.word(next(self._numbers), dtype)

    @contextlib.contextmanager
    def tiles(self, arrays: Sequence[Lane]) -> Iterator[Tile]:
        words = iter(range(_MOST_NUMBERS, 2**31))
        count, rank, run, run_block, rows, rows_block = (self.word(next(words)) for _ in range(6))
        fields = [[self.word(next(words)) for _ in range(4)] for _ in arrays]
        starts = [self.word(0, table=_ADDRESSES, further=slot) + start for slot, start, _, _ in fields]
        first, record = next(words), 1 + len(arrays)  # a loop has its number of tiles, and their steps

        def divide(loop: Node, state: list[Node]) -> list[Node]:
            extent, *steps = (self.word(first + at, further=loop * record) for at in range(record))
            index = state[0] % extent
            return [
                state[0] // extent,
                *(at + index * step for at, step in zip(state[1:], steps, strict=True)),
            ]

        thread, total = self.argument(_THREAD), self.argument(_THREADS)
        with self.loop(count * (thread + 1) // total, count * thread // total) as tile:
            _, *addresses = self.fold(rank, [tile, *starts], divide)
            across, down = self.word(first), self.word(first + record)
            yield Tile(
                (run - tile % across * run_block).minimum(run_block),
                (rows - tile // across % down * rows_block).minimum(rows_block),
                [
                    Cursor(lane, address, step if lane.step is VARIES else self.integer(lane.step), pitch)
                    for lane, address, (_, _, step, pitch) in zip(arrays, addresses, fields, strict=True)
                ],
            )

    def vectors(self, run: Node) -> Iterator[tuple[Node, Node | None]]:
        """Two loops: over the whole vectors, and over what is left."""
        with self.loop(whole := run & -self.lanes, step=self.lanes) as at:
            yield at, None
        with self.loop(run, whole, self.lanes) as at:
            yield at, run - at

    def summed(
        self, span: tuple[Operand, Node, int], sums: Sequence[Node], terms: Callable[[Node], Sequence[Node]],
        ahead: Callable[[Node], Node] | None = None,
    ) -> list[Node]:  # fmt: skip
        """`sums` plus the terms of each index in a range. `ahead` gives an address to prefetch meanwhile."""
        start, stop, step = self.integer(span[0]), *span[1:]
        loop = Loop(self, start < stop)
        index, *totals = map(loop.carry, [start, *sums])
        following = {total: total + term for total, term in zip(totals, terms(index), strict=True)}
        fetches = [self.node("prefetch", BOOL, ahead(index))] if ahead else []
        results = loop.close({index: index + step, **following}, index + step < stop, fetches)
        return [results[total] for total in totals]

    def run_sums(
        self, run: Node, zeros: Sequence[Node], terms: Callable[[Node, Node | None], Sequence[Node]],
        ahead: Callable[[Node], Node] | None = None,
    ) -> list[Node]:  # fmt: skip
        """Of the terms of all the lanes of a run."""

        def last(at: Node) -> list[Node]:
            return [(self.lane() < (run - at).astype(INT32)).where(term, 0) for term in terms(at, run - at)]

        whole = run & -self.lanes
        sums = self.summed((0, whole, self.lanes), zeros, lambda at: terms(at, None), ahead)
        return [each.sum_of_lanes() for each in self.summed((whole, run, self.lanes), sums, last)]

    def first(self, cursor: Cursor) -> Node:
        """The number at a cursor, in all lanes."""
        return self.load(cursor.address, bits_dtype(cursor.lane.dtype)).decoded(cursor.lane.dtype)

    def get(self, cursor: Cursor, at: Node, rest: Node | None) -> Node:
        (dtype, step), address = cursor.lane, cursor.address + at * cursor.step
        bits, lane = bits_dtype(dtype), self.lane().astype(INT64)
        if step == 0:
            return self.first(cursor)
        if rest is None and step is not VARIES:
            return self.read(address, bits, step).decoded(dtype)
        if rest is not None and step == dtype.itemsize:
            return self.read_first(address, bits, rest).decoded(dtype)
        return self.read(
            address + (lane if rest is None else lane.minimum(rest - 1)) * cursor.step, bits
        ).decoded(dtype)

    def put(self, cursor: Cursor, at: Node, rest: Node | None, *numbers: Node) -> None:
        """Several vectors are interleaved."""
        bits = [number.encoded(cursor.lane.dtype) for number in numbers]
        step = cursor.step if cursor.lane.step is VARIES else None
        self.write_lanes(cursor.address + at * cursor.step, *bits, count=rest, step=step)

    def compile(self) -> Compiled:
        expression, lanes = self.finish(), self.lanes
        run = on_words(lambda builder, *words: emit(builder, expression, words, lanes))

        def sweep(table: int, addresses: int, _: int, __: int, ___: int, thread: int, threads: int) -> None:
            run(table, addresses, _, __, ___, thread, threads)

        return compile_function(rename(sweep, expression, lanes), light=True)


def launcher(
    kernel: Compiled,
    buffers: Sequence[Buffer],
    dims: Sequence[LoopDim],
    blocks: tuple[int, int],
    numbers: Sequence[int],
    work: int,
    collapsed: int | None = None,
) -> Callable[[Addresses, int], None]:
    """`blocks` are a tile's extents along the first two loops. Along the loop that is `collapsed`, the last
    array has one element for each tile."""
    table = [*numbers, *[0] * (_MOST_NUMBERS - len(numbers))]
    records = []
    for at, (dim, block) in enumerate(zip(dims, (*blocks, *[1] * len(dims)), strict=False)):
        steps = [step * block for step in dim.steps]
        records.append(
            [ceil_div(dim.extent, block), *steps[:-1], (dim.steps if at == collapsed else steps)[-1]]
        )
    tiles = math.prod(record[0] for record in records)
    table += tiles, len(dims), dims[0].extent, blocks[0], dims[1].extent, blocks[1]
    for buffer, step, pitch in zip(buffers, dims[0].steps, dims[1].steps, strict=True):
        table += buffer.slot, buffer.start, step, pitch
    words = np.array([*table, *(word for record in records for word in record)], np.int64)
    launch = threads.launcher(kernel, words, 0, tiles, work)

    def run(addresses: Addresses, stream: int) -> None:
        held = array.array("q", addresses)
        launch(held.buffer_info()[0], 0, 0, stream)

    return run
