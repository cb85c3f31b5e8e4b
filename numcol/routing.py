"""Calls on arrays that are no plain memory: Dask's get a lazy result, and tracked tensors a derivative.

Reading such an array raises `Lazy` or `Tracked`, so an ordinary call pays nothing for this.
"""

from typing import Any

from numcol import arrays, epilogue
from numcol.conv_geometry import Options
from numcol.errors import Lazy
from numcol.frontend import column_calls
from numcol.frontend.arguments import WindowKey, keyed_window
from numcol.frontend.conv_operations import FORWARD

Four = tuple[Any, Any, Any, Any]


def _taker(refusal: Exception, first: Any, can_defer: bool, can_differentiate: bool) -> Any:
    """The module that takes the call. The refusal stands unless the first argument is of its library."""
    if isinstance(refusal, Lazy):
        if can_defer and arrays.is_dask(first):
            from numcol import chunked

            return chunked
    elif can_differentiate and arrays.is_tensor(first):
        from numcol.autograd import tracked

        return tracked
    raise refusal


def im2col(
    refusal: Exception, image: Any, window: WindowKey, options: Four, pad_value: Any, out: Any,
    backend: Any,
) -> Any:  # fmt: skip
    """`options` are the layout, the order, the pad mode and the flip."""
    taker = _taker(refusal, image, True, out is None)
    if not isinstance(refusal, Lazy):
        return taker.im2col(image, keyed_window(window), pad_value, *options, backend)
    source = taker.outline(image, "image", out)
    return taker.im2col(column_calls.checked_im2col(source, window, *options, pad_value), source, backend)


def col2im(
    refusal: Exception, cols: Any, image_shape: Any, window: WindowKey, options: Four,
    reduction: Four, out: Any, accumulate: Any, backend: Any,
) -> Any:  # fmt: skip
    """`reduction` has `reduce`, the weights, the fill value and the dtype."""
    taker = _taker(refusal, cols, True, out is None and not accumulate)
    if not isinstance(refusal, Lazy):
        return taker.col2im(cols, image_shape, keyed_window(window), *reduction, *options, backend)
    source, (_, _, pad_mode, _), (reduce, _, fill_value, _) = (
        taker.outline(cols, "cols", out),
        options,
        reduction,
    )
    operation, weights = column_calls.checked_col2im(
        source, image_shape, window, *options, *reduction, None, accumulate
    )
    return taker.col2im(
        operation, source, backend, pad_mode=pad_mode, reduce=reduce, weights=weights, fill_value=fill_value
    )


def convolve(
    refusal: Exception, kind: str, given: tuple[Any, ...], operands: Any, options: Options, extra: Any,
    function: Any, dtype: Any, out: Any, backend: Any,
) -> Any:  # fmt: skip
    plain = out is None and not callable(function) and isinstance(operands, tuple | list) and not operands
    taker = _taker(refusal, given[0], kind == FORWARD, plain)
    given = given[:2] if given[-1] is None else given
    if isinstance(refusal, Lazy):
        return taker.conv(given, operands, options, function, dtype, out, backend)
    return taker.conv(kind, given, options, extra, epilogue.take(function), dtype, backend)
