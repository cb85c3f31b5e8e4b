"""Unroll-and-jam: several windows of a thread go through their function's loops together.

Loops along the row are unrolled as well. Neighbouring windows then read the same taps in the same turn,
and the graph loads and converts each only once.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from numcol.cuda.windows.kernel_graph import KernelGraph, Place, ThreadWindow
from numcol.jit.arithmetic import working
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.nodes import BOOL, INT32, Loop, Node

Copies = list[Node]  # of a node, for each window


class _AnyWindow(ThreadWindow):
    """What differs between windows is a leaf that depends on the lane."""

    def __init__(self, graph: KernelGraph) -> None:
        lane = graph.lane()
        index = [graph.node("leaf", INT32, lane, detail=("index", at)) for at in range(len(graph.plan.axes))]
        super().__init__(graph, index, graph.node("leaf", BOOL, lane, detail=("live", 0)))

    def tap(self, source: int, index: Place) -> Node:
        graph, dtype = self.graph, self.graph.plan.sources[source].dtype
        return graph.node("leaf", working(dtype), graph.lane(), *index, detail=("tap", source))


class Function:
    """A plan's function of one window."""

    def __init__(self, graph: KernelGraph) -> None:
        ((bits, fault),) = graph.plan.function.build([_AnyWindow(graph)])
        self.graph, self.expression = graph, Expression([bits] if fault is None else [bits, fault])
        self.size = 1 + sum(node.known is None for node in self.expression.nodes)
        self.has_loops = bool(self.expression.variables)

    def jammed(self, windows: Sequence[Any], most_nodes: int) -> list[tuple[Node, Node | None]]:
        """As `WindowFunction.build`. It unrolls while the graph stays within `most_nodes`."""
        jam = _Jam(self.graph, self.expression, windows, most_nodes // len(windows) - self.size)
        jam.run(None)
        bits, *faults = map(jam.values.__getitem__, self.expression.roots)
        return list(zip(bits, faults[0] if faults else [None] * len(bits), strict=True))


class _Jam:
    def __init__(self, graph: KernelGraph, expression: Expression, windows: Sequence[Any], room: int) -> None:
        self.graph, self.expression, self.windows, self.room = graph, expression, windows, room
        self.varying = expression.varying()
        self.values: dict[Node, Copies] = {}

    def run(self, scope: Loop | None) -> None:
        results: dict[Node, Copies] = {}
        for node in self.expression.bodies[scope]:
            if node.op == "result":
                loop, variable = node.detail
                if variable not in results:
                    results |= self._unrolled(loop) or self._rolled(loop)
                self.values[node] = results[variable]
            elif node.op == "across":
                self.values[node] = [self._largest(self.values[node.args[0]])] * len(self.windows)
            else:
                self.values[node] = [self._copy(node, at) for at in range(len(self.windows))]

    @staticmethod
    def _largest(copies: Copies) -> Node:
        return functools.reduce(
            operator.or_ if copies[0].dtype == BOOL else Node.maximum, dict.fromkeys(copies)
        )

    def _copy(self, node: Node, at: int) -> Node:
        args, window = [self.values[arg][at] for arg in node.args], self.windows[at]
        if node.op != "leaf":
            return self.graph.node(node.op, node.dtype, *args, detail=node.detail) if args else node
        name, which = node.detail
        found: Node = (
            window.tap(which, args[1:])
            if name == "tap"
            else window.index[which]
            if name == "index"
            else window.live
        )
        return found

    def _unrolled(self, loop: Loop) -> dict[Node, Copies]:
        """Nothing, unless it is an innermost loop along the row that is known to end soon."""
        body, variables = self.expression.bodies[loop], self.expression.variables[loop]
        column, following = 1 + self.graph.plan.axes[-1].spatial, loop.starts
        columns = [node.args[column] for node in body if node.op == "leaf" and column < len(node.args)]
        if any(node.op == "result" for node in body) or not any(loop in each.loops for each in columns):
            return {}
        for turns in range(self.room // len(body)):
            self.values |= {each: self.values[following[each]] for each in variables}
            self.run(loop)
            following, again = loop.following, self.values[loop.again][0].known
            if again is None:
                break
            if not again:
                self.room -= turns * len(body)
                return {each: self.values[following[each]] for each in variables}
        return {}

    def _rolled(self, old: Loop) -> dict[Node, Copies]:
        loop, variables, count = Loop(self.graph), self.expression.variables[old], len(self.windows)
        for each in variables:
            starts = self.values[old.starts[each]]
            self.values[each] = (
                [*map(loop.carry, starts)] if each in self.varying else [loop.carry(starts[0])] * count
            )
        self.run(old)
        following = {
            copy: value
            for each in variables
            for copy, value in zip(self.values[each], self.values[old.following[each]], strict=True)
        }
        last = loop.close(following, self.values[old.again][0])
        return {each: [last[copy] for copy in self.values[each]] for each in variables}
