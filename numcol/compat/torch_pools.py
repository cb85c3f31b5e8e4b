"""PyTorch's max and average pools, as calls of `reduce_windows`. `numcol.compat.torch` exports them."""

import math
import operator
from typing import Any

import torch

from numcol.compat.torch_modules import WithBackend
from numcol.core import dtypes, indexmath
from numcol.core.arguments import as_number, check_flag, is_plain, recent
from numcol.core.window import Sizes, integer
from numcol.interop import routing
from numcol.interop.torch import prepared_windows, sizes
from numcol.interop.torch.arguments import SPATIAL, Tensor, each_axis, has_channels_last
from numcol.interop.torch.observers import check_dense
from numcol.interop.torch.operators import Namespace
from numcol.interop.torch.prepared_windows import Declared
from numcol.ops.windows.base import Sliding
from numcol.ops.windows.reduce import ReduceSpec, ReduceWindows
from numcol.ops.windows.statistic import INDEX
from numcol.runtime.arrays.torch import dtype_of

_NAMES = "kernel_size", "stride", "padding", "dilation"


class _BadPool(ValueError, RuntimeError):
    """PyTorch's class and words, for the programs that catch them, and numcol's class too."""


def _spelt_out(rank: int, window: tuple[Any, ...]) -> tuple[tuple[int, ...], ...]:
    kernel, stride, *rest = window
    if stride is None or (isinstance(stride, tuple | list) and not stride):
        stride = kernel
    try:
        return tuple(
            tuple(integer(name, entry) for entry in each_axis(name, value, rank))
            for name, value in zip(_NAMES, (kernel, stride, *rest), strict=True)
        )
    except ValueError as error:
        raise _BadPool(*error.args) from None


@recent
def _spec(
    rank: int, window: tuple[Any, ...], ceil_mode: bool, layout: str, reduce: str, counts_padding: bool
) -> ReduceSpec:
    kernel, stride, padding, dilation = _spelt_out(rank, window)
    for name, values in ("kernel_size", kernel), ("stride", stride), ("dilation", dilation):
        if min(values) < 1:
            raise _BadPool(f"{name} must be greater than zero, but got {min(values)}")
    if min(padding) < 0:
        raise _BadPool(f"pad must be non-negative, but got padding {padding}")
    if any(pad > taps // 2 for pad, taps in zip(padding, kernel, strict=True)):
        raise _BadPool(
            "pad should be at most half of effective kernel size, and of kernel_size itself, "
            f"but got padding {padding} and kernel_size {kernel}"
        )
    # Under ceil_mode a last window may overhang the padding, as long as it starts in the image.
    pads = tuple(
        (pad, min(pad + step - 1, span - 1) if ceil_mode else pad)
        for pad, step, span in zip(padding, stride, map(indexmath.span, kernel, dilation), strict=True)
    )
    sliding, margins = Sliding(kernel, stride, pads, dilation, layout, "constant"), padding * counts_padding
    return ReduceSpec(sliding, reduce, None, None, False, 1, margins, reduce == "max")


@recent
def _check_shape(shape: tuple[int, ...], sliding: Any) -> None:
    rank = len(sliding.kernel_size)
    if len(shape) not in (rank + 1, rank + 2) or 0 in shape[-rank - 1 :]:
        expected = (
            f"{rank + 1}D or {rank + 2}D (batch mode) tensor with optional 0 dim batch size for input"
            if rank < 3
            else "input's non-batch dimensions to have positive length, in a non-empty 4D or 5D tensor"
        )
        raise _BadPool(f"Expected {expected}, but got shape {shape}")
    for size, kernel, stride, pads, dilation in zip(shape[-rank:], *sliding[:4], strict=True):
        if (windows := indexmath.window_count(size + sum(pads), kernel, stride, dilation)) < 1:
            raise _BadPool(
                f"Invalid computed output size: {windows}. Output size is too small for input of shape "
                f"{shape} and kernel_size {sliding.kernel_size}"
            )


def _checked(
    rank: int,
    input: Tensor,
    window: tuple[Any, ...],
    ceil_mode: Any,
    reduce: str,
    counts_padding: Any = False,
) -> ReduceSpec:
    """As in PyTorch, the result has its channels last in memory if the input has."""
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"input must be a tensor; got {type(input).__name__}")
    check_dense("input", input)
    if type(ceil_mode) is not bool or type(counts_padding) is not bool:
        check_flag("ceil_mode", ceil_mode)
        check_flag("count_include_pad", counts_padding)
    window = (window[0], (), *window[2:]) if window[1] is None else window
    shape, spatial = sizes.of(input), SPATIAL[rank]
    batch = "N" * (len(shape) == rank + 2)
    layout = f"N{spatial}C" if batch and has_channels_last(input) else f"{batch}C{spatial}"
    window = window if is_plain(window) else _spelt_out(rank, window)
    spec: ReduceSpec = _spec(rank, window, bool(ceil_mode), layout, reduce, bool(counts_padding))
    sizes.through_cache(_check_shape, shape, spec.sliding)
    return spec


