"""How PyTorch's functions read their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

Tensor = Any
Sizes = int | Sequence[int]
SPATIAL = {1: "W", 2: "HW", 3: "DHW"}


def each_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * rank
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(entries) not in (1, rank):
        raise ValueError(f"{name} must be an integer, or one for each of {rank} spatial axes; got {value}")
    for entry in entries:
        if type(entry) is not int and (isinstance(entry, bool | float | str) or entry is None):
            raise TypeError(f"{name} takes integers; got {value!r}")
    return (tuple(map(int, entries)) if torch.jit.is_tracing() else entries) * (rank // len(entries))


def has_channels_last(tensor: Tensor) -> bool:
    if tensor.shape[1] > 1 and tensor.stride(1) == 1 and tensor.stride(-1) > 1:  # noqa: SIM103
        return True  # PyTorch 2.5 cannot compile `bool` of a symbol
    return False
