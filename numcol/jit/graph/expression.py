"""A finished graph: the nodes that some roots need, in an order in which they can be computed."""

import collections
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from numcol.jit.graph.nodes import Graph, Loop, Node


def _needs(node: Node) -> Sequence[Node]:
    if node.op == "variable":
        return node.detail.starts[node], node.detail.following[node]
    if node.op == "result":
        loop, variable = node.detail
        return variable, loop.again, *loop.stores, *loop.guard
    return node.args


class Expression:
    """Those that compute the same are equal, and so share a kernel. The repr is a digest."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots, found, pending = list(roots), set(roots), list(roots)
        while pending:
            fresh = set(_needs(pending.pop())) - found
            found |= fresh
            pending += fresh
        self.nodes = sorted(found, key=lambda node: node.serial)
        self.variables: dict[Loop, list[Node]] = collections.defaultdict(list)
        self.bodies: dict[Loop | None, list[Node]] = collections.defaultdict(list)  # None is outside all
        for node in self.nodes:
            if node.op == "variable":
                self.variables[node.detail].append(node)
            else:
                self.bodies[max(node.loops, key=lambda loop: loop.serial) if node.loops else None].append(
                    node
                )

    @functools.cached_property
    def _digest(self) -> str:
        places = {node: place for place, node in enumerate(self.nodes)}

        def detail(node: Node) -> Any:
            if node.op in ("variable", "result"):  # a loop is known by its first variable
                return places[self.variables[node.detail if node.op == "variable" else node.detail[0]][0]]
            return node.detail.tobytes() if node.op == "constant" else node.detail

        listing = [(n.op, n.dtype.str, detail(n), *map(places.get, _needs(n))) for n in self.nodes]
        return hashlib.sha256(repr([listing, *map(places.get, self.roots)]).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._digest == other._digest

    def varying(self) -> set[Node]:
        """The nodes whose value may differ between a vector's lanes. The others are *uniform*."""
        found = {
            node
            for node in self.nodes
            if node.op in ("lane", "load lanes") or (node.op == "load" and node.detail[2])
        }
        before = 0
        while before < len(found):
            before = len(found)
            for node in self.nodes:
                sources = node.detail[1:] if node.op == "result" else _needs(node)
                if node.op not in ("across", "count lanes", "sum lanes") and not found.isdisjoint(sources):
                    found.add(node)
        return found

    def replayed(self, graph: Graph, leaf: Callable[[str, Any, list[Node]], Node]) -> list[Node]:
        """Its roots in another graph, where `leaf(name, detail, arguments)` stands for each "leaf" node."""
        new: dict[Node, Node] = {}
        loops = {old: Loop(graph) for old in sorted(self.variables, key=lambda loop: loop.serial)}
        results: dict[Loop, dict[Node, Node]] = {}
        for node in self.nodes:
            args = [new[arg] for arg in node.args]
            if node.op == "constant":
                new[node] = graph.constant(node.detail, node.dtype)
            elif node.op == "leaf":
                new[node] = leaf(node.detail[0], node.detail[1], args)
            elif node.op == "variable":
                new[node] = loops[node.detail].carry(new[node.detail.starts[node]])
            elif node.op == "result":
                old, variable = node.detail
                if old not in results:
                    loops[old].guard = tuple(map(new.__getitem__, old.guard))
                    following = {new[each]: new[old.following[each]] for each in self.variables[old]}
                    results[old] = loops[old].close(
                        following, new[old.again], [*map(new.__getitem__, old.stores)]
                    )
                new[node] = results[old][new[variable]]
            else:
                new[node] = graph.node(node.op, node.dtype, *args, detail=node.detail)
        return [new[root] for root in self.roots]
