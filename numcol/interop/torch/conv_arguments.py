"""How PyTorch's convolutions read their arguments. `torch.compile` traces all of it."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.core.window import Sizes
from numcol.interop.torch.arguments import (
    Tensor,
    both_sides,
    each_axis,
    has_channels_last,
    is_batched,
)

Steps = tuple[int, ...]


def autocast_dtype(tensor: Tensor) -> Any:
    """None if autocast leaves it alone."""
    if not tensor.is_floating_point() or tensor.dtype is torch.float64:
        return None
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return (
        torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    )


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor) if isinstance(tensor, torch.Tensor) else None
    return tensor if dtype is None else tensor.to(dtype)


def rounding(image: Tensor, tf32: bool) -> str | None:
    return "tf32" if tf32 and image.is_cuda and image.dtype == torch.float32 else None


def checked_tensors(rank: int, input: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """After autocast, and with a batch."""
    image = autocast(input if is_batched("input", input, rank + 2) else input.unsqueeze(0))
    weight, bias = autocast(weight), autocast(bias)
    for name, tensor, axes in (("weight", weight, rank + 2), ("bias", bias, 1))[: 1 if bias is None else 2]:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != image.dtype:
            raise TypeError(
                f"{name} must be a tensor of the input's {image.dtype}; "
                f"got {getattr(tensor, 'dtype', type(tensor))}"
            )
        if tensor.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes; got shape {tuple(tensor.shape)}")
    return image, weight, bias


def puts_channels_last(input: Tensor, weight: Tensor) -> bool:
    """Whether the result has them last in memory. PyTorch takes no hint from a signal, or a lone image."""
    return has_channels_last(weight) or (input.ndim == weight.ndim > 3 and has_channels_last(input))


def padding_of(padding: Sizes | str, kernel: Sequence[int], stride: Steps, dilation: Steps) -> Steps:
    """Before and after each axis."""
    if not isinstance(padding, str) or padding == "valid":
        return both_sides(0 if isinstance(padding, str) else padding, len(stride))
    if padding != "same" or max(stride) > 1:
        raise ValueError(
            f'padding must be integers, "valid", or at stride 1 "same"; got {padding!r} at stride {stride}'
        )
    totals = [step * (int(size) - 1) for step, size in zip(dilation, kernel, strict=True)]
    return tuple([pad for total in totals for pad in (total // 2, total - total // 2)])


def steps_of(
    weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Steps, Steps, Steps]:
    rank = weight.ndim - 2
    strides, dilations = each_axis("stride", stride, rank), each_axis("dilation", dilation, rank)
    return strides, padding_of(padding, weight.shape[2:], strides, dilations), dilations


def transposed_sizes(image: Tensor, kernel: Sequence[int], *steps: Sequence[int]) -> list[int]:
    """Without output padding. `steps` has the stride, the padding and the dilation."""
    return [
        (size - 1) * step - 2 * pad + gap * (taps - 1) + 1
        for size, taps, step, pad, gap in zip(image.shape[-len(kernel) :], kernel, *steps, strict=True)
    ]


def transposed_shape(
    image: Tensor, weight: Tensor, bias: Tensor, steps: tuple[Steps, Steps, Steps], extras: Steps, groups: Any
) -> tuple[int, ...]:
    """Of a transpose's result, after the checks that its operator would word in a gradient's terms."""
    stride, pads, dilation = steps
    for name, values, least in ("stride", stride, 1), ("dilation", dilation, 1), ("padding", pads, 0):
        if min(values) < least:
            raise ValueError(f"{name} must be at least {least}; got {min(values)}")
    for extra, step, gap in zip(extras, stride, dilation, strict=True):
        if not 0 <= extra < max(step, gap):
            raise ValueError(
                f"output_padding must be at least 0, and less than the stride or the dilation; got {extras} "
                f"with stride {stride} and dilation {dilation}"
            )
    (groups,) = each_axis("groups", groups, 1)
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"groups must divide the weight's first axis, {weight.shape[0]}; got {groups}")
    if image.shape[1] != weight.shape[0]:
        raise ValueError(
            f"input must have {weight.shape[0]} channels for a weight of shape {tuple(weight.shape)}; "
            f"got {image.shape[1]}"
        )
    channels = weight.shape[1] * groups
    if bias is not None and bias.shape[0] != channels:
        raise ValueError(f"bias must have a number for each of {channels} channels; got {bias.shape[0]}")
    sizes = transposed_sizes(image, weight.shape[2:], stride, pads[::2], dilation)
    sizes = [size + extra for size, extra in zip(sizes, extras, strict=True)]
    for size, given in zip(sizes, image.shape[2:], strict=True):
        if size < 0 or given < 1:
            raise ValueError(
                f"input is too small for a weight of shape {tuple(weight.shape)} with padding {pads[::2]}; "
                f"got sizes {tuple(image.shape[2:])}"
            )
    shape = image.shape[0], channels, *sizes
    return tuple(map(int, shape)) if torch.jit.is_tracing() else shape  # which makes tensors of sizes
