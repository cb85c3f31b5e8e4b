"""Calls on arrays that are no plain memory: Dask's get a lazy result, and tracked tensors a derivative.

Reading such an array raises `Lazy` or `Tracked`, so an ordinary call pays nothing for this. PyTorch's
tracers, modes and transforms leave no mark on the arrays, so a call first asks `is_observed`.
"""

import sys
from collections.abc import Callable
from typing import Any

from numcol.core import floors
from numcol.core.arguments import WindowKey, keyed_window
from numcol.core.errors import Lazy
from numcol.jit import epilogue
from numcol.ops.conv.geometry import Options
from numcol.ops.conv.operation import FORWARD
from numcol.runtime import arrays, column_calls

Four = tuple[Any, Any, Any, Any]
_checks: dict[type, Callable[..., bool] | None] = {}


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing this call. It traces NumPy's arrays too."""
    try:
        return sys.modules["torch"].compiler.is_dynamo_compiling()
    except (KeyError, AttributeError):
        return False


def _check_for(first: Any) -> Callable[..., bool] | None:
    if not (arrays.is_tensor(first) or isinstance(first, getattr(sys.modules.get("torch.fx"), "Proxy", ()))):
        return None
    from numcol.interop.torch.observers import is_observed

    return is_observed


def is_observed(first: Any, second: Any, third: Any, out: Any, autocasts: bool) -> bool:
    """Whether PyTorch must see a call with these arrays. If so, `observed` makes it."""
    if "torch._dynamo" in sys.modules and is_compiling():
        return True
    try:
        check = _checks[type(first)]
    except KeyError:
        check = _checks[type(first)] = _check_for(first)
    return check is not None and check(first, second, third, out, autocasts)


def observed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """`function` is the public one, which may be called again once an observer has stepped aside."""
    if is_compiling():
        from numcol.interop.torch import compiled

        return compiled.call(function, arguments, options)
    from numcol.interop.torch import interception

    return interception.call(function, arguments, options)


def _taker(refusal: Exception, first: Any, can_defer: bool, can_differentiate: bool) -> Any:
    """The module that takes the call. The refusal stands unless the first argument is of its library."""
    if isinstance(refusal, Lazy):
        if can_defer and arrays.is_dask(first):
            floors.require("dask")
            from numcol.interop import dask

            return dask
    elif can_differentiate and arrays.is_tensor(first):
        from numcol.interop.torch import tracked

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
    taken = epilogue.take(function)  # for PyTorch's own activation, its advice is better than the refusal
    plain = out is None and not callable(function) and isinstance(operands, tuple | list) and not operands
    taker = _taker(refusal, given[0], kind == FORWARD, plain)
    given = given[:2] if given[-1] is None else given
    if isinstance(refusal, Lazy):
        return taker.conv(given, operands, options, function, dtype, out, backend)
    return taker.conv(kind, given, options, extra, taken, dtype, backend)
