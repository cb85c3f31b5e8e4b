"""A monoid over a run of overlapping windows, in three steps for each (van Herk; Gil and Werman).

Windows that have a *core* of elements in common get the suffix of what comes before it, then it, and the
prefix of what comes after. Nothing is subtracted, so a NaN leaves no trace outside its own windows.
"""

import functools
from collections.abc import Callable

from numcol.cuda.windows.kernel_graph import KernelGraph
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import Node
from numcol.ops.windows.monoids import Monoid

Element = Callable[[Node | int], State]
_UNROLLED = 16


def longest_chain(elements: int) -> int:
    """Of additions one after the other, in a window of so many."""
    return min(elements, 3 * _UNROLLED + elements // _UNROLLED)


def total(graph: KernelGraph, monoid: Monoid, element: Element, span: range) -> State:
    """Of some neighbouring elements. Many are taken in a loop, several at a time."""

    def several(start: Node | int, count: int) -> State:
        return functools.reduce(monoid.combine, [element(start + at) for at in range(count)])

    turns, rest = divmod(len(span) - 1, _UNROLLED)
    if turns < 2:
        return several(span.start, len(span))
    first, each = several(span.start, rest + 1), element(span.start)[0]
    count, *fields = graph.fold(
        graph.given(("turns", turns), turns),  # or the compiler unrolls it, and runs out of registers
        first,
        lambda turn, state: monoid.combine(state, several(turn * _UNROLLED + span[rest + 1], _UNROLLED)),
    )
    return count if each.known is None else each * len(span), *fields


def slid(
    monoid: Monoid, element: Element, core: Callable[[range], State], kernel: int, stride: int, windows: int
) -> list[State]:
    """Each window's state. `core` gives that of a range of elements."""
    found, group = [], (kernel - 1) // stride + 1
    for first in range(0, windows, group):
        start, before = first * stride, (min(group, windows - first) - 1) * stride
        suffixes = [core(range(start + before, start + kernel))]
        for at in reversed(range(start, start + before)):
            suffixes.append(monoid.combine(element(at), suffixes[-1]))
        found.append(suffixes.pop())
        prefix = None
        for at in range(1, before + 1):
            following, suffix = element(start + kernel + at - 1), suffixes.pop()
            prefix = following if prefix is None else monoid.combine(prefix, following)
            if at % stride == 0:
                found.append(monoid.combine(suffix, prefix))
    return found
