"""What the passes know of a graph's nodes, and how they add others."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from numcol.core.window import Shape
from numcol.ops.operation import Operation

Node = Any  # of `torch.fx`
aten = torch.ops.aten
FLOATS = torch.float32, torch.float16, torch.bfloat16


class Value(NamedTuple):
    """The tensor that a node makes."""

    shape: Shape
    dtype: Any
    device: Any
    strides: Shape = ()  # those that eager PyTorch gives it, which a replay need not

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Kernel(NamedTuple):
    """A call of one of numcol's operations on a node's arguments."""

    kind: type[Operation]
    spec: Any
    channel_axis: int | None = None  # innermost in the result's memory. Without one, it follows an input


def run_kernel(*inputs: Any) -> None:
    """The target of the nodes that have a `Kernel`. A replay binds a program in its place."""


def value_of(node: Node) -> Any:
    """None for a tuple, and for an argument that is no node."""
    return node.meta.get("value") if isinstance(node, torch.fx.Node) else None


def kernel_of(node: Node) -> Any:
    return node.meta.get("kernel")


def is_constant(node: Node) -> bool:
    """Whether it depends on nothing but the weights."""
    return not isinstance(node, torch.fx.Node) or node.meta.get("constant", False)


def is_needed(node: Node) -> bool:
    """By a replay. An unread input is not, nor a constant from which others are only made."""
    return bool(node.meta.get("needed", True))


def name_of(node: Node) -> str:
    """Of one of PyTorch's own operators, without its overload. Any other node has none."""
    return node.target.overloadpacket.__name__ if getattr(node.target, "namespace", "") == "aten" else ""


def has_tag(node: Node, tag: Any) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or name_of(node) == "_unsafe_view"


def is_rearrangement(node: Node) -> bool:
    """A view with each element once. `lowering` leaves only these two."""
    return node.target in (aten.reshape.default, aten.permute.default)


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def output_of(graph: Any) -> Node:
    return next(iter(reversed(graph.nodes)))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_served(node: Node, device: Any) -> bool:
    """Whether numcol's kernels can read or write its tensor."""
    value = value_of(node)
    return bool(value and value.dtype in FLOATS and value.device == device and value.size)


class Builder:
    """Adds nodes before a given one."""

    def __init__(self, before: Node) -> None:
        self._before = before

    def call(self, target: Callable[..., Any], arguments: Sequence[Any], value: Value) -> Node:
        with self._before.graph.inserting_before(self._before):
            node = self._before.graph.call_function(target, tuple(arguments))
        node.meta |= {"value": value, "constant": all(map(is_constant, node.all_input_nodes))}
        return node

    def kernel(self, kernel: Kernel, inputs: Sequence[Any], value: Value) -> Node:
        node = self.call(run_kernel, inputs, value)
        node.meta |= {"kernel": kernel, "constant": False}
        return node

    def _view(self, target: Any, node: Node, argument: Sequence[int], shape: Sequence[int]) -> Node:
        return self.call(target, (node, list(argument)), Value(tuple(shape), *value_of(node)[1:3]))

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        same = value_of(node).shape == tuple(shape)
        return node if same else self._view(aten.reshape.default, node, shape, shape)

    def expand(self, node: Node, shape: Sequence[int]) -> Node:
        same = value_of(node).shape == tuple(shape)
        return node if same else self._view(aten.expand.default, node, shape, shape)

    def permute(self, node: Node, axes: Sequence[int]) -> Node:
        if list(axes) == sorted(axes):
            return node
        return self._view(aten.permute.default, node, axes, [value_of(node).shape[axis] for axis in axes])

    def channels_last(self, node: Node) -> Node:
        return self.permute(node, [0, *range(2, len(value_of(node).shape)), 1])

    def channels_first(self, node: Node) -> Node:
        last = len(value_of(node).shape) - 1
        return self.permute(node, [0, last, *range(1, last)])


def replace(node: Node, other: Node) -> None:
    node.replace_all_uses_with(other)
    node.graph.erase_node(node)


def is_random(node: Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def is_pure(node: Node) -> bool:
    """Whether its result follows from its arguments, and it does nothing else."""
    return not is_random(node) and getattr(node.target, "namespace", "aten") == "aten"


def key_of(target: Any, arguments: Any) -> Any:
    """Equal for equal calls. Text tells 1 from 1.0, and an address one tensor from another."""

    def identity(each: Any) -> Any:
        return each if isinstance(each, int | float | str | torch.dtype | torch.device) else [id(each)]

    return target, repr(torch.fx.node.map_aggregate(arguments, identity))


def merge_equals(graph: Any) -> None:
    known: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and is_pure(node):
            first = known.setdefault(key_of(node.target, (node.args, node.kwargs)), node)
            if first is not node:
                replace(node, first)


def remove_unused(graph: Any) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and is_pure(node):
            graph.erase_node(node)
