"""How a thread finds its elements in strided arrays, and moves neighbouring ones together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT32, FLOAT64, INT64
from numcol.cuda.pointwise.access import Access
from numcol.cuda.separable import elements
from numcol.cuda.separable.block_graph import BlockGraph, divide
from numcol.jit.graph.nodes import UINT32, Node
from numcol.ops.algorithm import address_place

Index = Sequence[Node]  # an int32 for each loop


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
