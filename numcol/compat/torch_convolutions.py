"""PyTorch's convolutions and their transposes, with its signatures. `numcol.compat.torch` exports them."""

from typing import Any

import torch

from numcol.core.window import Sizes
from numcol.interop.torch.arguments import Tensor, fx_node
from numcol.interop.torch.convolutions import convolve, convolve_transposed

_Proxy = torch.fx.Proxy


def _call(public: Any, body: Any, rank: int, backend: str | None, *arguments: Any) -> Tensor:
    if (
        isinstance(arguments[0], _Proxy)
        or isinstance(arguments[1], _Proxy)
        or isinstance(arguments[2], _Proxy)
    ):
        return fx_node(public, *arguments, backend=backend)
    return body(rank, *arguments, backend)


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv1d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _call(conv1d, convolve, 1, backend, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv2d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _call(conv2d, convolve, 2, backend, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv3d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _call(conv3d, convolve, 3, backend, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose1d`. float32 keeps its accuracy, as in `conv1d`."""
    options = stride, padding, output_padding, groups, dilation
    return _call(conv_transpose1d, convolve_transposed, 1, backend, input, weight, bias, *options)


def conv_transpose2d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose2d`. float32 keeps its accuracy, as in `conv2d`."""
    options = stride, padding, output_padding, groups, dilation
    return _call(conv_transpose2d, convolve_transposed, 2, backend, input, weight, bias, *options)


def conv_transpose3d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes = 0,
    output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv_transpose3d`. float32 keeps its accuracy, as in `conv3d`."""
    options = stride, padding, output_padding, groups, dilation
    return _call(conv_transpose3d, convolve_transposed, 3, backend, input, weight, bias, *options)
