"""PyTorch's `unfold`, `fold`, convolutions and pools, with its signatures, on numcol's kernels.

They are `torch.library` operators, so autograd of any order, ``torch.compile``, ``vmap``, autocast and CUDA
graphs work on them. Each also takes numcol's `backend`.
"""

from typing import Any

import torch

from numcol.compat.torch_convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from numcol.compat.torch_modules import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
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
from numcol.core.window import Sizes
from numcol.interop.torch import (
    opaque,  # noqa: F401 (a saved graph may name its operator)
    prepared_windows,
)
from numcol.interop.torch.arguments import SPATIAL, Tensor, both_sides, each_axis, fx_node, is_batched
from numcol.interop.torch.operators import operator_of, spec_of
from numcol.interop.torch.prepared_windows import Declared
from numcol.ops.columns.operation import Col2im, Im2col

__all__ = [
    "AvgPool1d", "AvgPool2d", "AvgPool3d", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d",
    "ConvTranspose3d", "Fold", "MaxPool1d", "MaxPool2d", "MaxPool3d", "Unfold", "avg_pool1d", "avg_pool2d",
    "avg_pool3d", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "fold", "max_pool1d", "max_pool2d", "max_pool3d", "unfold",
]  # fmt: skip

_Proxy = torch.fx.Proxy
_im2col, _col2im = map(operator_of, (Im2col, Col2im))


def _rank(default: int, *arguments: Sizes) -> int:
    lengths = [len(argument) for argument in arguments if isinstance(argument, (tuple, list))]
    rank = max(lengths) if lengths else default
    if rank not in SPATIAL:
        raise ValueError(f"kernel_size and the input must have 1 to 3 spatial axes; got {rank}")
    return rank


def _windows(rank: int, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Any:
    """As the operators take them."""
    return (
        each_axis("kernel_size", kernel_size, rank), each_axis("stride", stride, rank),
        both_sides(padding, rank), each_axis("dilation", dilation, rank), "NC" + SPATIAL[rank], None,
        "constant", False,
    )  # fmt: skip


def _unfolding(input: Tensor, given: tuple[Sizes, ...]) -> tuple[bool, Any]:
    """Whether the input has a batch, and the windows."""
    ndim = getattr(input, "ndim", 4)
    rank = _rank(ndim - 2 if ndim > 3 else ndim - 1, *given)
    return is_batched("input", input, rank + 2), _windows(rank, *given)


def _folding(input: Tensor, given: tuple[Sizes, ...]) -> tuple[bool, tuple[int, ...], Any]:
    """Whether the input has a batch, the result's shape with one, and the windows."""
    rank, batched = _rank(2, *given), is_batched("input", input, 3)
    windows, taps = _windows(rank, *given[1:]), 1
    for size in windows[0]:
        taps *= size
    if taps < 1 or input.shape[-2] % taps:
        raise ValueError(
            f"input must have a multiple of kernel_size's {taps} taps along its last axis but one; "
            f"got shape {tuple(input.shape)}"
        )
    shape = (
        input.shape[0] if batched else 1,
        input.shape[-2] // taps,
        *each_axis("output_size", given[0], rank),
    )
    return (
        batched,
        tuple(map(int, shape)) if torch.jit.is_tracing() else shape,
        windows,
    )  # tracing makes tensors


def _declared_unfold(input: Tensor, given: tuple[Sizes, ...]) -> "Declared | None":
    batched, windows = _unfolding(input, given)
    return Declared(Im2col, spec_of(Im2col, 0, *windows)) if batched else None


def _declared_fold(input: Tensor, given: tuple[Sizes, ...]) -> "Declared | None":
    batched, shape, windows = _folding(input, given)
    return Declared(Col2im, spec_of(Col2im, shape, "sum", *windows)) if batched else None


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
        return fx_node(unfold, input, kernel_size, dilation, padding, stride, backend=backend)
    given = kernel_size, dilation, padding, stride
    if (cols := prepared_windows.call(_declared_unfold, input, given, backend)) is not None:
        return cols
    batched, windows = _unfolding(input, given)
    cols = _im2col(input if batched else input.unsqueeze(0), 0, *windows, backend)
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
        return fx_node(fold, input, output_size, kernel_size, dilation, padding, stride, backend=backend)
    given = output_size, kernel_size, dilation, padding, stride
    if (image := prepared_windows.call(_declared_fold, input, given, backend)) is not None:
        return image
    batched, shape, windows = _folding(input, given)
    image = _col2im(input if batched else input.unsqueeze(0), shape, "sum", *windows, backend)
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
