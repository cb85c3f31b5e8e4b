"""PyTorch's convolutions and their transposes, for any rank.

A plain eager call is prepared once. Any other goes to the operators, which PyTorch can trace and transform.
With `tf32`, a GPU multiplies float32 as tf32.
"""

from typing import Any

import torch

from numcol.core.window import Sizes
from numcol.interop.torch import prepared_conv
from numcol.interop.torch.arguments import SPATIAL, Tensor, each_axis, has_channels_last
from numcol.interop.torch.conv_arguments import (
    checked_tensors,
    puts_channels_last,
    rounding,
    steps_of,
    transposed_shape,
)
from numcol.interop.torch.operators import operator_of
from numcol.ops.conv.operation import Conv, GradImage

_conv, _grad_image = operator_of(Conv), operator_of(GradImage)


def _by_operator(
    operator: Any,
    image: Tensor,
    weight: Tensor,
    third: Any,
    window: Any,
    last: bool,
    backend: Any,
    tf32: bool,
) -> Tensor:
    """`third` is the bias, or a transpose's shape. An operator's result is contiguous in its layout."""
    spatial, weight_last = SPATIAL[image.ndim - 2], has_channels_last(weight)
    layouts = f"N{spatial}C" if last else f"NC{spatial}", f"O{spatial}I" if weight_last else f"OI{spatial}"
    if last and isinstance(third, tuple):
        third = third[0], *third[2:], third[1]
    result = operator(
        image.movedim(1, -1) if last else image, weight.movedim(1, -1) if weight_last else weight, third,
        *window, *layouts, "constant", False, rounding(image, tf32), False, backend,
    )  # fmt: skip
    return result.movedim(-1, 1) if last else result


def convolve(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor, stride: Sizes, padding: Sizes | str,
    dilation: Sizes, groups: int, backend: str | None, tf32: bool = False,
) -> Tensor:  # fmt: skip
    given = stride, padding, dilation, groups
    if (result := prepared_conv.call(rank, input, weight, bias, given, backend, tf32)) is not None:
        return result
    image, weight, bias = checked_tensors(rank, input, weight, bias)
    window = *steps_of(weight, stride, padding, dilation), groups
    result = _by_operator(
        _conv, image, weight, bias, window, puts_channels_last(input, weight), backend, tf32
    )
    return result if input.ndim == image.ndim else result.squeeze(0)


def convolve_transposed(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor, stride: Sizes, padding: Sizes,
    output_padding: Sizes, groups: int, dilation: Sizes, backend: str | None, tf32: bool = False,
) -> Tensor:  # fmt: skip
    given = stride, padding, dilation, groups, output_padding
    if (result := prepared_conv.call(rank, input, weight, bias, given, backend, tf32)) is not None:
        return result
    image, weight, bias = checked_tensors(rank, input, weight, bias)
    steps = steps_of(weight, stride, each_axis("padding", padding, rank), dilation)
    extras = each_axis("output_padding", output_padding, rank)
    shape = transposed_shape(image, weight, bias, steps, extras, groups)
    # An output padding as long as the stride has room for more windows, which hold zeros.
    more = [
        pad for extra, step in zip(extras[::-1], steps[0][::-1], strict=True) for pad in (0, extra // step)
    ]
    if max(more):
        image = torch.nn.functional.pad(image, more)
    weight = weight.conj() if weight.is_complex() else weight  # which a gradient would conjugate
    last = puts_channels_last(input, weight)
    result = _by_operator(_grad_image, image, weight, shape, (*steps, groups), last, backend, tf32)
    if bias is not None:
        result = result + bias.reshape(-1, *[1] * rank)
    return result if input.ndim == image.ndim else result.squeeze(0)
