"""Computes integers in as few bits as their values need, since a vector then holds more of them."""

from typing import Any

import numpy as np

from numcol.jit.graph.bounds import Bounds, bounds_of, holds, hull, range_of
from numcol.jit.graph.nodes import BOOL, Graph, Node

_NARROW = [*map(np.dtype, ("u1", "i1", "u2", "i2", "i4"))]
_UFUNCS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "min": "minimum", "max": "maximum",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
_ORDERING = "<", "<=", "min", "max"


def _result_bounds(op: str, given: list[Bounds]) -> Bounds | None:
    if op in _UFUNCS:
        return bounds_of(_UFUNCS[op], given)
    return hull(*given) if op in ("select", "<", "<=", "==", "!=") else None


class Narrowing(Graph):
    """What it narrows, it widens again by a cast. The next operation looks through that, so it goes."""

    narrowest = 8  # bytes. Narrower than the image's pixels, masks would need converting

    def __init__(self) -> None:
        super().__init__()
        self._bounds: dict[Node, Bounds] = {}
        self._widened: dict[Node, Node] = {}  # from what

    def _bounds_of(self, node: Node) -> Bounds:
        """Of the value before it was widened: a negative one may have wrapped round since."""
        if node.known is not None:
            return int(node.known), int(node.known)
        node = self._widened.get(node, node)
        return self._bounds.get(node) or range_of(node.dtype)

    def node(self, op: str, dtype: np.dtype, *args: Node, detail: Any = None) -> Node:
        if op == "cast" and dtype.kind in "iu" and not args[0].is_float:
            return self._cast(args[0], dtype)
        own = args[-1].dtype if len(args) > 1 else BOOL
        if own.kind in "iu" and own.itemsize > self.narrowest and detail is None:
            given = [*map(self._bounds_of, args[-2:])]
            bounds = _result_bounds(op, given)
            if bounds and (op not in _ORDERING or holds(own, *given)):
                for kind in _NARROW:
                    if self.narrowest <= kind.itemsize < own.itemsize and holds(kind, bounds, *given):
                        narrow = [
                            *args[:-2],
                            *(self._widened.get(each, each).astype(kind) for each in args[-2:]),
                        ]
                        made = super().node(op, BOOL if dtype == BOOL else kind, *narrow)
                        if made not in narrow:
                            self._bounds.setdefault(made, bounds)
                        return made.astype(dtype)
        return super().node(op, dtype, *args, detail=detail)

    def _simplified(self, op: str, dtype: np.dtype, args: tuple[Node, ...]) -> Node | None:
        """`if condition: total += term` masks the term, which is quicker than choosing between two totals."""
        if (
            op == "select"
            and dtype.kind in "iu"
            and args[1].op in ("add", "or")
            and args[1].args[0] is args[2]
        ):
            term = Graph.node(self, "select", dtype, args[0], args[1].args[1], args[2].like(0))
            return Graph.node(self, args[1].op, dtype, args[2], term)
        return super()._simplified(op, dtype, args)

    def _cast(self, node: Node, dtype: np.dtype) -> Node:
        bounds = self._bounds_of(node)
        if holds(node.dtype, bounds):
            node = self._widened.get(node, node)
        made = node if node.dtype == dtype else super().node("cast", dtype, node)
        if made is not node and made.known is None:
            if node.dtype.itemsize < dtype.itemsize or node.dtype == BOOL:
                if node not in self._widened:
                    self._widened[made] = node
            elif node not in self._widened and holds(dtype, bounds):
                self._bounds[made] = bounds
        return made
