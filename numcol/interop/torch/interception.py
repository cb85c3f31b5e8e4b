"""A public function's call that PyTorch observes. Its observers take their turns as for `F.conv2d`:
overriding classes and function modes, then autocast, and then the dispatcher."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from numcol.core import dtypes
from numcol.interop import handles
from numcol.interop.torch import observers, opaque, operators
from numcol.interop.torch.registry import Tensor
from numcol.interop.torch.tracked import as_tensor
from numcol.runtime import arrays

_COLUMNS = "im2col", "col2im"


def _overrides_functions(value: Any) -> bool:
    method = getattr(type(value), "__torch_function__", None)
    return type(value) is not torch.Tensor and method not in (None, torch._C._disabled_torch_function_impl)


def _is_castable(dtype: Any) -> bool:
    return dtypes.is_float(dtype) and dtype != dtypes.FLOAT64


def _cast(value: Any, dtype: Any) -> Any:
    if value is None or isinstance(value, int | float | complex):
        return value
    tensor = as_tensor(value, "weight or bias")
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _autocast(arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As in PyTorch, a call that names its dtype or has an `out` is left alone."""
    image = arguments[0]
    device = image.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return arguments, options
    if options["out"] is not None or options.get("dtype") is not None:
        return arguments, options
    dtype = torch.get_autocast_dtype(device)
    if "handle" not in options:
        return tuple(_cast(value, dtype) for value in arguments), options
    layer = handles.find(options["handle"])
    weight: arrays.Array = layer._parameters[0]
    if layer._dtype is None and _is_castable(weight.dtype) and _is_castable(dtypes.as_dtype(image.dtype)):
        options = options | {"handle": layer._cast_to(dtypes.as_dtype(dtype).name)._handle}
    return arguments, options


def _for_fx(options: dict[str, Any], tracer: Any) -> dict[str, Any]:
    """Its graphs hold no function, and no dtype but PyTorch's."""
    options = dict(options)
    if "handle" in options:
        handles.keep(options["handle"])
    if callable(options.get("epilogue")) and not isinstance(options["epilogue"], torch.fx.Proxy):
        function = opaque.frozen(options["epilogue"])
        handle = handles.keep(handles.issue(function))
        options["epilogue"] = tracer.create_proxy("call_function", handles.find, (handle,), {})
    if isinstance(options.get("dtype"), type | np.dtype):
        options["dtype"] = dtypes.as_dtype(options["dtype"]).name
    return options


def call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    first, given = arguments[0], [*arguments, options.get("weights")]
    if isinstance(first, torch.Tensor) and (first.is_nested or first.layout != torch.strided):
        name = function.__code__.co_varnames[0]
        raise TypeError(f"{name} must be a dense tensor; got a nested, sparse or opaque one")
    if torch.overrides.has_torch_function(given) and (
        (any(map(_overrides_functions, given)) and torch._C._is_torch_function_enabled())
        or not observers.is_dispatched(first)
    ):
        if proxies := [value for value in given if isinstance(value, torch.fx.Proxy)]:
            options = _for_fx(options, proxies[0].tracer)
        return torch.overrides.handle_torch_function(function, given, *arguments, **options)
    if function.__name__ not in _COLUMNS and torch._C._is_any_autocast_enabled():
        arguments, options = _autocast(arguments, options)
        with torch._C._DisableAutocast():
            return function(*arguments, **options)
    return operators.call(function.__name__, arguments, options)
