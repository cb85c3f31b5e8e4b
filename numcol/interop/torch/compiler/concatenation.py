"""Has kernels write straight into their channels of a concatenation."""

from typing import Any, NamedTuple

import torch

from numcol.core.window import Shape
from numcol.interop.torch.compiler import layouts, nodes
from numcol.interop.torch.compiler.lowering import IDENTITY
from numcol.interop.torch.compiler.nodes import Builder, Kernel, Node, aten, kernel_of, name_of, value_of
from numcol.ops.pointwise.operation import Pointwise, PointwiseSpec

_ALIGNMENT = 16  # bytes. Kernels are slower on channels that start anywhere else


class Share(NamedTuple):
    """Where a result lies in a concatenation, in elements."""

    whole: Node
    offset: int
    strides: Shape


def joined(*parts: Any) -> None:
    """The target of a concatenation whose parts are in place. A replay has its memory."""


def _claim(part: Node, whole: Node, share: Any) -> bool:
    """Gives the kernel that makes a part its `share` of the whole, if it can write there."""
    while nodes.is_rearrangement(part):
        if part.target is aten.permute.default:
            share = share.permute(nodes.inverse(part.args[1]))
        else:
            try:
                share = share.view(value_of(part.args[0]).shape)
            except RuntimeError:
                return False
        part = part.args[0]
    if not kernel_of(part) or "share" in part.meta:
        return False
    part.meta["share"] = Share(whole, share.storage_offset(), share.stride())
    return True


def _join(node: Node) -> None:
    value, parts = value_of(node), list(node.args[0])
    whole = torch.empty_strided(value.shape, layouts.innermost(value.shape, 1), device="meta")
    for at, share in enumerate(whole.split([value_of(part).shape[1] for part in parts], 1)):
        if not _claim(part := parts[at], node, share):
            after = part.next  # so that the copy is there for an earlier concatenation too
            while after.op == "placeholder":
                after = after.next
            parts[at] = Builder(after).kernel(
                Kernel(Pointwise, PointwiseSpec(IDENTITY)), (part,), value_of(part)
            )
            _claim(parts[at], node, share)
    node.target, node.args, node.kwargs = joined, tuple(parts), {}


def _join_within(node: Node, whole: Node) -> None:
    node.target, node.args, node.kwargs = joined, whole.args[: len(node.args[0])], {}
    node.meta["share"] = Share(whole, 0, layouts.innermost(value_of(whole).shape, 1))


def _joins_channels(node: Node, device: Any) -> bool:
    if name_of(node) != "cat" or nodes.is_constant(node) or not nodes.is_served(node, device):
        return False
    (parts, *axis), value = node.args, value_of(node)
    if len(value.shape) < 3 or not axis or axis[0] % len(value.shape) != 1:
        return False
    return all(
        nodes.is_served(part, device)
        and value_of(part).dtype == value.dtype
        and not value_of(part).shape[1] * value.dtype.itemsize % _ALIGNMENT
        for part in parts
    )


def join_in_place(graph: Any, device: Any) -> None:
    """One that only begins a later one, as in a DenseNet, is a slice of that."""
    wholes: dict[tuple[Node, ...], Node] = {}  # by their first parts
    for node in reversed(list(graph.nodes)):
        if not _joins_channels(node, device):
            continue
        if (parts := tuple(node.args[0])) in wholes:
            _join_within(node, wholes[parts])
        else:
            wholes |= {parts[:count]: node for count in range(1, len(parts) + 1)}
            _join(node)
