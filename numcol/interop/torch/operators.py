"""The public functions, for PyTorch's dispatcher: in terms of the operators, with sizes that may be symbols.

A call on floats becomes differentiable operators, since its graph may be differentiated later.
Any other is opaque.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.arguments import check_flag
from numcol.core.window import Window, as_window, integers
from numcol.interop import handles
from numcol.interop.torch import convolution, opaque, sizes, tracked
from numcol.interop.torch.registry import Tensor
from numcol.jit import epilogue
from numcol.ops.conv.operation import FACTORS, FORWARD, TRANSPOSE
from numcol.runtime import conv_calls
from numcol.runtime.arrays.torch import dtype_of, is_recording, refuse_tracked, tracks_gradients


def _is_differentiable(tensors: Sequence[Any], result: np.dtype) -> bool:
    """PyTorch has little arithmetic in float8."""
    if any(isinstance(tensor, torch.Tensor) and tracks_gradients(tensor) for tensor in tensors):
        return True
    kinds = dtypes.as_dtype(tensors[0].dtype), result
    return all(dtypes.is_complex(kind) or (dtypes.is_float(kind) and kind.itemsize > 1) for kind in kinds)


def _refuse_tracked(names: Sequence[str], values: Sequence[Any]) -> None:
    for name, value in zip(names, values, strict=False):
        if isinstance(value, torch.Tensor):
            refuse_tracked(value, name)


def _result_dtype(dtype: Any, out: Tensor | None) -> Any:
    return dtype_of(out, "out") if dtype is None and out is not None else dtype


def _delivered(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    refuse_tracked(out, "out")
    if sizes.of(out) != sizes.of(result):
        raise ValueError(f"out must have shape {sizes.of(result)}; got {sizes.of(out)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out must have dtype {result.dtype}; got {out.dtype}")
    if out.device != result.device:
        raise ValueError(f"out must be on {result.device}, like the input; got a tensor on {out.device}")
    return out.copy_(result)


def _im2col(image: Tensor, *, pad_value: Any, out: Tensor | None, **options: Any) -> Tensor:
    if out is not None:
        refuse_tracked(image, "image")
    window, placing = _window_and_placing(**options)
    return tracked.im2col(image, window, pad_value, *placing)


def _window_and_placing(
    kernel_size: Any, stride: Any, padding: Any, dilation: Any, layout: Any, order: Any, pad_mode: Any,
    flip: Any, backend: Any,
) -> tuple[Window, tuple[Any, ...]]:  # fmt: skip
    return as_window(kernel_size, stride, padding, dilation), (layout, order, pad_mode, flip, backend)


def _col2im(
    cols: Tensor, *, image_shape: Any, reduce: Any, weights: Any, fill_value: Any, dtype: Any,
    out: Tensor | None, accumulate: Any, **options: Any,
) -> Tensor:  # fmt: skip
    check_flag("accumulate", accumulate)
    if accumulate and out is None:
        raise ValueError("accumulate=True adds to out, so it needs one; got out=None")
    window, placing = _window_and_placing(**options)
    dtype, weighted = _result_dtype(dtype, out), weights is not None
    geometry, windows, result = tracked.checked_col2im(
        cols, image_shape, window, reduce, weighted, dtype, placing
    )
    if out is None and _is_differentiable([cols, weights], result):
        return tracked.col2im(cols, image_shape, window, reduce, weights, fill_value, dtype, *placing)
    _refuse_tracked(["cols", "weights"], [cols, weights])
    if weighted and not isinstance(weights, str):
        weights = tracked.as_tensor(weights, "weights")
    fill = 0 if reduce == "sum" else tracked.number("fill_value", fill_value, result)
    return opaque.call(
        "col2im",
        geometry.image_shape,
        result,
        0,
        cols,
        windows,
        [reduce, weights, fill],
        out if accumulate else None,
    )


def _conv(
    kind: str, *given: Any, stride: Any, padding: Any, dilation: Any, groups: Any, layout: Any,
    weight_layout: Any, pad_mode: Any, flip: Any, compute_dtype: Any, fastmath: Any, dtype: Any,
    out: Tensor | None, backend: Any, operands: Any = (), **own: Any,
) -> Tensor:  # fmt: skip
    """`own` has the options that not every kind takes."""
    options = conv_calls.options(
        stride, padding, dilation, groups, layout, weight_layout, pad_mode, flip, compute_dtype, fastmath
    )
    function, extra = own.pop("epilogue", None), None
    for name, value in own.items():
        extra = integers(name, value, 0) if kind == TRANSPOSE else sizes.whole_shape(name, value)
    given, dtype = given[:2] if given[-1] is None else given, _result_dtype(dtype, out)
    inputs, taken = tracked.as_inputs(kind, given, operands), epilogue.take(function)
    operation = tracked.checked_conv(kind, inputs, len(given) > 2, options, extra, taken, dtype)
    if out is None and not callable(function) and _is_differentiable(inputs, operation.dtype):
        return tracked.conv(kind, inputs, options, extra, taken, dtype, backend)
    _refuse_tracked(operation.names, inputs)
    return opaque.call(
        "conv", operation.shape, operation.dtype, convolution.operations(operation.geometry), kind,
        [*inputs[: len(given)], None][:3], inputs[len(given) :], options,
        extra if kind == TRANSPOSE else None, function, backend,
    )  # fmt: skip


def _call_layer(image: Tensor, *, handle: str, operands: Any, out: Tensor | None) -> Tensor:
    layer = handles.find(handle)
    if is_recording():
        handles.keep(handle)
    image, *operands = tracked.as_inputs(FORWARD, [image], operands)
    inputs = [image, *layer._parameters, *operands]
    operation = tracked.checked_conv(
        FORWARD, inputs, len(layer._parameters) > 1, layer._options, None, epilogue.take(layer._epilogue),
        _result_dtype(layer._dtype, out),
    )  # fmt: skip
    _refuse_tracked(operation.names, inputs)
    count = convolution.operations(operation.geometry)
    return opaque.call(
        "layer", operation.shape, operation.dtype, count, handle, image, operands, out is not None
    )


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "im2col": _im2col,
    "col2im": _col2im,
    "_call_layer": _call_layer,
}
_FUNCTIONS |= {kind: functools.partial(_conv, kind) for kind in FACTORS}


def call(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    """Of the public function of that name."""
    options = {key: value if key.endswith("_shape") else sizes.fixed(value) for key, value in options.items()}
    return _delivered(_FUNCTIONS[name](*map(sizes.fixed, arguments), **options), options["out"])
