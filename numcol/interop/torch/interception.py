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
from numcol.ops.operation import UserFunction
from numcol.ops.windows.map import FunctionOfWindows
from numcol.runtime.arrays.torch import as_tensor

_OUT = type(None), torch.Tensor, torch.fx.Proxy  # PyTorch has no say in a call that writes any other
_FUNCTIONS = {"epilogue": UserFunction, "func": FunctionOfWindows}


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


def _for_fx(name: str, value: Any, tracer: Any) -> Any:
    """An argument for its graphs, which hold no function, no NumPy array, and no dtype but PyTorch's."""
    if name == "handle":
        handles.keep(value)
    if name in _FUNCTIONS and callable(value) and not isinstance(value, torch.fx.Proxy):
        function = opaque.frozen(_FUNCTIONS[name].of(value))
        handle = handles.keep(handles.issue(function))
        return tracer.create_proxy("call_function", handles.find, (handle,), {})
    if name == "dtype" and type(value) is tuple:
        return tuple(_for_fx(name, each, tracer) for each in value)
    if name == "dtype" and isinstance(value, type | np.dtype):
        return dtypes.as_dtype(value).name
    return value.tolist() if name == "footprint" and isinstance(value, np.ndarray) else value


def call(
    function: Any,
    names: Sequence[str],
    cast: Sequence[str],
    first: Any,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    """`names` are those of the function's positional parameters, and `cast` those that autocast casts."""
    named, body = dict(zip(names, arguments, strict=False)) | options, function.__wrapped__
    given = [first, *named.values()]
    if len(named) != len(arguments) + len(options) or not isinstance(named.get("out"), _OUT):
        return body(*arguments, **options)
    if isinstance(first, torch.Tensor):
        observers.check_dense("image" if names[0] in _FUNCTIONS else names[0], first)
    if torch.overrides.has_torch_function(given) and (
        (any(map(_overrides_functions, given)) and is_torch_function_enabled())
        or not observers.is_dispatched(first)
    ):
        if proxies := [value for value in given if isinstance(value, torch.fx.Proxy)]:
            named = {name: _for_fx(name, value, proxies[0].tracer) for name, value in named.items()}
            arguments = tuple(named[name] for name in names[: len(arguments)])
            options = {name: named[name] for name in options}
        return torch.overrides.handle_torch_function(function, given, *arguments, **options)
    if not (cast and is_autocasting()):
        return body(*arguments, **options)
    named = _autocast(first, cast, named)
    with without_autocast():
        return body(**named)
