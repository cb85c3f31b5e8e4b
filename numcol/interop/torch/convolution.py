"""The operators ``numcol::conv``, ``numcol::conv_grad_image`` and ``numcol::conv_grad_weight``.

Each is linear in both of its factors, and its derivatives are the other two: so there is any order of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numcol.core.arguments import whole_shape
from numcol.interop.torch import flops
from numcol.interop.torch.columns import in_pairs
from numcol.interop.torch.registry import Rules, Tensor, register
from numcol.ops.conv.geometry import ConvGeometry, Options
from numcol.runtime import conv_calls


class Layer(NamedTuple):
    """The constants that all three share."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    layout: str
    weight_layout: str
    pad_mode: str
    flip: bool
    compute_dtype: str | None
    fastmath: bool
    backend: str | None

    def options(self) -> Options:
        return conv_calls.options(
            tuple(self.stride), in_pairs(self.padding), tuple(self.dilation), *self[3:-1]
        )

    def geometry(self, image: Sequence[int], weight: Sequence[int]) -> ConvGeometry:
        return ConvGeometry(tuple(image), tuple(weight), self.options())

    def convolve(self, kind: str, given: tuple[Any, ...], shape: tuple[int, ...] | None) -> Tensor:
        return conv_calls.convolve(
            kind, given, (), self.options(), shape, None, given[0].dtype, None, self.backend
        )


_LAYER = (
    "int[] stride, int[] padding, int[] dilation, int groups, str layout, str weight_layout, str pad_mode, "
    "bool flip, str? compute_dtype, bool fastmath, str? backend"
)


def operations(geometry: ConvGeometry) -> int:
    """As PyTorch counts them: a product and a sum for each tap, and none for the bias."""
    taps = math.prod(dim.kernel for dim in geometry.dims)
    return 2 * math.prod(geometry.result_shape) * geometry.channels * taps


def _for_gradients(constants: Sequence[Any]) -> Layer:
    """A gradient passes straight through `compute_dtype`, in whose range it need not lie."""
    return Layer(*constants[-len(Layer._fields) :])._replace(compute_dtype=None)


def _as_groups(pair: tuple[Tensor, bool], count: int, axis: int) -> Tensor:
    """With the calls as more groups along an axis."""
    tensor, has_calls = pair
    return (
        (tensor if has_calls else tensor.expand(count, *tensor.shape))
        .movedim(0, axis)
        .flatten(axis, axis + 1)
    )


def _grown(shape: Sequence[int], count: int, axis: int) -> tuple[int, ...]:
    return tuple(size * count if index == axis else size for index, size in enumerate(shape))


