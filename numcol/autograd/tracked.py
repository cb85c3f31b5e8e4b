"""The public functions, for tensors whose derivatives PyTorch is tracking: in terms of the operators."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numcol import arithmetic, arrays, dtypes
from numcol.autograd import columns, convolution
from numcol.autograd.columns import Windows
from numcol.autograd.convolution import Layer
from numcol.autograd.registry import Tensor
from numcol.conv_geometry import ConvGeometry, Options
from numcol.errors import check_choice
from numcol.frontend import operations
from numcol.frontend import weights as tapers
from numcol.frontend.arguments import check_options, whole_shape
from numcol.frontend.conv_operations import FORWARD, GRAD_IMAGE, GRAD_WEIGHT, Typed
from numcol.frontend.conv_operations import convolution as checked_convolution
from numcol.geometry import Geometry
from numcol.window import Slide, Window


def _steps(slides: Sequence[Slide]) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
    """Stride, padding and dilation, as the operators take them."""
    padding = tuple(pad for slide in slides for pad in (slide.before, slide.after))
    return tuple(slide.stride for slide in slides), padding, tuple(slide.dilation for slide in slides)


def _windows(shape: Sequence[int], window: Window, *options: Any) -> tuple[Geometry, Windows]:
    layout, order, pad_mode, flip, backend = options
    check_options(layout, order, pad_mode, flip)
    geometry = Geometry(tuple(shape), window, layout, order, pad_mode, flip)
    steps = _steps(geometry.slides)
    return geometry, Windows(
        geometry.kernel_shape, *steps, geometry.layout, order, pad_mode, bool(flip), backend
    )


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, torch.Tensor):
        return value
    array = arrays.read(value, name)
    return torch.from_numpy(array.numpy().copy()) if array.device == arrays.HOST else torch.as_tensor(value)


def _torch_dtype(dtype: np.dtype) -> Any:
    if not (dtypes.is_float(dtype) or dtypes.is_complex(dtype)):
        raise ValueError(
            f"dtype must be a float for a result that requires grad; got {dtype}: detach the input"
        )
    return getattr(torch, dtype.name)


def im2col(image: Tensor, window: Window, pad_value: Any, *options: Any) -> Tensor:
    dtype = dtypes.as_dtype(image.dtype)
    pad = np.frombuffer(dtypes.scalar_bytes("pad_value", pad_value, dtype), dtype).item()
    return columns.im2col(image, pad, *_windows(image.shape, window, *options)[1])


class _WithValue(torch.autograd.Function):
    """One tensor's values, with another's derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tracked: Tensor, exact: Tensor) -> Tensor:
        return exact.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, unused: Tensor) -> Tensor:
        return tangent


def _tap_weights(weights: Any, cols: Tensor, geometry: Geometry) -> Tensor:
    """One for each entry of the columns."""
    shape, real = geometry.kernel_shape, dtypes.real_part(dtypes.as_dtype(cols.dtype))
    if isinstance(weights, str):
        taps = torch.tensor(tapers.taper(weights, shape, real))
    else:
        taps = _as_tensor(weights, "weights")
        tapers.checked_weights(np.array(taps.detach().tolist()), shape, real)
    atoms = [atom for atoms in geometry.order for atom in atoms]
    taps = taps.to(cols.device, _torch_dtype(real)).reshape(
        [geometry.extents[a] if a[0] == "K" else 1 for a in atoms]
    )
    return taps.expand([geometry.extents[atom] for atom in atoms]).reshape(geometry.cols_shape)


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
    geometry, windows = _windows(shape := whole_shape("image_shape", image_shape), window, *options)
    extreme = check_choice("reduce", reduce, dtypes.REDUCTIONS) in ("max", "min")
    given, weighted = dtypes.as_dtype(cols.dtype), weights is not None
    result = dtypes.default_result(given, reduce, weighted) if dtype is None else dtypes.as_dtype(dtype)
    reduction = given, result, reduce, weighted, False
    operations.col2im_operation(
        tuple(cols.shape), shape, window, *options[:-1], reduction, b""
    )  # to check them
    if reduce == "sum" and weights is None and result == given:
        return columns.col2im(cols, shape, "sum", *windows)

    def summed(entries: Tensor) -> Tensor:
        return columns.col2im(entries, shape, "sum", *windows)

    wanted = _torch_dtype(result)
    cols = cols.to(_torch_dtype(arithmetic.working(arithmetic.promote(given, result))))
    if extreme:
        exact = columns.col2im(cols.detach(), shape, reduce, *windows)
        shares = (cols == columns.im2col(exact, 0, *windows)).to(cols.dtype)
        total = _WithValue.apply(summed(cols * shares) / summed(shares).clamp(min=1), exact)
        counts = summed(cols.new_ones(()).expand(cols.shape))
    else:
        shares = (
            torch.real(cols).new_ones(()).expand(cols.shape)
            if weights is None
            else _tap_weights(weights, cols, geometry)
        )
        total = summed(cols if weights is None else cols * shares)
        if reduce == "sum":
            return total.to(wanted)
        counts = summed(shares)
        total = total / torch.where(counts == 0, 1, counts)
    fill = np.frombuffer(dtypes.scalar_bytes("fill_value", fill_value, result), result).item()
    return torch.where(counts == 0, fill, total).to(wanted)


