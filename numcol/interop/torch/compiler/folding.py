"""Folds the scales and shifts of a convolution's channels, such as batch norm's, into its weight and bias."""

import math
from typing import Any

import torch

from numcol.interop.torch.compiler import nodes, pointwise
from numcol.interop.torch.compiler.nodes import Builder, Node, Value, aten, kernel_of, name_of, value_of
from numcol.ops.conv.base import Convolution
from numcol.ops.conv.operation import Transpose


def _of_filters(operand: Any, like: Any, filters: int) -> Any:
    return torch.as_tensor(operand, dtype=torch.float32, device=like.device).reshape(-1).expand(filters)


def _scaled_weight(weight: Any, scale: Any, groups: int | None) -> Any:
    """With `groups`, of a transposed convolution, whose weight has the result's channels second."""
    taps = (1,) * (weight.ndim - 2)
    if groups is None:
        return weight * _of_filters(scale, weight, len(weight)).view(-1, 1, *taps)
    scale = _of_filters(scale, weight, groups * weight.shape[1]).view(groups, 1, -1, *taps)
    return (weight.unflatten(0, (groups, -1)) * scale).flatten(0, 1)


def _scaled_bias(bias: Any, scale: Any) -> Any:
    return bias * _of_filters(scale, bias, len(bias))


def _shifted_bias(bias: Any, shift: Any, filters: int) -> Any:
    return _of_filters(shift, shift, filters) + (0 if bias is None else bias)


def _channels_last(weight: Any, dtype: Any) -> Any:
    """A copy, in the order that the kernels read with the least packing."""
    return weight.movedim(1, -1).to(dtype, memory_format=torch.contiguous_format, copy=True).movedim(-1, 1)


def own_floats(tensor: Any) -> Any:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _axis_after(view: Node, axis: int) -> int | None:
    if view.target is aten.permute.default:
        return int(view.args[1].index(axis))
    before, after = value_of(view.args[0]).shape, value_of(view).shape
    place = before[axis], math.prod(before[:axis])
    return next((at for at, size in enumerate(after) if (size, math.prod(after[:at])) == place), None)


def _follower(node: Node, device: Any) -> tuple[Node, Node, Any] | None:
    """The sum or product that alone reads it, the view that it reads, and a constant for each channel."""
    axis: int | None = 1
    while (user := nodes.only_user(node)) and nodes.is_rearrangement(user) and axis is not None:
        node, axis = user, _axis_after(user, axis)
    if (
        user is None
        or axis is None
        or name_of(user) not in ("mul", "add")
        or user.kwargs
        or len(user.args) > 2
    ):
        return None
    operand, value = user.args[user.args[0] is node], value_of(node)
    if (
        not (pointwise.is_pointwise(user, device) and nodes.is_constant(operand))
        or value_of(user)[:2] != value[:2]
    ):
        return None
    shape = value_of(operand).shape if value_of(operand) else ()
    spread = [at for at, size in enumerate(shape, len(value.shape) - len(shape)) if size > 1]
    return (user, node, operand) if spread in ([], [axis]) else None


def _fold(node: Node, device: Any) -> None:
    (image, weight, bias), kernel, result = node.args, kernel_of(node), value_of(node)
    groups = kernel.spec.options.groups if kernel.kind is Transpose else None
    of_filters, build = Value(result.shape[1:2], torch.float32, device), Builder(node)
    while found := _follower(node, device):
        user, view, operand = found
        if name_of(user) == "add" and value_of(operand):
            _hoist(operand, node)
            bias = build.call(_shifted_bias, (bias, operand, *of_filters.shape), of_filters)
        # In float16 any other factor could take the weights out of range.
        elif name_of(user) == "mul" and (result.dtype != torch.float16 or "normalizes" in user.meta):
            _hoist(operand, node)
            weight = build.call(_scaled_weight, (weight, operand, groups), value_of(weight))
            bias = bias and build.call(_scaled_bias, (bias, operand), of_filters)
        else:
            break
        nodes.replace(user, view)
    weight = build.call(_channels_last, (weight, result.dtype), value_of(weight))
    node.args = image, weight, bias and build.call(own_floats, (bias,), of_filters)


def _hoist(constant: Any, before: Node) -> None:
    """Moves a constant, and all that it is made of, in front of a node."""
    if isinstance(constant, torch.fx.Node) and constant.op != "placeholder" and constant > before:
        for each in constant.all_input_nodes:
            _hoist(each, before)
        before.prepend(constant)


def fold(graph: Any, device: Any) -> None:
    for node in list(graph.nodes):
        if kernel_of(node) and issubclass(kernel_of(node).kind, Convolution):
            _fold(node, device)