def _reduced(spec: Any, input: Tensor, backend: str | None, dtype: Any = None) -> Tensor:
    last = spec.sliding.layout[-1] == "C"
    image = input.movedim(1, -1) if last else input
    if dtype is None and image.requires_grad:  # the spec is already in the operator's terms
        result = Namespace(backend).apply(ReduceWindows, spec, image)
    else:
        result = routing.call(ReduceWindows, spec, (image,), dtype, None, backend)
    return result.movedim(-1, 1) if last else result


def _with_lowest_pad(spec: Any, input: Tensor) -> Any:
    """For a max pool whose window may step over the whole image."""
    dilation = spec.sliding.dilation
    if max(dilation) == 1 or not any(map(operator.gt, dilation, sizes.of(input)[-len(dilation) :])):
        return spec
    dtype = dtype_of(input, "input")
    lowest = dtypes.integer_range(dtype)[0] if dtypes.is_integer(dtype) else -math.inf
    return spec._replace(pad_value=as_number("pad_value", lowest))


def _declared(input: Tensor, options: tuple[Any, ...]) -> Declared:
    rank, *others = options
    spec: Any = _with_lowest_pad(_checked(rank, input, *others), input)
    if last := spec.sliding.layout[-1] == "C":
        spec = spec._replace(sliding=spec.sliding._replace(layout="NC" + SPATIAL[rank]))
    return Declared(ReduceWindows, spec, last)


def _max_pool(
    rank: int,
    input: Tensor,
    window: tuple[Any, ...],
    ceil_mode: Any,
    return_indices: Any,
    backend: str | None,
) -> Any:
    values = prepared_windows.call(_declared, input, (rank, window, ceil_mode, "max"), backend)
    if values is not None and not return_indices:
        return values
    spec = _checked(rank, input, window, ceil_mode, "max")
    if values is None:
        values = _reduced(_with_lowest_pad(spec, input), input, backend)
    if not return_indices:
        return values
    return values, _reduced(spec._replace(output=INDEX), input.detach(), backend, torch.int64)


def _avg_pool(
    rank: int, input: Tensor, window: tuple[Any, ...], ceil_mode: Any, count_include_pad: Any, divisor: Any,
    backend: str | None,
) -> Tensor:  # fmt: skip
    options = rank, window, ceil_mode, "mean", count_include_pad
    if divisor is None and (means := prepared_windows.call(_declared, input, options, backend)) is not None:
        return means
    spec = _checked(rank, input, *options[1:])
    if divisor is not None and (divisor := integer("divisor_override", divisor)) == 0:
        raise _BadPool("divisor must be not zero, but got divisor_override=0")
    is_whole = not (input.is_floating_point() or input.is_complex())
    if divisor is None and not is_whole:
        return _reduced(spec, input, backend)
    summing = spec._replace(reduce="sum", margins=())
    if divisor == 1 and not is_whole:
        return _reduced(summing, input, backend)
    sums = _reduced(
        summing, input, backend, torch.int64 if is_whole else torch.promote_types(input.dtype, torch.float32)
    )
    divisor = _counts(spec, input, sums) if divisor is None else divisor
    return torch.div(sums, divisor, rounding_mode="trunc" if is_whole else None).to(input.dtype)


