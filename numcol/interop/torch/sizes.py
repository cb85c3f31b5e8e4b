"""Sizes under PyTorch's tracers, which make them symbols (`compile`, `export`) or tensors (`jit.trace`)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from numcol.core import arguments
from numcol.internals.torch import count_dispatch_modes, is_tracing, shape_while_tracing


def of(tensor: Any) -> tuple[int, ...]:
    """Its shape, in integers or symbols."""
    return shape_while_tracing(tensor) if is_tracing() else tuple(tensor.shape)


def whole_shape(name: str, shape: Any) -> tuple[int, ...]:
    """A shape that the user gave, whose symbols stay symbols."""
    entries = shape if isinstance(shape, tuple | list) else [shape]
    if not _has_symbols(entries):
        return arguments.whole_shape(name, shape)
    known = arguments.whole_shape(name, [1 if isinstance(size, torch.SymInt) else size for size in entries])
    return tuple(
        size if isinstance(size, torch.SymInt) else plain for size, plain in zip(entries, known, strict=True)
    )


def fixed(value: Any) -> Any:
    """An option with numbers for its symbols. The graph then holds for those numbers alone."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return tuple(map(fixed, value)) if isinstance(value, tuple | list) and _has_symbols(value) else value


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
