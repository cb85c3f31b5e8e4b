"""A public function's call that PyTorch observes. Its observers take their turns as for `F.conv2d`:
overriding classes and function modes, then autocast, and then the dispatcher."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from numcol.core import dtypes
from numcol.core.arguments import fixed
from numcol.internals.torch import (
    DISABLED_TORCH_FUNCTION,
    is_autocasting,
    is_torch_function_enabled,
    without_autocast,
)
from numcol.interop import handles
from numcol.interop.torch import observers, opaque
from numcol.runtime.arrays.torch import as_tensor

_OUT = type(None), torch.Tensor, torch.fx.Proxy  # PyTorch has no say in a call that writes any other


def _overrides_functions(value: Any) -> bool:
    method = getattr(type(value), "__torch_function__", None)
    return type(value) is not torch.Tensor and method not in (None, DISABLED_TORCH_FUNCTION)


def _cast(value: Any, name: str, dtype: Any) -> Any:
    if value is None or isinstance(value := fixed(value), int | float | complex):
        return value
    tensor = as_tensor(value, name)
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _autocast(first: Any, cast: Sequence[str], named: dict[str, Any]) -> dict[str, Any]:
    """As in PyTorch, a call that names its dtype or has an `out` is left alone."""
    device = first.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return named
    if named.get("out") is not None or named.get("dtype") is not None:
        return named
    dtype = torch.get_autocast_dtype(device)
    if "handle" not in named:
        return {name: _cast(value, name, dtype) if name in cast else value for name, value in named.items()}
    # A `Conv` keeps its weights as they are, and rounds both factors in its kernel.
    is_castable = first.is_floating_point() and first.dtype != torch.float64
    return named | {"autocast": dtypes.as_dtype(dtype).name} if is_castable else named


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


def call(
    function: Any,
    names: Sequence[str],
    cast: Sequence[str],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """`names` are those of the function's positional parameters, and `cast` those that autocast casts."""
    named, body = dict(zip(names, arguments, strict=False)) | options, function.__wrapped__
    given, first = list(named.values()), named[names[0]]
    if len(named) != len(arguments) + len(options) or not isinstance(named.get("out"), _OUT):
        return body(*arguments, **options)
    if isinstance(first, torch.Tensor):
        observers.check_dense(names[0], first)
    if torch.overrides.has_torch_function(given) and (
        (any(map(_overrides_functions, given)) and is_torch_function_enabled())
        or not observers.is_dispatched(first)
    ):
        if proxies := [value for value in given if isinstance(value, torch.fx.Proxy)]:
            options = _for_fx(options, proxies[0].tracer)
        return torch.overrides.handle_torch_function(function, given, *arguments, **options)
    if not (cast and is_autocasting()):
        return body(*arguments, **options)
    named = _autocast(first, cast, named)
    with without_autocast():
        return body(**named)
