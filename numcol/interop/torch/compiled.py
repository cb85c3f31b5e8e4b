"""A public function under `torch.compile`, whose front end traces this module and nothing beyond it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_STEPS = {"stride": 1, "padding": 0, "dilation": 1}  # with their defaults


@torch.compiler.disable
def outside(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A graph break, after which the call is an ordinary one."""
    return function(*arguments, **options)


@torch.compiler.allow_in_graph
def _node(module: str, name: str, *arguments: Any, **options: Any) -> Any:
    """The back end runs it on fake tensors, and so finds the operators."""
    return outside(getattr(sys.modules[module], name), arguments, options)


def _fits_a_graph(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all([_fits_a_graph(entry) for entry in value])  # noqa: C419 (older releases trace no generator)
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return value is None or isinstance(value, (torch.Tensor, torch.dtype, int, float, str))


def call(function: Any, names: tuple[str, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`names` are those of the function's positional parameters."""
    # PyTorch 2.5.0 traces `zip(..., strict=False)` as if it were strict.
    named = {**{names[at]: value for at, value in enumerate(arguments[: len(names)])}, **options}
    if len(named) == len(arguments) + len(options):
        window = named.get("kernel_size")
        if hasattr(window, "kernel_size") and [named.get(name, unit) for name, unit in _STEPS.items()] == [
            1,
            0,
            1,
        ]:
            named = {**named, **{name: getattr(window, name) for name in ("kernel_size", *_STEPS)}}
        if (
            isinstance(named.get(names[0]), torch.Tensor)
            and not isinstance(named.get("out"), np.ndarray)
            and not isinstance(named.get("footprint"), (np.ndarray, torch.Tensor))  # it needs real values
            and _fits_a_graph(list(named.values()))
        ):
            return _node(function.__module__, function.__name__, **named)
    return outside(function, arguments, options)