def _counts(spec: Any, input: Tensor, result: Tensor) -> Tensor:
    """Of the taps of each window. PyTorch truncates a mean of integers, where numcol would round it."""
    kernel, stride, pads = spec.sliding[:3]
    counts = result.new_ones(())
    for axis in range(-len(kernel), 0):
        margin = spec.margins[axis] if spec.margins else 0
        starts = torch.arange(result.shape[axis], device=result.device) * stride[axis] - pads[axis][0]
        stops = (starts + kernel[axis]).clamp(max=input.shape[axis] + margin)
        counts = counts[..., None] * (stops - starts.clamp(min=-margin))
    return counts


@routing.public()
def max_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False, *, backend: str | None = None,
) -> Any:  # fmt: skip
    """`torch.nn.functional.max_pool1d`."""
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices, backend)


@routing.public()
def max_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False, *, backend: str | None = None,
) -> Any:  # fmt: skip
    """`torch.nn.functional.max_pool2d`."""
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices, backend)


@routing.public()
def max_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, dilation: Sizes = 1,
    ceil_mode: bool = False, return_indices: bool = False, *, backend: str | None = None,
) -> Any:  # fmt: skip
    """`torch.nn.functional.max_pool3d`."""
    return _max_pool(3, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices, backend)


@routing.public()
def avg_pool1d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, *,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.avg_pool1d`."""
    window = kernel_size, stride, padding, 1
    return _avg_pool(1, input, window, ceil_mode, count_include_pad, None, backend)


@routing.public()
def avg_pool2d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.avg_pool2d`."""
    window = kernel_size, stride, padding, 1
    return _avg_pool(2, input, window, ceil_mode, count_include_pad, divisor_override, backend)


@routing.public()
def avg_pool3d(
    input: Tensor, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None, *,
    backend: str | None = None,
) -> Tensor:  # fmt: skip
    """`torch.nn.functional.avg_pool3d`."""
    window = kernel_size, stride, padding, 1
    return _avg_pool(3, input, window, ceil_mode, count_include_pad, divisor_override, backend)


# The modules try the prepared call first, since the function's own checks take a sixth of its time.
class _MaxPool(WithBackend):
    _rank: int

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        if self.return_indices is False:
            options = self._rank, window, self.ceil_mode, "max"
            if (values := prepared_windows.call(_declared, input, options, self.backend)) is not None:
                return values
        return self._function(input, *window, self.ceil_mode, self.return_indices, backend=self.backend)


class _AvgPool(WithBackend):
    _rank: int

    def forward(self, input: Tensor) -> Any:
        if self._rank == 1 or self.divisor_override is None:
            window = self.kernel_size, self.stride, self.padding, 1
            options = self._rank, window, self.ceil_mode, "mean", self.count_include_pad
            if (means := prepared_windows.call(_declared, input, options, self.backend)) is not None:
                return means
        named = {name: getattr(self, name) for name in self.__constants__}  # PyTorch's list of them
        return self._function(input, **named, backend=self.backend)


class MaxPool1d(_MaxPool, torch.nn.MaxPool1d):
    """`torch.nn.MaxPool1d`, through `max_pool1d`."""

    _function, _rank = staticmethod(max_pool1d), 1


class MaxPool2d(_MaxPool, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d`, through `max_pool2d`."""

    _function, _rank = staticmethod(max_pool2d), 2


class MaxPool3d(_MaxPool, torch.nn.MaxPool3d):
    """`torch.nn.MaxPool3d`, through `max_pool3d`."""

    _function, _rank = staticmethod(max_pool3d), 3


class AvgPool1d(_AvgPool, torch.nn.AvgPool1d):
    """`torch.nn.AvgPool1d`, through `avg_pool1d`."""

    _function, _rank = staticmethod(avg_pool1d), 1


class AvgPool2d(_AvgPool, torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d`, through `avg_pool2d`."""

    _function, _rank = staticmethod(avg_pool2d), 2


class AvgPool3d(_AvgPool, torch.nn.AvgPool3d):
    """`torch.nn.AvgPool3d`, through `avg_pool3d`."""

    _function, _rank = staticmethod(avg_pool3d), 3
