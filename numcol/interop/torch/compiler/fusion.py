"""Makes each chain of pointwise operators one formula: an epilogue, or failing that a kernel of its own.

A chain grows backwards from its last operator, over whatever nothing else reads. It may cross reshapes and
permutations. The kernel then keeps its shape, the operands are viewed in that, and the views follow it.
"""

import heapq
from typing import Any

import torch

from numcol.interop.torch.compiler import nodes, pointwise
from numcol.interop.torch.compiler.folding import own_floats
from numcol.interop.torch.compiler.nodes import Builder, Kernel, Node, Value, aten, kernel_of, value_of
from numcol.interop.torch.compiler.pointwise import Term
from numcol.ops.conv.operation import Conv, Transpose
from numcol.ops.normalize.operation import Normalize
from numcol.ops.pointwise.operation import Pointwise, PointwiseSpec

Path = tuple[Node, ...]  # the views between a node and the end of its chain
_FORMULA_FIELDS = {Conv: "epilogue", Transpose: "epilogue", Normalize: "formula"}
_MOST_OPERANDS, _MOST_MEMBERS = 4, 40  # when the chain takes its last member, which may bring three more


def _is_open(node: Node) -> bool:
    return bool(kernel_of(node)) and kernel_of(node).kind in _FORMULA_FIELDS and "fused" not in node.meta


class _Chain:
    def __init__(self, last: Node, places: dict[Node, int], device: Any) -> None:
        self.last, self.device = last, device
        self.paths: dict[Node, Path] = {last: ()}  # of its members
        self.anchor: Node | None = None  # the kernel whose epilogue it becomes
        seen, operands = set(last.all_input_nodes), 0
        waiting = sorted((-places[each], each) for each in seen)
        while waiting:  # the latest first, so all of a node's readers have been decided
            _, node = heapq.heappop(waiting)
            if not self._takes(node, operands + len(waiting)):
                operands += 1
            elif node is not self.anchor:
                for each in set(node.all_input_nodes) - seen:
                    seen.add(each)
                    heapq.heappush(waiting, (-places[each], each))

    def _path_through(self, user: Node) -> Path:
        return (user, *self.paths[user]) if nodes.is_rearrangement(user) else self.paths[user]

    def _takes(self, node: Node, operands: int) -> bool:
        if nodes.is_constant(node) or not all(user in self.paths for user in node.users):
            return False
        paths, value = {*map(self._path_through, node.users)}, value_of(node)
        is_whole = all(
            nodes.is_rearrangement(user) or value_of(user).shape == value.shape for user in node.users
        )
        if len(paths) > 1 or not is_whole or self.anchor in node.users:
            return False
        if _is_open(node) and self.anchor is None:
            self.anchor = node
        elif not (value.dtype == torch.bool or nodes.is_rearrangement(node)):
            has_room = operands <= _MOST_OPERANDS and len(self.paths) < _MOST_MEMBERS
            if (
                not has_room
                or not pointwise.is_pointwise(node, self.device)
                or pointwise.rounds_on_purpose(node)
            ):
                return False
        self.paths[node] = paths.pop()
        return True

    def _operand(self, node: Node, shape: tuple[int, ...], path: Path) -> Node:
        """Viewed in the kernel's shape. `shape` and `path` are those of its reader."""
        build, back = Builder(self.last), self.paths[self.anchor] if self.anchor else ()
        if nodes.is_constant(node):
            node = build.call(own_floats, (node,), value_of(node)._replace(dtype=torch.float32))
        while path and back and path[-1] is back[-1]:
            path, back = path[:-1], back[:-1]
        if path or back:
            node = _viewed(build, build.expand(node, shape), path)
        for view in reversed(back):
            if view.target is aten.permute.default:
                node = build.permute(node, nodes.inverse(view.args[1]))
            else:
                node = build.reshape(node, value_of(view.args[0]).shape)
        return node

    def fuse(self) -> None:
        terms: dict[Any, Term] = {self.anchor: Term()} if self.anchor else {}
        inputs, operands = list(terms.values()), []

        def term_of(node: Node, user: Node) -> Term:
            key = node if node in self.paths else (node, self._path_through(user))
            if key in terms:
                return terms[key]
            if node not in self.paths:
                shape = value_of(node if nodes.is_rearrangement(user) else user).shape
                operands.append(self._operand(node, shape, key[1]))
                inputs.append(term := Term())
            elif nodes.is_rearrangement(node):
                term = term_of(node.args[0], node)
            else:
                term = pointwise.term_of(node, lambda each: term_of(each, node))
            return terms.setdefault(key, term)

        result, build = term_of(self.last, self.last), Builder(self.last)
        formula, value = pointwise.formula_of(inputs, result), value_of(self.last)
        if self.anchor is None:
            fused = build.kernel(Kernel(Pointwise, PointwiseSpec(formula)), operands, value)
        else:
            kernel = kernel_of(self.anchor)
            if formula.steps:
                kernel = kernel._replace(spec=kernel.spec._replace(**{_FORMULA_FIELDS[kernel.kind]: formula}))
            value = Value(value_of(self.anchor).shape, value.dtype, value.device)
            fused = build.kernel(kernel, (*self.anchor.args, *operands), value)
            fused.meta["fused"] = True
            fused = _viewed(build, fused, self.paths[self.anchor])
        self.last.replace_all_uses_with(fused)
        for node in self.paths:
            node.graph.erase_node(node)


def _viewed(build: Builder, node: Node, path: Path) -> Node:
    for view in path:
        node = (build.permute if view.target is aten.permute.default else build.reshape)(node, view.args[1])
    return node


def fuse(graph: Any, device: Any) -> None:
    places, taken = {node: place for place, node in enumerate(graph.nodes)}, set[Node]()
    for node in reversed(places):
        if node not in taken and pointwise.is_pointwise(node, device):
            chain = _Chain(node, places, device)
            taken.update(chain.paths)
            chain.fuse()
    nodes.remove_unused(graph)