class _Product(Rules):
    """Its tensors have one dtype, which the result has too."""

    tensors = 2
    roles: str  # of each tensor and of the result: an image, a weight, or a bias

    def saved(self, *arguments: Any) -> Sequence[Tensor]:
        return arguments[:2]

    def empty(self, shape: Sequence[int], *arguments: Any) -> Tensor:
        """A tensor on the meta device sends the whole call here, and must not yield a real, unfilled one."""
        first, *others = (tensor for tensor in arguments[: self.tensors] if tensor is not None)
        for other in others:
            if other.device != first.device:
                raise ValueError(
                    f"{self.name}'s tensors must be on {first.device}; got one on {other.device}"
                )
        return first.new_empty(shape)

    def count(self, *arguments: Any, out_val: Tensor) -> int:
        """The floating-point operations. A gradient has those of its convolution."""
        shapes = [tensor.shape for tensor in (*arguments[:2], out_val)]
        roles = self.roles.replace("b", "")
        image = shapes[0] if self.name == "conv" else shapes[roles.rindex("i")]
        return operations(Layer(*arguments[-len(Layer._fields) :]).geometry(image, shapes[roles.index("w")]))

    def again(self, *arguments: Any) -> Tensor:
        return _CALLS[self.name](*arguments)

    def tangent(self, context: Any, *tangents: Tensor) -> Tensor:
        first, second = context.saved_tensors
        rest = [*tangents[2:], *context.constants]
        along_first = self.again(tangents[0], second, *rest)
        return along_first + self.again(first, tangents[1], *[None] * (self.tensors - 2), *context.constants)

    def batched(self, count: int, *arguments: Any) -> Tensor | None:
        pairs, layer = arguments[: self.tensors], Layer(*arguments[-len(Layer._fields) :])
        shapes = arguments[self.tensors : -len(layer)]
        if self.roles[-1] == "i" and layer.layout[0] == "N" and not any(has for _, has in pairs[1:]):
            tensors = [pairs[0][0].flatten(0, 1), *(tensor for tensor, _ in pairs[1:])]
            result = self.again(*tensors, *(_grown(shape, count, 0) for shape in shapes), *layer)
            return result.unflatten(0, pairs[0][0].shape[:2])
        if (
            "C" not in layer.layout
            or "O" not in layer.weight_layout
            or "G" in layer.layout + layer.weight_layout
        ):
            return None
        *axes, last = (
            {"i": layer.layout.index("C"), "w": layer.weight_layout.index("O"), "b": 0}[r] for r in self.roles
        )
        tensors = [
            None if pair[0] is None else _as_groups(pair, count, axis)
            for pair, axis in zip(pairs, axes, strict=True)
        ]
        layer = layer._replace(groups=layer.groups * count)
        result = self.again(*tensors, *(_grown(shape, count, last) for shape in shapes), *layer)
        return result.unflatten(last, (count, result.shape[last] // count)).movedim(last, 0)


class _Conv(_Product):
    """A bias lies along the layout's C."""

    name, schema = "conv", f"(Tensor image, Tensor weight, Tensor? bias, {_LAYER}) -> Tensor"
    tensors, roles = 3, "iwbi"

    def run(self, *arguments: Any) -> Tensor:
        return Layer._make(arguments[3:]).convolve(self.name, arguments[:3], None)

    def fake(self, *arguments: Any) -> Tensor:
        image, weight, _, *layer = arguments
        return self.empty(Layer(*layer).geometry(image.shape, weight.shape).result_shape, *arguments)

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        (image, weight), needs = context.saved_tensors, context.needs_input_grad
        layer = _for_gradients(context.constants)
        others = [axis for axis, letter in enumerate(layer.layout) if letter != "C"]
        return [
            grad_image(grad, weight, tuple(image.shape), *layer) if needs[0] else None,
            grad_weight(grad, image, tuple(weight.shape), *layer) if needs[1] else None,
            grad.sum(others).reshape(context.shapes[2]) if needs[2] else None,
        ]


class _Gradient(_Product):
    def __init__(self, wanted: str, other: str) -> None:
        self.name, self.roles = f"conv_grad_{wanted}", f"i{other[0]}{wanted[0]}"
        self.schema = f"(Tensor grad, Tensor {other}, SymInt[] {wanted}_shape, {_LAYER}) -> Tensor"

    def run(self, *arguments: Any) -> Tensor:
        grad, other, shape, *layer = arguments
        return Layer._make(layer).convolve(self.name, (grad, other, None), whole_shape("shape", tuple(shape)))

    def fake(self, *arguments: Any) -> Tensor:
        return self.empty(arguments[2], *arguments)

    def backward(self, context: Any, grad: Tensor) -> Sequence[Tensor]:
        """`grad` has the shape of the factor whose gradient this is, and stands in for it."""
        (given, other), needs = context.saved_tensors, context.needs_input_grad
        layer = _for_gradients(context.constants)
        factors, opposite = (
            ((grad, other), grad_weight) if self.roles[-1] == "i" else ((other, grad), grad_image)
        )
        return [
            conv(*factors, None, *layer) if needs[0] else None,
            opposite(given, grad, tuple(other.shape), *layer) if needs[1] else None,
        ]


_RULES = _Conv(), _Gradient("image", "weight"), _Gradient("weight", "image")
_CALLS = {rules.name: register(rules) for rules in _RULES}
flops.add({rules.name: rules.count for rules in _RULES})
conv, grad_image, grad_weight = _CALLS.values()
