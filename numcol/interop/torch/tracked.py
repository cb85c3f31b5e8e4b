"""The public functions, for tensors whose derivatives PyTorch is tracking: in terms of the operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.arguments import check_options
from numcol.core.errors import check_choice
from numcol.core.layout import spatial_letters
from numcol.core.window import Window, WindowDim
from numcol.interop.torch import columns, convolution, sizes
from numcol.interop.torch.columns import Windows
from numcol.interop.torch.convolution import Layer
from numcol.interop.torch.observers import is_dispatched
from numcol.interop.torch.registry import Tensor
from numcol.jit import arithmetic
from numcol.jit.epilogue import NeedsConstants, settled
from numcol.ops.columns import operation as operations
from numcol.ops.columns import weights as tapers
from numcol.ops.columns.geometry import Geometry
from numcol.ops.conv.geometry import ConvGeometry, Options
from numcol.ops.conv.operation import FACTORS, FORWARD, GRAD_IMAGE, GRAD_WEIGHT, Convolution
from numcol.ops.conv.operation import convolution as checked_convolution
from numcol.runtime import arrays, conv_calls, transfer
from numcol.runtime.arrays.torch import dtype_of, torch_dtype


def _steps(dims: Sequence[WindowDim]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """Stride, padding and dilation, as the operators take them."""
    padding = tuple(int(pad) for dim in dims for pad in (dim.before, dim.after))
    return tuple(dim.stride for dim in dims), padding, tuple(dim.dilation for dim in dims)


def _windows(shape: Sequence[int], window: Window, *options: Any) -> tuple[Geometry, Windows]:
    layout, order, pad_mode, flip, backend = options
    check_options(layout, order, pad_mode, flip)
    geometry = Geometry(tuple(shape), window, layout, order, pad_mode, flip)
    steps = _steps(geometry.dims)
    return geometry, Windows(
        geometry.kernel_shape, *steps, geometry.layout, order, pad_mode, bool(flip), backend
    )


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = arrays.read(value, name)
    if array.device != arrays.HOST:
        return torch.as_tensor(value)
    dtypes.check_summable(name, array.dtype)
    values, dtype = array.numpy().copy(), torch_dtype(array.dtype)
    if dtypes.is_small_float(array.dtype):  # PyTorch reads none of ml_dtypes'
        return torch.from_numpy(values.astype(np.float32)).to(dtype)
    return torch.from_numpy(values)


def number(name: str, value: Any, dtype: np.dtype) -> Any:
    """As a Python number that `dtype` holds."""
    return np.frombuffer(dtypes.scalar_bytes(name, value, dtype), dtype).item()


def _at_its_size(image: Tensor, padding: Any, layout: str, dims: Sequence[WindowDim]) -> Tensor:
    """`jit.trace` has no guards: where the pads depend on the size, its graph must fail on another."""
    if not (torch._C._is_tracing() and padding in ("same", "same_lower", "cover")):
        return image
    for letter, dim in zip(spatial_letters(layout), dims, strict=True):
        if dim.stride > 1:
            image = image.unflatten(axis := layout.index(letter), (1, dim.size)).squeeze(axis)
    return image


def _torch_dtype(dtype: np.dtype) -> Any:
    if not (dtypes.is_float(dtype) or dtypes.is_complex(dtype)):
        raise ValueError(
            f"dtype must be a float for a result that requires grad; got {dtype}: detach the input"
        )
    return getattr(torch, dtype.name)


def im2col(image: Tensor, window: Window, pad_value: Any, *options: Any) -> Tensor:
    pad = number("pad_value", pad_value, dtype_of(image, "image"))
    geometry, windows = _windows(sizes.of(image), window, *options)
    return columns.im2col(_at_its_size(image, window.padding, geometry.layout, geometry.dims), pad, *windows)


def _values(weights: Any, taps: Tensor) -> np.ndarray:
    """To check. A tensor that the dispatcher watches may have none, and zeros stand in for them."""
    if weights is not taps:
        return transfer.to_numpy(arrays.read(weights, "weights"))
    if is_dispatched(taps):
        return np.zeros([int(size) for size in sizes.of(taps)], dtype_of(taps, "weights"))
    return np.array(taps.detach().tolist())


def _tap_weights(weights: Any, cols: Tensor, geometry: Geometry) -> Tensor:
    """One for each entry of the columns."""
    shape, real = geometry.kernel_shape, dtypes.real_part(dtypes.as_dtype(cols.dtype))
    if isinstance(weights, str):
        taps = torch.tensor(tapers.taper(weights, shape, real))
    else:
        taps = as_tensor(weights, "weights")
        tapers.checked_weights(_values(weights, taps), shape, real)
    atoms = [atom for atoms in geometry.order for atom in atoms]
    taps = taps.to(cols.device, _torch_dtype(real)).reshape(
        [geometry.extents[a] if a[0] == "K" else 1 for a in atoms]
    )
    return taps.expand([geometry.extents[atom] for atom in atoms]).reshape(geometry.cols_shape)


def checked_col2im(
    cols: Tensor, image_shape: Any, window: Window, reduce: Any, weighted: bool, dtype: Any,
    options: Sequence[Any],
) -> tuple[Geometry, Windows, np.dtype]:  # fmt: skip
    """With the result's dtype."""
    shape, given = sizes.whole_shape("image_shape", image_shape), dtype_of(cols, "cols")
    check_choice("reduce", reduce, dtypes.REDUCTIONS)
    result = dtypes.default_result(given, reduce, weighted) if dtype is None else dtypes.as_dtype(dtype)
    check_options(*options[:-1])
    reduction = given, result, reduce, weighted, False
    sizes.through_cache(
        operations.col2im_operation, sizes.of(cols), shape, window, *options[:-1], reduction, b""
    )
    return *_windows(shape, window, *options), result


