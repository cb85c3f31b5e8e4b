"""PyTorch's `unfold`, `fold`, convolutions and pools, with its signatures, on numcol's kernels.

They are `torch.library` operators, so autograd of any order, ``torch.compile``, ``vmap``, autocast and CUDA
graphs work on them. Each also takes numcol's `backend`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.compat.torch_arguments import SPATIAL, Sizes, Tensor, each_axis, has_channels_last
from numcol.compat.torch_pools import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from numcol.interop.torch import opaque  # noqa: F401 (a saved graph may name its operator)
from numcol.interop.torch.operators import operator_of
from numcol.ops.columns.operation import Col2im, Im2col
from numcol.ops.conv.operation import Conv

__all__ = [
    "AvgPool1d", "AvgPool2d", "AvgPool3d", "Fold", "MaxPool1d", "MaxPool2d", "MaxPool3d", "Unfold",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "conv1d", "conv2d", "conv3d", "fold", "max_pool1d",
    "max_pool2d", "max_pool3d", "unfold",
]  # fmt: skip

_Proxy = torch.fx.Proxy
_im2col, _col2im, _convolve = map(operator_of, (Im2col, Col2im, Conv))


def _node(function: Any, *arguments: Any, **options: Any) -> Tensor:
    """For `torch.fx.symbolic_trace`, whose stand-ins have no shape to check."""
    return torch.overrides.handle_torch_function(function, arguments[:3], *arguments, **options)


def _rank(default: int, *arguments: Sizes) -> int:
    lengths = [len(argument) for argument in arguments if isinstance(argument, (tuple, list))]
    rank = max(lengths) if lengths else default
    if rank not in SPATIAL:
        raise ValueError(f"kernel_size and the input must have 1 to 3 spatial axes; got {rank}")
    return rank


def _both_sides(padding: Sizes, rank: int) -> tuple[int, ...]:
    return tuple([pad for pad in each_axis("padding", padding, rank) for _ in (0, 1)])


def _is_batched(name: str, tensor: Tensor, axes: int) -> bool:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.ndim not in (axes - 1, axes):
        raise ValueError(
            f"{name} must have {axes} axes, or {axes - 1} without a batch; got shape {tuple(tensor.shape)}"
        )
    return bool(tensor.ndim == axes)


def _windows(
    rank: int, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes, backend: Any
) -> Any:
    return (
        each_axis("kernel_size", kernel_size, rank), each_axis("stride", stride, rank),
        _both_sides(padding, rank), each_axis("dilation", dilation, rank), "NC" + SPATIAL[rank], None,
        "constant", False, backend,
    )  # fmt: skip


def unfold(
    input: Tensor,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.unfold`, for 1 to 3 spatial axes and any dtype.

    A sequence among the sizes gives the number of spatial axes. Without one, an input of three axes is one
    2-D image, as in PyTorch: for a batch of signals, pass ``kernel_size=(k,)``.

    Returns
    -------
    Tensor
        (N, C * taps, windows), without N if the input has no batch.

    Examples
    --------
    >>> unfold(torch.arange(4).reshape(1, 1, 4), (2,)).tolist()
    [[[0, 1, 2], [1, 2, 3]]]
    """
    if isinstance(input, _Proxy):
        return _node(unfold, input, kernel_size, dilation, padding, stride, backend=backend)
    ndim = getattr(input, "ndim", 4)
    rank = _rank(ndim - 2 if ndim > 3 else ndim - 1, kernel_size, dilation, padding, stride)
    batched = _is_batched("input", input, rank + 2)
    windows = _windows(rank, kernel_size, dilation, padding, stride, backend)
    cols = _im2col(input if batched else input.unsqueeze(0), 0, *windows)
    return cols if batched else cols.squeeze(0)


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.fold`, for 1 to 3 spatial axes and any dtype.

    A sequence among the sizes gives the number of spatial axes; without one there are two.

    Returns
    -------
    Tensor
        ``(N, C, *output_size)``, without N if the input has no batch. It has the input's dtype: integers
        saturate.

    Examples
    --------
    >>> fold(torch.ones(1, 2, 3), (4,), 2).tolist()
    [[[1.0, 2.0, 2.0, 1.0]]]
    """
    if isinstance(input, _Proxy):
        return _node(fold, input, output_size, kernel_size, dilation, padding, stride, backend=backend)
    rank = _rank(2, output_size, kernel_size, dilation, padding, stride)
    batched = _is_batched("input", input, 3)
    windows = _windows(rank, kernel_size, dilation, padding, stride, backend)
    cols, taps = input if batched else input.unsqueeze(0), 1
    for size in windows[0]:
        taps *= size
    if taps < 1 or cols.shape[1] % taps:
        raise ValueError(
            f"input must have a multiple of kernel_size's {taps} taps along its last axis but one; "
            f"got shape {tuple(input.shape)}"
        )
    shape = cols.shape[0], cols.shape[1] // taps, *each_axis("output_size", output_size, rank)
    if torch.jit.is_tracing():  # which makes tensors of sizes
        shape = tuple(map(int, shape))
    image = _col2im(cols, shape, "sum", *windows)
    return image if batched else image.squeeze(0)


class Unfold(torch.nn.Unfold):
    """`torch.nn.Unfold`, through `unfold`."""

    def __init__(
        self,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride, backend=self.backend)


class Fold(torch.nn.Fold):
    """`torch.nn.Fold`, through `fold`."""

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__(output_size, kernel_size, dilation, padding, stride)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        sizes = self.output_size, self.kernel_size, self.dilation, self.padding, self.stride
        return fold(input, *sizes, backend=self.backend)


def _autocast(tensor: Tensor) -> Tensor:
    if (
        not isinstance(tensor, torch.Tensor)
        or not tensor.is_floating_point()
        or tensor.dtype == torch.float64
    ):
        return tensor
    device = tensor.device.type
    return (
        tensor.to(torch.get_autocast_dtype(device))
        if device != "meta" and torch.is_autocast_enabled(device)
        else tensor
    )


def _conv_padding(
    padding: Sizes | str, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    if not isinstance(padding, str) or padding == "valid":
        return _both_sides(0 if isinstance(padding, str) else padding, len(stride))
    if padding != "same" or max(stride) > 1:
        raise ValueError(
            f'padding must be integers, "valid", or at stride 1 "same"; got {padding!r} at stride {stride}'
        )
    totals = [step * (int(size) - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    return tuple([pad for total in totals for pad in (total // 2, total - total // 2)])


def _conv(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor, stride: Sizes, padding: Sizes | str,
    dilation: Sizes, groups: int, backend: str | None,
) -> Tensor:  # fmt: skip
    if isinstance(input, _Proxy) or isinstance(weight, _Proxy) or isinstance(bias, _Proxy):
        function = (conv1d, conv2d, conv3d)[rank - 1]
        return _node(function, input, weight, bias, stride, padding, dilation, groups, backend=backend)
    batched, spatial = _is_batched("input", input, rank + 2), SPATIAL[rank]
    image = _autocast(input if batched else input.unsqueeze(0))
    weight, bias = _autocast(weight), _autocast(bias)
    for name, tensor, axes in (("weight", weight, rank + 2), ("bias", bias, 1))[: 1 if bias is None else 2]:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != image.dtype:
            raise TypeError(
                f"{name} must be a tensor of the input's {image.dtype}; "
                f"got {getattr(tensor, 'dtype', type(tensor))}"
            )
        if tensor.ndim != axes:
            raise ValueError(f"{name} must have {axes} axes; got shape {tuple(tensor.shape)}")
    strides, dilations = each_axis("stride", stride, rank), each_axis("dilation", dilation, rank)
    steps = strides, _conv_padding(padding, weight, strides, dilations), dilations

    # As in PyTorch, the result has its channels last in memory if the input or the weight has.
    weight_last = has_channels_last(weight)
    last = weight_last or has_channels_last(image)
    layouts = f"N{spatial}C" if last else f"NC{spatial}", f"O{spatial}I" if weight_last else f"OI{spatial}"
    result = _convolve(
        image.movedim(1, -1) if last else image, weight.movedim(1, -1) if weight_last else weight, bias,
        *steps, groups, *layouts, "constant", False, None, False, backend,
    )  # fmt: skip
    result = result.movedim(-1, 1) if last else result
    return result if batched else result.squeeze(0)


def conv1d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv1d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups, backend)


def conv2d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv2d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups, backend)


def conv3d(
    input: Tensor, weight: Tensor, bias: Tensor = None, stride: Sizes = 1, padding: Sizes | str = 0,
    dilation: Sizes = 1, groups: int = 1, *, backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.conv3d`. float32 keeps its accuracy, whatever PyTorch's TF32 settings."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups, backend)
