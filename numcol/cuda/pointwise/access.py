"""How a thread finds its elements in strided arrays, and moves neighbouring ones together."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64
from numcol.cuda.runtime.launch import CHUNK, Launch, Variant
from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import BlockGraph, divide
from numcol.jit import tables
from numcol.jit.graph.nodes import UINT32, Node
from numcol.ops.algorithm import address_count, address_place
from numcol.ops.pointwise.plan import Buffer
from numcol.ops.program import FIRST_OPERAND

Index = Sequence[Node]  # an int32 for each loop


class Access(NamedTuple):
    """What is compiled in of an array."""

    slot: int
    dtype: np.dtype
    moves: tuple[bool, ...]  # along each loop
    width: int  # elements of one load or store


def access_of(buffer: Buffer, at: int, dims: Sequence[LoopDim], owned: Sequence[tuple[int, int]]) -> Access:
    """A thread has `owned` neighbours along some loops, as (loop, number), and takes them in that order."""
    steps, run = [dim.steps[at] for dim in dims], buffer.dtype.itemsize
    jumps = [step * (dim.extent > 1) for step, dim in zip(steps, dims, strict=True)]
    for loop, count in owned:
        if count > 1 and steps[loop] != run:
            break
        run *= count
        jumps[loop] *= count * (dims[loop].extent > count)
    width = math.gcd(CHUNK, buffer.alignment, buffer.start, run, *jumps) // buffer.dtype.itemsize
    return Access(buffer.slot, buffer.dtype, tuple(map(bool, steps)), max(width, 1))


def first_record(accesses: Sequence[Access]) -> int:
    return address_count(sum(each.slot >= FIRST_OPERAND for each in accesses))


def words_of(buffers: Sequence[Buffer], dims: Sequence[LoopDim]) -> list[Any]:
    """Of a `Cursor` for each."""
    return [(buffer.start, [dim.steps[at] for dim in dims]) for at, buffer in enumerate(buffers)]


def launch(module: str, form: Any, blocks: int, threads: int, shared: int, records: list[Any]) -> Launch:
    first = first_record(form.accesses)
    words = list(tables.flatten(records))
    return Launch(
        Variant(module, (form,), first + len(words)), blocks, threads, shared, words, first_record=first
    )


def unravelled(flat: Node, divisors: Sequence[Any]) -> list[Node]:
    """Innermost first. The outermost loop needs no divisor."""
    digits = []
    for divisor in divisors:
        flat, digit = divide(flat, divisor)
        digits.append(digit)
    return [*digits, flat]


class Cursor:
    """An array in a graph. It takes its words from the table."""

    def __init__(self, graph: BlockGraph, access: Access) -> None:
        self.graph, self.access = graph, access
        self.start = graph.word(address_place(access.slot)) + graph.record(np.int64)
        self.steps = [graph.record(np.int64) for _ in access.moves]

    def at(self, index: Index, last: Sequence[int] = ()) -> Node:
        """The `last` loops are added last, so that a thread's addresses share the rest."""
        address = self.start
        for loop in sorted(range(len(index)), key=last.__contains__):
            if self.access.moves[loop]:
                address += index[loop].view(UINT32).astype(INT64) * self.steps[loop]
        return address

    def read(self, addresses: Sequence[Node]) -> list[Node]:
        """Each access starts at one of them, and serves for as many as it is wide."""
        dtype, width = self.access.dtype, self.access.width
        target = FLOAT64 if dtype == FLOAT64 else FLOAT32
        return [
            number
            for address in addresses[::width]
            for number in elements.numbers(self.graph, address, dtype, width, target)
        ]

    def write(self, addresses: Sequence[Node], numbers: Sequence[Node], wanted: Sequence[Node]) -> None:
        for at in range(0, len(numbers), width := self.access.width):
            words = elements.encoded(numbers[at : at + width], self.access.dtype)
            self.graph.write(addresses[at], *words, wanted=wanted[at])