def col2im(
    cols: Tensor,
    image_shape: Any,
    window: Window,
    reduce: str,
    weights: Any,
    fill_value: Any,
    dtype: Any,
    *options: Any,
) -> Tensor:
    """Every reduction is a weighted sum: the taps that tie for a maximum share its gradient evenly."""
    geometry, windows, result = checked_col2im(
        cols, image_shape, window, reduce, weights is not None, dtype, options
    )
    shape, given, extreme = geometry.image_shape, dtypes.as_dtype(cols.dtype), reduce in ("max", "min")
    if reduce == "sum" and weights is None and result == given:
        return columns.col2im(cols, shape, "sum", *windows)

    def summed(entries: Tensor) -> Tensor:
        return columns.col2im(entries, shape, "sum", *windows)

    wanted = _torch_dtype(result)
    cols = cols.to(_torch_dtype(arithmetic.working(arithmetic.promote(given, result))))
    if extreme:
        exact = columns.col2im(cols.detach(), shape, reduce, *windows)
        ties = cols == columns.im2col(exact, 0, *windows)
        # These zeros carry the derivatives, and leave the value as it is. So does an infinity's opposite.
        carriers = torch.where(ties, torch.where(cols.isinf(), 0, cols.detach()) - cols, 0)
        total = exact - summed(carriers) / summed(ties.to(cols.dtype)).clamp(min=1)
        counts = summed(cols.new_ones(()).expand(cols.shape))
    else:
        shares = (
            torch.real(cols).new_ones(()).expand(cols.shape)
            if weights is None
            else _tap_weights(weights, cols, geometry)
        )
        if weights is not None:  # a tap of weight zero does not count, whatever it holds
            cols = torch.where((shares == 0) & ~cols.isfinite(), 0, cols) * shares
        total = summed(cols)
        if reduce == "sum":
            return total.to(wanted)
        counts = summed(shares)
        total = total / torch.where(counts == 0, 1, counts)
    return torch.where(counts == 0, number("fill_value", fill_value, result), total).to(wanted)


