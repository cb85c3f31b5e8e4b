"""PyTorch's convolutional modules, on numcol's kernels. `numcol.compat.torch` exports them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from numcol.compat import torch_convolutions as functions
from numcol.interop.torch.arguments import Tensor, each_axis, fx_node
from numcol.interop.torch.conv_arguments import padding_of, transposed_sizes


class WithBackend(torch.nn.Module):
    """Takes the arguments of PyTorch's module, and `backend`."""

    _function: Callable[..., Any]
    backend: str | None = None  # for a module of PyTorch's whose class was replaced

    def __init__(self, *arguments: Any, backend: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.backend = backend


class _Conv(WithBackend):
    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            pads = padding_of(padding, self.kernel_size, self.stride, self.dilation)
            last_axis_first = [pad for at in range(len(pads), 0, -2) for pad in pads[at - 2 : at]]
            input, padding = torch.nn.functional.pad(input, last_axis_first, self.padding_mode), 0
        return self._function(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            backend=self.backend,
        )


def output_padding_for(input: Tensor, output_size: Any, default: Any, *window: Sequence[int]) -> Any:
    """`window` has the kernel's size, the stride, the padding and the dilation."""
    if output_size is None:
        return default
    if isinstance(input, torch.fx.Proxy):
        return fx_node(output_padding_for, input, output_size, default, *window)
    kernel, stride, padding, dilation = window
    rank = len(kernel)
    if len(output_size) not in (rank, input.ndim):
        raise ValueError(f"output_size must have {rank} or {input.ndim} elements; got {output_size}")
    wanted = each_axis("output_size", tuple(output_size)[-rank:], rank)
    least = transposed_sizes(input, kernel, stride, padding, dilation)
    extras = tuple([size - low for size, low in zip(wanted, least, strict=True)])
    for extra, step in zip(extras, stride, strict=True):
        if not 0 <= extra < step:
            most = [low + step - 1 for low, step in zip(least, stride, strict=True)]
            raise ValueError(
                f"output_size must lie between {least} and {most} for an input of shape "
                f"{tuple(input.shape)}; got {output_size}"
            )
    return extras


class _ConvTranspose(WithBackend):
    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f'padding_mode must be "zeros" for a transpose; got {self.padding_mode!r}')
        stride, padding, dilation = self.stride, self.padding, self.dilation
        extras = output_padding_for(
            input, output_size, self.output_padding, self.kernel_size, stride, padding, dilation
        )
        return self._function(
            input,
            self.weight,
            self.bias,
            stride,
            padding,
            extras,
            self.groups,
            dilation,
            backend=self.backend,
        )


class Conv1d(_Conv, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, through `conv1d`."""

    _function = staticmethod(functions.conv1d)


class Conv2d(_Conv, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, through `conv2d`."""

    _function = staticmethod(functions.conv2d)


class Conv3d(_Conv, torch.nn.Conv3d):
    """`torch.nn.Conv3d`, through `conv3d`."""

    _function = staticmethod(functions.conv3d)


class ConvTranspose1d(_ConvTranspose, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, through `conv_transpose1d`."""

    _function = staticmethod(functions.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, through `conv_transpose2d`."""

    _function = staticmethod(functions.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, through `conv_transpose3d`."""

    _function = staticmethod(functions.conv_transpose3d)
