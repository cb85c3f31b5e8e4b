"""A public function under `torch.compile`, whose front end traces this module and nothing beyond it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from numcol.core.window import Window

_STEPS = "stride", "padding", "dilation"


@torch.compiler.disable
def _outside(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A graph break, after which the call is an ordinary one."""
    return function(*arguments, **options)


@torch.compiler.allow_in_graph
def _node(module: str, name: str, *arguments: Any, **options: Any) -> Any:
    """The back end runs it on fake tensors, and so finds the operators."""
    return _outside(getattr(sys.modules[module], name), arguments, options)


def _fits_a_graph(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all([_fits_a_graph(entry) for entry in value])  # noqa: C419 (older releases trace no generator)
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return value is None or isinstance(value, (torch.Tensor, torch.dtype, int, float, str))


def call(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    window = options.get("kernel_size")
    if isinstance(window, Window) and [options[name] for name in _STEPS] == [1, 0, 1]:
        options = {**options, **{name: getattr(window, name) for name in ("kernel_size", *_STEPS)}}
    if (
        isinstance(arguments[0], torch.Tensor)
        and not isinstance(options["out"], np.ndarray)
        and _fits_a_graph([*arguments, *options.values()])
    ):
        return _node(function.__module__, function.__name__, *arguments, **options)
    return _outside(function, arguments, options)