def _bias_in_layout(bias: Any, geometry: ConvGeometry, shape: Sequence[int]) -> Any:
    if not getattr(bias, "ndim", 0):
        return bias
    sizes = {letter: size for letter, size in zip(geometry.layout, shape, strict=True) if letter in "GC"}
    bias = bias.reshape([sizes[letter] for letter in "GC" if letter in sizes])
    return (bias.T if list(sizes) == ["C", "G"] else bias).reshape(
        [sizes.get(letter, 1) for letter in geometry.layout]
    )


def conv(
    kind: str, given: Sequence[Any], options: Options, extra: Any, epilogue: Any, dtype: Any, backend: Any
) -> Tensor:
    """`given` has the two factors, and then any bias."""
    tensors: list[Any] = [
        value if isinstance(value, int | float | complex) else _as_tensor(value, "weight or bias")
        for value in given
    ]
    inputs = tuple(
        Typed(tuple(value.shape), dtypes.as_dtype(value.dtype))
        if isinstance(value, torch.Tensor)
        else Typed((), type(value), True)
        for value in tensors
    )
    result = None if dtype is None else dtypes.as_dtype(dtype)
    operation = checked_convolution(kind, inputs, len(given) > 2, options, extra, epilogue, result)
    geometry, wanted = operation.geometry, _torch_dtype(operation.dtype)
    common = _torch_dtype(
        functools.reduce(arithmetic.promote, (inputs[0].dtype, inputs[1].dtype, operation.dtype))
    )
    first, second = (factor.to(common) for factor in tensors[:2])
    bias: Any = tensors[2] if len(given) > 2 else None
    layer = Layer(
        *_steps(geometry.slides), options.groups, geometry.layout, geometry.weight_layout, options.pad_mode,
        bool(options.flip), options.rounding, bool(options.fastmath), backend,
    )  # fmt: skip
    if kind == FORWARD:
        fused = getattr(bias, "ndim", 0) == 1 and "G" not in geometry.layout and bias.dtype == common
        value = convolution.conv(first, second, bias if fused else None, *layer)
        bias = None if fused else bias
    elif kind in (GRAD_IMAGE, GRAD_WEIGHT):
        value = (convolution.grad_image if kind == GRAD_IMAGE else convolution.grad_weight)(
            first, second, extra, *layer
        )
    else:
        # An output padding as long as the stride has room for more windows, which hold zeros.
        whole = layer.geometry(operation.shape, second.shape).result_shape
        if whole != first.shape:
            first = torch.nn.functional.pad(
                first, [p for a, b in zip(whole[::-1], first.shape[::-1], strict=True) for p in (0, a - b)]
            )
        value = convolution.grad_image(first, second.conj(), operation.shape, *layer)
    if bias is not None:
        value = value + _bias_in_layout(bias, geometry, operation.shape)
    return (getattr(torch.nn.functional, epilogue)(value) if epilogue else value).to(wanted)
