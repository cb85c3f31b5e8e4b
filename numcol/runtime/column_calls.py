"""im2col and col2im on arrays in memory: reading their arguments."""

from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import WindowKey, check_flag, check_options, whole_shape
from numcol.core.errors import check_choice
from numcol.ops.columns import operation as operations
from numcol.ops.columns import weights as tapers
from numcol.runtime import arrays, dispatch, transfer
from numcol.runtime.arrays import Array


def checked_im2col(
    source: Array, window: WindowKey, layout: Any, order: Any, pad_mode: Any, flip: Any, pad_value: Any
) -> operations.Im2col:
    check_options(layout, order, pad_mode, flip)
    pad = b""
    if type(pad_value) is not int or pad_value:
        dtypes.check_movable("image", source.dtype)
        pad = dtypes.scalar_bytes("pad_value", pad_value, source.dtype)
    return operations.im2col_operation(source.shape, source.dtype, window, layout, order, pad_mode, pad, flip)


def im2col(
    image: Any, window: WindowKey, layout: Any, order: Any, pad_mode: Any = "constant", flip: Any = False,
    pad_value: Any = 0, out: Any = None, backend: Any = None,
) -> Any:  # fmt: skip
    source = arrays.read(image, "image")
    operation = checked_im2col(source, window, layout, order, pad_mode, flip, pad_value)
    return dispatch.run(operation, source, out, None if out is None else arrays.view(out, "out"), backend)


def checked_col2im(
    source: Array, image_shape: Any, window: WindowKey, layout: Any, order: Any, pad_mode: Any, flip: Any,
    reduce: Any, weights: Any, fill_value: Any, dtype: Any, target: Array | None, accumulate: Any,
) -> tuple[operations.Col2im, np.ndarray | None]:  # fmt: skip
    """With the weights' values, if there are any."""
    taps = weights if weights is None or isinstance(weights, str) else arrays.read(weights, "weights")
    check_options(layout, order, pad_mode, flip)
    if type(reduce) is not str:
        check_choice("reduce", reduce, dtypes.REDUCTIONS)
    if accumulate is not False:
        check_flag("accumulate", accumulate)
        if accumulate and target is None:
            raise ValueError("accumulate=True adds to out, so it needs one; got out=None")

    weighted = weights is not None
    if dtype is not None:
        result = dtypes.as_dtype(dtype)
    elif target is not None:
        result = dtypes.native(target.dtype)
    else:
        result = source.library.default_dtype(dtypes.default_result(source.dtype, reduce, weighted))
    fill = b""
    if (type(fill_value) is not int or fill_value) and reduce != "sum":
        dtypes.check_summable("the result", result)
        fill = dtypes.scalar_bytes("fill_value", fill_value, result)

    operation = operations.col2im_operation(
        source.shape, whole_shape("image_shape", image_shape), window, layout, order, pad_mode, flip,
        (source.dtype, result, reduce, weighted, bool(accumulate)), fill,
    )  # fmt: skip
    return operation, _weights(taps, operation) if weighted else None


def _weights(weights: Any, operation: operations.Col2im) -> np.ndarray:
    shape, dtype = operation.geometry.kernel_shape, operation.reduction.accumulator
    if isinstance(weights, str):
        return tapers.taper(weights, shape, dtype)
    return tapers.checked_weights(transfer.to_numpy(weights), shape, dtype)


def col2im(
    cols: Any, image_shape: Any, window: WindowKey, layout: Any, order: Any, pad_mode: Any, flip: Any,
    reduce: Any, weights: Any = None, fill_value: Any = 0, dtype: Any = None, out: Any = None,
    accumulate: Any = False, backend: Any = None,
) -> Any:  # fmt: skip
    source, target = arrays.read(cols, "cols"), None if out is None else arrays.view(out, "out")
    operation, values = checked_col2im(
        source, image_shape, window, layout, order, pad_mode, flip, reduce, weights, fill_value, dtype,
        target, accumulate,
    )  # fmt: skip
    constant = None if values is None else transfer.constant(values, operation.weight_repeats)
    return dispatch.run(operation, source, out, target, backend, constant)
