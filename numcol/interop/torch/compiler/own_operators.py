"""Lowers the operators that `numcol.compat.torch` leaves in a graph, to be fused like PyTorch's."""

from typing import Any

from numcol.core import indexmath
from numcol.core.layout import spatial_letters
from numcol.interop.torch.compiler import nodes
from numcol.interop.torch.compiler.layouts import unprotected
from numcol.interop.torch.compiler.nodes import Builder, Kernel, Node, Value, value_of
from numcol.interop.torch.operators import constants_of
from numcol.ops.conv.operation import Conv, GradImage, Transpose
from numcol.ops.conv.spec import TransposeSpec
from numcol.ops.windows.reduce import ReduceWindows

_KINDS: dict[str, Any] = {f"numcol.{kind.name}.default": kind for kind in (Conv, GradImage, ReduceWindows)}


def is_convolution(node: Node) -> bool:
    return _KINDS.get(str(node.target)) in (Conv, GradImage)


def _as_transpose(spec: Any, image: Value, weight: Value, result: Value) -> TransposeSpec:
    options = spec.options
    reaches = map(indexmath.reach, image.shape[2:], weight.shape[2:], options.stride, options.dilation)
    axes = zip(result.shape[2:], options.padding, reaches, strict=True)
    return TransposeSpec(options, None, tuple(size + sum(pads) - reach for size, pads, reach in axes))


def _convolution(node: Node, kind: Any, spec: Any, tensors: list[Any], fastmath: bool) -> Node | None:
    """As a kernel with the channels second, which is how the other passes know one."""
    options, build, (image, weight, bias) = spec.options, Builder(node), [*tensors, None][:3]
    spatial = spatial_letters(options.layout)
    names, wanted = (options.layout, options.weight_layout), (f"NC{spatial}", f"OI{spatial}")
    if [*map(sorted, names)] != [*map(sorted, wanted)] or not all(map(nodes.is_constant, tensors[1:])):
        return None
    orders = [[name.index(letter) for letter in order] for name, order in zip(names, wanted, strict=True)]
    image, weight = map(build.permute, (image, weight), orders)
    result = Value(tuple(value_of(node).shape[axis] for axis in orders[0]), *value_of(node)[1:3])
    options = options._replace(
        layout=wanted[0], weight_layout=wanted[1], fastmath=options.fastmath or fastmath
    )
    spec = spec._replace(options=options)
    if kind is GradImage:
        kind, spec = Transpose, _as_transpose(spec, value_of(image), value_of(weight), result)
    return build.permute(
        build.kernel(Kernel(kind, spec, 1), (image, weight, bias), result), nodes.inverse(orders[0])
    )


def lower(node: Node, device: Any, fastmath: bool) -> None:
    if (kind := _KINDS.get(str(node.target))) is None or node.kwargs:
        return
    count = len(kind.arrays + kind.optional)
    tensors, (spec, backend) = (
        [*map(unprotected, node.args[:count])],
        constants_of(kind).rebuild(node.args[count:]),
    )
    if backend or not all(nodes.is_served(each, device) for each in (node, *filter(None, tensors))):
        return
    if len({value_of(each).dtype for each in (node, *filter(None, tensors))}) > 1:
        return
    if kind is ReduceWindows:
        nodes.replace(node, Builder(node).kernel(Kernel(kind, spec), tensors, value_of(node)))
    elif spec.options.pad_mode == "constant" and (other := _convolution(node, kind, spec, tensors, fastmath)):
        nodes.replace(node, other)
