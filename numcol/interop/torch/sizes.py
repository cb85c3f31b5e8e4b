"""Sizes under PyTorch's tracers, which make them symbols (`compile`, `export`) or tensors (`jit.trace`)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from numcol.internals.torch import count_dispatch_modes, is_tracing, shape_while_tracing


def of(tensor: Any) -> tuple[int, ...]:
    """Its shape, in integers or symbols."""
    return shape_while_tracing(tensor) if is_tracing() else tuple(tensor.shape)


def _has_symbols(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) is not int and (
            _has_symbols(value)
            if isinstance(value, tuple | list)
            else isinstance(value, torch.SymInt | torch.SymFloat)
        ):
            return True
    return False


def through_cache(cached: Any, *key: Any) -> Any:
    """Calls a cached function, past its cache where the key has symbols, which cannot be hashed."""
    function: Callable[..., Any] = (
        cached.__wrapped__ if count_dispatch_modes() and _has_symbols(key) else cached
    )
    return function(*key)