def _bias_in_layout(bias: Any, geometry: ConvGeometry, shape: Sequence[int]) -> Any:
    if not getattr(bias, "ndim", 0):
        return bias
    lengths = {letter: size for letter, size in zip(geometry.layout, shape, strict=True) if letter in "GC"}
    bias = bias.reshape([lengths[letter] for letter in "GC" if letter in lengths])
    return (bias.T if list(lengths) == ["C", "G"] else bias).reshape(
        [lengths.get(letter, 1) for letter in geometry.layout]
    )


def as_inputs(kind: str, given: Sequence[Any], operands: Any = ()) -> list[Any]:
    """The factors, any bias and the operands: each a tensor, or past the factors a Python number."""

    def read(value: Any, name: str) -> Any:
        if type(value) in (bool, int, float, complex) and name not in FACTORS[kind]:
            return value
        tensor = as_tensor(value, name)
        return tensor if tensor is value or tensor.ndim else tensor.to(given[0].device)

    return [*map(read, given, (*FACTORS[kind], "bias")), *conv_calls.read_operands(operands, read)]


def checked_conv(
    kind: str, inputs: Sequence[Any], biased: bool, options: Options, extra: Any, taken: Any, dtype: Any
) -> Convolution:
    types = tuple(
        (sizes.of(value), dtype_of(value, "each tensor"), False)
        if isinstance(value, torch.Tensor)
        else conv_calls.typed(value)
        for value in inputs
    )
    result = None if dtype is None else dtypes.as_dtype(dtype)
    try:
        operation: Convolution = sizes.through_cache(
            checked_convolution, kind, types, biased, options, extra, taken, result
        )
    except NeedsConstants:
        return checked_conv(kind, inputs, biased, options, extra, settled(taken.whole), dtype)
    return operation


def conv(
    kind: str, given: Sequence[Any], options: Options, extra: Any, epilogue: Any, dtype: Any, backend: Any
) -> Tensor:
    """`given` has the two factors, and then any bias."""
    tensors = as_inputs(kind, given)
    operation = checked_conv(kind, tensors, len(given) > 2, options, extra, epilogue, dtype)
    inputs = operation.inputs
    geometry, wanted = operation.geometry, _torch_dtype(operation.dtype)
    common = _torch_dtype(
        functools.reduce(arithmetic.promote, (inputs[0].dtype, inputs[1].dtype, operation.dtype))
    )
    first, second = (factor.to(common) for factor in tensors[:2])
    bias: Any = tensors[2] if len(given) > 2 else None
    layer = Layer(
        *_steps(geometry.dims), options.groups, geometry.layout, geometry.weight_layout, options.pad_mode,
        bool(options.flip), options.rounding, bool(options.fastmath), backend,
    )  # fmt: skip
    if kind == FORWARD:
        fused = getattr(bias, "ndim", 0) == 1 and "G" not in geometry.layout and bias.dtype == common
        first = _at_its_size(first, options.padding, geometry.layout, geometry.dims)
        value = convolution.conv(first, second, bias if fused else None, *layer)
        bias = None if fused else bias
    elif kind in (GRAD_IMAGE, GRAD_WEIGHT):
        value = (convolution.grad_image if kind == GRAD_IMAGE else convolution.grad_weight)(
            first, second, extra, *layer
        )
    else:
        # An output padding as long as the stride has room for more windows, which hold zeros.
        whole = layer.geometry(operation.shape, inputs[1].shape).result_shape
        if whole != (have := inputs[0].shape):
            first = torch.nn.functional.pad(
                first, [p for a, b in zip(whole[::-1], have[::-1], strict=True) for p in (0, a - b)]
            )
        value = convolution.grad_image(first, second.conj(), operation.shape, *layer)
    if bias is not None:
        value = value + _bias_in_layout(bias, geometry, operation.shape)
    return (getattr(torch.nn.functional, epilogue)(value) if epilogue else value).to(wanted)
