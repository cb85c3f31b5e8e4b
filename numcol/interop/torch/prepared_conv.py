"""An eager convolution or transpose as prepared calls, under a single node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.internals.torch import is_autocasting, quick_apply
from numcol.interop.torch import conv_arguments, operators
from numcol.interop.torch.arguments import SPATIAL, Tensor, each_axis
from numcol.interop.torch.lookup import PLAIN, Store, are_builtin, fingerprint
from numcol.interop.torch.observers import is_watched
from numcol.interop.torch.prepared import Prepared, dense_strides, is_served, runs_like
from numcol.interop.torch.registry import untraced
from numcol.ops.conv.operation import Conv, GradImage, GradWeight, Transpose
from numcol.ops.conv.spec import ConvSpec, GradImageSpec, GradWeightSpec, Options, TransposeSpec
from numcol.runtime import selector

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes
_layers = Store()


class _Layer:
    """Under autocast it casts the weight itself, reads the bias as it is, and gives their gradients in their
    own dtypes. That spares PyTorch's two nodes, and three of their four kernels."""

    def __init__(
        self, input: Tensor, weight: Tensor, bias: Tensor, options: Options, extras: Any, backend: str | None
    ) -> None:
        """`extras` is the output padding of a transpose, or else None."""
        self.options, self.is_transposed, self.backend = options, extras is not None, backend
        self._bias_dtype = None if bias is None else bias.dtype
        self._weight_form = torch.empty_like(weight).stride(), weight.dtype
        self.cast: dict[str, Any] | None = None
        if weight.dtype != input.dtype:  # a GPU's kernels read channels-last weights in place
            order = _CHANNELS_LAST.get(weight.ndim) if weight.is_cuda else None
            self.cast = {"dtype": input.dtype, "memory_format": order or torch.preserve_format}
        self._is_batched = input.ndim == weight.ndim
        self._is_last = conv_arguments.puts_channels_last(input, weight)
        self._all_but_channels = [axis for axis in range(input.ndim) if axis != self._is_batched]
        kind, spec = (
            (Conv, ConvSpec(options)) if extras is None else (Transpose, TransposeSpec(options, None, extras))
        )
        shape = operators.checked(kind, spec, (input, weight, bias), None).shape
        self.forward = Prepared(kind, spec, shape, self._strides(shape), input.dtype, backend, input)
        self.backwards = Store()  # by the gradient and the saved tensors

    def _strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self._is_batched:
            return dense_strides(shape, self._is_last)
        return dense_strides((1, *shape), self._is_last)[1:]

    def prepare_backward(
        self, grad: Tensor, image: Tensor, weight: Tensor
    ) -> tuple[bool, Prepared, Prepared]:
        """Whether to copy the gradient first, and the calls for the image's gradient and the weight's."""
        options, shapes = self.options, (tuple(image.shape), tuple(weight.shape))
        kind, spec = (
            (Conv, ConvSpec(options))
            if self.is_transposed
            else (GradImage, GradImageSpec(shapes[0], options))
        )
        of_image = Prepared(kind, spec, shapes[0], self._strides(shapes[0]), image.dtype, self.backend, grad)
        weight_spec = GradWeightSpec(shapes[1], options)
        of_weight = Prepared(GradWeight, weight_spec, shapes[1], *self._weight_form, self.backend, grad)
        return not runs_like(grad, self.forward.strides), of_image, of_weight

    def bias_gradient(self, grad: Tensor) -> Tensor:
        return grad.sum(self._all_but_channels, dtype=self._bias_dtype)

    def by_operators(
        self, grad: Tensor, image: Tensor, weight: Tensor, needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The gradients of the image and the weight. Only the operators have derivatives and batches."""
        xp, needed = operators.Namespace(self.backend), (*needed[:2], False)
        if self.is_transposed:
            return GradImage.adjoint(
                xp, GradImageSpec(self.forward.shape, self.options), grad, (image, weight), needed
            )
        return Conv.adjoint(xp, ConvSpec(self.options), grad, (image, weight, None), needed)[:2]


class _CastOf(torch.autograd.Function):
    """Links a cast that was made outside the graph to its source, which may have changed since."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, cast: Tensor) -> Tensor:
        return cast

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor, bias: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer
        if layer.cast:
            ctx.leaf, weight = weight if weight.requires_grad else None, weight.to(**layer.cast)
        ctx.save_for_backward(image, weight)
        return layer.forward.run(image, weight, bias)

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        (image, weight), layer, needed = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        of_bias = layer.bias_gradient(grad) if needed[2] else None
        tensors, found = (grad, image, weight), None
        if not (torch.is_grad_enabled() or is_watched()):
            found = layer.backwards.get(None, tensors, layer.prepare_backward, grad, image, weight)
        if not found:
            if layer.cast and needed[1] and torch.is_grad_enabled():
                weight = _CastOf.apply(ctx.leaf, weight)
            return *layer.by_operators(grad, image, weight, needed), of_bias, None
        copies, of_image, of_weight = found
        if copies:
            grad = grad.new_empty_strided(layer.forward.shape, layer.forward.strides).copy_(grad)
        factors = (image, grad) if layer.is_transposed else (grad, image)
        return (
            of_image.run(grad, weight) if needed[0] else None,
            of_weight.run(*factors) if needed[1] else None,
            of_bias,
            None,
        )


_tracked = quick_apply(Convolution)


def prepare(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor, window: Any, backend: str, tf32: bool
) -> _Layer | None:
    stride, padding, dilation, groups, *output_padding = window
    if not (is_served(input) and are_builtin(window) and type(groups) is int):
        return None
    if any(each is not None and each.device != input.device for each in (weight, bias)):
        return None
    with torch.no_grad():
        image, *_ = conv_arguments.checked_tensors(rank, input, weight, bias)
    steps = conv_arguments.steps_of(
        weight, stride, each_axis("padding", padding, rank) if output_padding else padding, dilation
    )
    extras = each_axis("output_padding", output_padding[0], rank) if output_padding else None
    if extras:
        conv_arguments.transposed_shape(image, weight, bias, steps, extras, groups)
        if any(extra >= step for extra, step in zip(extras, steps[0], strict=True)):
            return None  # its gradients need a padded input
    strides, pads, dilations = steps
    layouts = "N" * (input.ndim == image.ndim) + "C" + SPATIAL[rank], "OI" + SPATIAL[rank]
    pairs, rounding = tuple(zip(pads[::2], pads[1::2], strict=True)), conv_arguments.rounding(input, tf32)
    options = Options(strides, pairs, dilations, groups, *layouts, "constant", False, rounding, False)
    return _Layer(input, weight, bias, options, extras, backend)


def call(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor, window: Any, backend: str | None, tf32: bool
) -> Tensor | None:
    """None for a call that must go to the operators.

    `window` has the stride, padding, dilation and groups, and a transpose's output padding.
    """
    if is_watched() or (options := fingerprint(window)) is None:
        return None
    if low := is_autocasting() and type(input) in PLAIN and conv_arguments.autocast_dtype(input):
        if input.dtype is not low:
            input = input.to(low)
        if type(weight) in PLAIN and not weight.is_leaf:  # the node would keep it past the backward pass
            weight = conv_arguments.autocast(weight)
    tensors = (input, weight) if bias is None else (input, weight, bias)
    backend = selector.in_force(backend)
    key = rank, options, backend, tf32, low, bias is None
    layer = _layers.get(key, tensors, prepare, rank, input, weight, bias, window, backend, tf32)
    if not layer:
        return None
    if torch.is_grad_enabled() and (
        weight.requires_grad or input.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _tracked(input, weight, bias, layer)
    return layer.forward.run(input, weight.to(**layer.cast) if layer.cast else weight, bias)
