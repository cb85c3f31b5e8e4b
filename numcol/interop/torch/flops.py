"""Tells PyTorch's `FlopCounterMode` what the operators cost, without importing it: that imports Triton."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_formulas: dict[Any, Callable[..., int]] = {}


def add(formulas: dict[str, Callable[..., int]]) -> None:
    """By operator's name. Each takes the operator's arguments, and its result as `out_val`."""
    _formulas.update({getattr(torch.ops.numcol, name): formula for name, formula in formulas.items()})
    teach_counters()


def teach_counters() -> None:
    """A counter copies the registry when it is made, which may be before numcol first meets a tensor."""
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    counters = (getattr(mode, "counter", mode) for mode in _get_current_dispatch_mode_stack())
    for owner in module, *(each for each in counters if isinstance(each, module.FlopCounterMode)):
        for operator, formula in _formulas.items():
            owner.flop_registry.setdefault(operator, formula)
