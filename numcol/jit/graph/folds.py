"""Loops over a box of indices, in row-major order. Small boxes and short rows are unrolled."""

import functools
import math
from collections.abc import Callable, Sequence

from numcol.jit.graph.nodes import INT32, Graph, Node

Index = tuple[Node, ...]  # int32s
State = Sequence[Node]
MOST_UNROLLED, _LONGEST_UNROLLED_ROW = 81, 16


def _unrolls(shape: Sequence[int], axis: int) -> bool:
    return math.prod(shape) <= MOST_UNROLLED or math.prod(shape[axis:]) <= _LONGEST_UNROLLED_ROW


def _along(graph: Graph, length: int, unrolls: bool, start: State, step: Callable[..., State]) -> State:
    if not unrolls:
        return graph.fold(graph.constant(length, INT32), start, step)
    return functools.reduce(lambda state, at: step(graph.constant(at, INT32), state), range(length), start)


def scanned(graph: Graph, shape: Sequence[int], start: State, step: Callable[[State, Index], State]) -> State:
    """`state = step(state, index)`, for one index after the other."""

    def inside(index: Index, state: State) -> State:
        if (axis := len(index)) == len(shape):
            return step(state, index)
        return _along(
            graph, shape[axis], _unrolls(shape, axis), state, lambda at, now: inside((*index, at), now)
        )

    return inside((), start)


def reduced(
    graph: Graph,
    shape: Sequence[int],
    element: Callable[[Index], State],
    combine: Callable[[State, State], State],
    identity: State,
) -> State:
    """Combines each row, and then the rows: sums round less, and neighbouring windows share their rows."""

    def inside(index: Index) -> State:
        if (axis := len(index)) == len(shape):
            return element(index)
        if _unrolls(shape, axis):
            return functools.reduce(
                combine, (inside((*index, graph.constant(at, INT32))) for at in range(shape[axis]))
            )
        return _along(
            graph, shape[axis], False, identity, lambda at, total: combine(total, inside((*index, at)))
        )

    return inside(())


def flat_index(graph: Graph, shape: Sequence[int], index: Index) -> Node:
    flat = graph.constant(0, INT32)
    for length, at in zip(shape, index, strict=True):
        flat = flat * length + at
    return flat


def unravelled(shape: Sequence[int], flat: Node) -> Index:
    places = [flat // math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return tuple(
        place % length if axis else place
        for axis, (place, length) in enumerate(zip(places, shape, strict=True))
    )
