"""Tells PyTorch's `FlopCounterMode` what the operators cost, without importing it: that imports Triton."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from numcol.internals.torch import open_flop_registries

_formulas: dict[Any, Callable[..., int]] = {}
_registered: set[Any] = set()


def add(formulas: dict[str, Callable[..., int]]) -> None:
    """By operator's name. Each takes the operator's arguments, and its result as `out_val`."""
    _formulas.update({getattr(torch.ops.numcol, name): formula for name, formula in formulas.items()})
    teach_counters()


def teach_counters() -> None:
    """A counter copies the registry when it is made, which may be before numcol first meets a tensor."""
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    for operator in _formulas.keys() - _registered:
        with contextlib.suppress(RuntimeError):  # the user has given a formula
            module.register_flop_formula(operator, get_raw=True)(_formulas[operator])
        _registered.add(operator)
    for registry in open_flop_registries():
        registry |= _formulas | registry
