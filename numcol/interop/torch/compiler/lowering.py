"""Turns the operators that numcol serves into its kernels, and views into two kinds."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from numcol.core import indexmath
from numcol.interop.torch.arguments import SPATIAL, each_axis
from numcol.interop.torch.compiler import layouts, nodes, own_operators, pointwise
from numcol.interop.torch.compiler.nodes import (
    Builder,
    Kernel,
    Node,
    Value,
    aten,
    is_constant,
    name_of,
    value_of,
)
from numcol.jit.epilogue.formula import Formula
from numcol.ops.conv.operation import Conv, Transpose
from numcol.ops.conv.spec import ConvSpec, Options, TransposeSpec
from numcol.ops.normalize.operation import Mean, MeanSpec, Normalize, NormalizeSpec
from numcol.ops.windows.base import Sliding
from numcol.ops.windows.reduce import ReduceSpec, ReduceWindows

_PAD_MODES = {"constant": "constant", "reflection": "reflect", "replication": "edge"}
_COPIES = "clone", "alias", "detach", "lift_fresh_copy", "as_strided"
_RESHAPES = "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"
# A GPU's linear layer is cuBLAS's, unless fusing saves a pass over its result that is long beside its sums.
_LONGEST_FUSED_SUM = 2048
IDENTITY = Formula(1, ())


class Settings(NamedTuple):
    device: Any
    fastmath: bool
    tf32_convolutions: bool  # PyTorch's own switches, on a GPU
    tf32_products: bool


def _view(node: Node) -> Node | None:
    name, build = name_of(node), Builder(node)
    if not node.args or not (before := value_of(node.args[0])) or not (after := value_of(node)):
        return None
    if before[1:3] != after[1:3]:
        return None
    if name in _COPIES or (name in ("_to_copy", "expand", "slice") and before.shape == after.shape):
        return node.args[0]
    if name.partition("_pad")[0] in _PAD_MODES and not any(node.args[1]):
        return node.args[0]
    if name in _RESHAPES:
        return build.reshape(node.args[0], after.shape)
    axes = list(range(len(before.shape)))
    if name == "permute":
        return build.permute(node.args[0], [axes[axis] for axis in node.args[1]])
    if name in ("t", "transpose") and axes:
        first, second = node.args[1:] or (0, -1)
        axes[first], axes[second] = axes[second], axes[first]
        return build.permute(node.args[0], axes)
    return None


def _unpadded(image: Node, padding: Sequence[int]) -> tuple[Node, Any, str]:
    """The image, the pairs and the mode. A convolution takes over a padding that came before it."""
    pairs, source = tuple((pad, pad) for pad in padding), name_of(image)
    mode = _PAD_MODES.get(source.partition("_pad")[0])
    if not mode or is_constant(image) or (mode != "constant" and any(padding)) or any(image.args[2:]):
        return image, pairs, "constant"
    pads = [*image.args[1], *[0] * 2 * len(padding)]
    if min(pads) < 0 or any(pads[2 * len(padding) :]) or not value_of(image.args[0]).size:
        return image, pairs, "constant"
    more = [pads[at : at + 2] for at in range(0, 2 * len(padding), 2)][::-1]
    return image.args[0], tuple((pad + a, pad + b) for pad, (a, b) in zip(padding, more, strict=True)), mode


def _scale(weight: Any, variance: Any, eps: float) -> Any:
    scale = (variance.float() + eps).rsqrt()
    return scale if weight is None else scale * weight


def _shift(bias: Any, mean: Any, scale: Any) -> Any:
    return -(mean * scale) if bias is None else bias - mean * scale


class _Lowering:
    """Each rule returns the node that stands for an operator's first result, or None to leave it."""

    def __init__(self, node: Node, result: Value, settings: Settings) -> None:
        self.node, self.result, self.settings, self.build = node, result, settings, Builder(node)

    def _rounding(self, allowed: bool) -> str | None:
        return "tf32" if allowed and self.result.dtype == torch.float32 else None

    def convolution(
        self, image: Node, weight: Node, bias: Node, stride: Any, padding: Any, dilation: Any,
        transposed: bool, output_padding: Any, groups: int,
    ) -> Node | None:  # fmt: skip
        rank = len(self.result.shape) - 2
        if not (is_constant(weight) and is_constant(bias) and rank in SPATIAL):
            return None
        stride, padding, dilation = (each_axis("window", each, rank) for each in (stride, padding, dilation))
        mode, spatial, rounding = (
            "constant",
            SPATIAL[rank],
            self._rounding(self.settings.tf32_convolutions),
        )
        if not transposed:
            image, padding, mode = _unpadded(image, padding)
        names = f"NC{spatial}", f"OI{spatial}"
        options = Options(
            stride, padding, dilation, groups, *names, mode, False, rounding, self.settings.fastmath
        )
        kernel = Kernel(Conv, ConvSpec(options), 1)
        if transposed:
            kernel = Kernel(
                Transpose, TransposeSpec(options, None, each_axis("output_padding", output_padding, rank)), 1
            )
        return self.build.kernel(kernel, (image, weight, bias), self.result)

    def _is_worth_fusing(self, depth: int) -> bool:
        user = nodes.only_user(self.node)
        while user and nodes.is_rearrangement(user):
            user = nodes.only_user(user)
        follower = user or next(iter(self.node.users))
        return depth <= _LONGEST_FUSED_SUM and pointwise.is_pointwise(follower, self.settings.device)

    def addmm(self, bias: Node, rows: Node, weight: Node, beta: Any = 1, alpha: Any = 1) -> Node | None:
        """A linear layer is a convolution with one tap."""
        depth, filters = value_of(weight).shape
        if not (is_constant(weight) and is_constant(bias) and beta == alpha == 1):
            return None
        if bias is not None and value_of(bias).shape != (filters,):
            return None
        if self.settings.device.type == "cuda" and not self._is_worth_fusing(depth):
            return None
        weight = self.build.reshape(self.build.permute(weight, (1, 0)), (filters, depth, 1))
        rounding = self._rounding(self.settings.tf32_products)
        options = Options(1, 0, 1, 1, "WC", "OIW", "constant", False, rounding, False)
        return self.build.kernel(Kernel(Conv, ConvSpec(options), 1), (rows, weight, bias), self.result)

    def mm(self, rows: Node, weight: Node) -> Node | None:
        return self.addmm(None, rows, weight)

    def _affine(self, node: Node, weight: Node, bias: Node, shape: Sequence[int]) -> Node:
        for target, operand in (aten.mul.Tensor, weight), (aten.add.Tensor, bias):
            if operand is not None:
                node = self.build.call(target, (node, self.build.reshape(operand, shape)), self.result)
        return node

    def _of_channels(self) -> tuple[int, ...]:
        return self.result.shape[1], *[1] * (len(self.result.shape) - 2)

    def batch_norm(
        self, image: Node, weight: Node, bias: Node, mean: Node, variance: Node, training: bool,
        momentum: float, eps: float,
    ) -> Node | None:  # fmt: skip
        if training or not all(map(is_constant, (weight, bias, mean, variance))):
            return None
        each = Value(self.result.shape[1:2], torch.float32, self.result.device)
        scale = self.build.call(_scale, (weight, variance, eps), each)
        shift = self.build.call(_shift, (bias, mean, scale), each)
        scaled = self._affine(image, scale, None, self._of_channels())
        scaled.meta["normalizes"] = True
        return self._affine(scaled, None, shift, self._of_channels())

    def _normalized(self, node: Node, axes: tuple[int, ...], eps: float) -> Node:
        kernel = Kernel(Normalize, NormalizeSpec(axes, eps, IDENTITY))
        return self.build.kernel(kernel, (node,), Value(value_of(node).shape, *self.result[1:3]))

    def layer_norm(self, image: Node, shape: Sequence[int], weight: Node, bias: Node, eps: float) -> Node:
        rank = len(self.result.shape)
        normal = self._normalized(image, tuple(range(rank - len(shape), rank)), eps)
        return self._affine(normal, weight, bias, shape)

    def group_norm(
        self, image: Node, weight: Node, bias: Node, batch: int, channels: int, pixels: int, groups: int,
        eps: float,
    ) -> Node:  # fmt: skip
        image = self.build.channels_last(image)
        grouped = self.build.reshape(image, (batch, pixels, groups, channels // groups))
        normal = self.build.reshape(self._normalized(grouped, (1, 3), eps), value_of(image).shape)
        return self._affine(self.build.channels_first(normal), weight, bias, self._of_channels())

    def mean(self, image: Node, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Node | None:
        shape = value_of(image).shape
        if not axes or not shape or dtype is not None:
            return None
        axes = tuple(sorted(axis % len(shape) for axis in axes))
        kept = Value(tuple(1 if axis in axes else size for axis, size in enumerate(shape)), *self.result[1:3])
        means = self.build.kernel(Kernel(Mean, MeanSpec(axes)), (image,), kept)
        return self.build.reshape(means, self.result.shape)

    def _pool(self, image: Node, window: Sequence[Any], reduce: str, counts_padding: bool) -> Node | None:
        rank, (batch, channels, *pixels) = 3 if "3d" in name_of(self.node) else 2, self.result.shape
        kernel, stride, padding, dilation = (each_axis("window", each, rank) for each in window)
        sizes = value_of(image).shape[2:]
        if len(sizes) != rank or any(map(operator.gt, map(indexmath.span, kernel, dilation), sizes)):
            return None
        reaches = map(indexmath.reach, pixels, kernel, stride, dilation)  # past the padding, under ceil_mode
        pads = tuple(
            (pad, max(pad, end - pad - size)) for pad, end, size in zip(padding, reaches, sizes, strict=True)
        )
        sliding = Sliding(kernel, stride, pads, dilation, f"N{SPATIAL[rank]}C", "constant")
        spec = ReduceSpec(sliding, reduce, None, None, False, 1, padding * counts_padding, False)
        value, image = Value((batch, *pixels, channels), *self.result[1:3]), self.build.channels_last(image)
        return self.build.channels_first(
            self.build.kernel(Kernel(ReduceWindows, spec, rank + 1), (image,), value)
        )

    def max_pool(
        self, image: Node, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Node | None:  # fmt: skip
        return self._pool(image, (kernel, stride or kernel, padding, dilation), "max", False)

    def avg_pool(
        self, image: Node, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
        count_include_pad: bool = True, divisor: int | None = None,
    ) -> Node | None:  # fmt: skip
        if divisor is not None:
            return None
        pixels = value_of(image).shape[2:]
        if (
            tuple(kernel) == pixels
            and str(len(pixels)) in name_of(self.node)
            and not any(each_axis("padding", padding, len(pixels)))
        ):
            return self.mean(image, range(2, len(self.result.shape)))
        return self._pool(image, (kernel, stride or kernel, padding, 1), "mean", count_include_pad)


_RULES: dict[str, Callable[..., Node | None]] = {
    "convolution": _Lowering.convolution,
    "addmm": _Lowering.addmm,
    "mm": _Lowering.mm,
    "native_batch_norm": _Lowering.batch_norm,
    "cudnn_batch_norm": _Lowering.batch_norm,
    "native_layer_norm": _Lowering.layer_norm,
    "native_group_norm": _Lowering.group_norm,
    "mean": _Lowering.mean,
    "max_pool2d_with_indices": _Lowering.max_pool,
    "max_pool3d_with_indices": _Lowering.max_pool,
    "avg_pool2d": _Lowering.avg_pool,
    "avg_pool3d": _Lowering.avg_pool,
}


def _first_result(node: Node) -> Node | None:
    """The node itself, or of a tuple whose other entries nobody reads, the node for the first."""
    if value_of(node):
        return node
    user = nodes.only_user(node)
    return user if user and user.target is operator.getitem and user.args[1] == 0 else None


def _lower(node: Node, settings: Settings) -> None:
    result, arguments = _first_result(node), [*map(layouts.unprotected, node.args)]
    tensors = [result, *(each for each in arguments if isinstance(each, torch.fx.Node))]
    if (
        result is None
        or is_constant(node)
        or not all(nodes.is_served(each, settings.device) for each in tensors)
    ):
        return
    if other := _RULES[name_of(node)](_Lowering(node, value_of(result), settings), *arguments, **node.kwargs):
        result.replace_all_uses_with(other)


def lower(graph: Any, settings: Settings) -> None:
    nodes.remove_unused(graph)
    for node in list(graph.nodes):  # first, while each node still has its strides from the trace
        is_reshape = name_of(node) in _RESHAPES and value_of(node).dtype == value_of(node.args[0]).dtype
        if hasattr(node.target, "tags") and not (is_reshape or layouts.takes_any_strides(node)):
            layouts.protect(node)
    for node in list(graph.nodes):
        if other := _view(node):
            nodes.replace(node, other)
    nodes.merge_equals(graph)
    for node in list(graph.nodes):
        if name_of(node) in _RULES:
            _lower(node, settings)
        else:
            own_operators.lower(node, settings.device, settings.fastmath)
    nodes.remove_unused(graph)
