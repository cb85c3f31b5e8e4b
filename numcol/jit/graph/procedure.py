"""A graph that is written as statements, for the CPU's vectors: its loads and stores stay in their loops."""

import contextlib
from collections.abc import Iterator

import numpy as np

from numcol.core.dtypes import INT64
from numcol.jit import host
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.narrowing import Narrowing
from numcol.jit.graph.nodes import BOOL, Loop, Node, Operand


class Procedure(Narrowing):
    """Equal reads within one loop's body are one read, even if a write comes between them."""

    for_vectors = True

    def __init__(self) -> None:
        super().__init__()
        self._statements: list[Node] = []
        self._following: dict[Node, Node] = {}
        self._index = self.integer(0)  # of the innermost open loop: what depends on it cannot be hoisted

    def integer(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else self.constant(value, INT64)

    @contextlib.contextmanager
    def loop(self, stop: Operand, start: Operand = 0, step: int = 1) -> Iterator[Node]:
        """Over `range(start, stop, step)`, which may be empty."""
        outside, stop, start = (
            (self._statements, self._following, self._index),
            *map(self.integer, (stop, start)),
        )
        loop = Loop(self, start < stop if step > 0 else start > stop)
        index = loop.carry(start)
        self._statements, self._following, self._index = [], {index: index + step}, index
        yield index
        again = index + step < stop if step > 0 else index + step > stop
        done = loop.close(self._following, again, self._statements)[index]
        self._statements, self._following, self._index = outside
        done.loops |= self._index.loops
        self._statements.append(done)

    @contextlib.contextmanager
    def blocks(self, stop: Operand, length: int) -> Iterator[Node]:
        """Over the starts of blocks. The last moves back to end at `stop`, unless it is the only one."""
        with self.loop(stop, step=length) as start:
            yield start.minimum((self.integer(stop) - length).maximum(0)) if length > 1 else start

    def when(self, condition: Node) -> contextlib.AbstractContextManager[Node]:
        return self.loop(condition.astype(INT64))

    def carry(self, start: Node) -> Node:
        """A variable of the innermost loop. `start` must come from outside it."""
        variable: Node = self._index.detail.carry(start)
        return variable

    def advance(self, variable: Node, following: Node) -> None:
        self._following[variable] = following

    def read(self, address: Node, dtype: np.dtype, lane_step: int = 0) -> Node:
        return self.node("load", dtype, address, self._index, detail=(False, 1, lane_step))

    def read_first(self, address: Node, dtype: np.dtype, count: Node) -> Node:
        """Of neighbouring elements, only so many are touched."""
        return self.node("load lanes", dtype, address, count, self._index)

    def write(self, address: Node, value: Node, wanted: Node | None = None) -> None:
        """One number, which is the same in all lanes."""
        self._add(self.store(address, value, wanted=wanted))

    def write_lanes(
        self, address: Node, *values: Node, count: Node | None = None, step: Node | None = None
    ) -> None:
        """The first `count` lanes, or all: `step` bytes apart, or densely. Several values are interleaved."""
        given = [self.integer(0) if each is None else each for each in (count, step)]
        self._add(
            self.node("store lanes", BOOL, address, *given, *values, detail=(count is None, step is None))
        )

    def prefetch(self, address: Node, size: int) -> None:
        for offset in range(0, size, host.LINE):
            self._add(self.node("prefetch", BOOL, address + offset))

    def _add(self, store: Node) -> None:
        statement = Node(
            self, store.op, store.dtype, store.args, store.detail
        )  # an equal one is another write
        statement.loops |= self._index.loops
        self._statements.append(statement)

    def finish(self) -> Expression:
        """Of the statements since the last call."""
        statements, self._statements = self._statements, []
        return Expression(statements)
