"""How PyTorch's functions read their arguments."""

from typing import Any

import torch

from numcol.core.window import Sizes

Tensor = Any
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


def both_sides(padding: Sizes, rank: int) -> tuple[int, ...]:
    return tuple([pad for pad in each_axis("padding", padding, rank) for _ in (0, 1)])


def is_batched(name: str, tensor: Tensor, axes: int) -> bool:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.ndim not in (axes - 1, axes):
        raise ValueError(
            f"{name} must have {axes} axes, or {axes - 1} without a batch; got shape {tuple(tensor.shape)}"
        )
    return bool(tensor.ndim == axes)


def fx_node(function: Any, *arguments: Any, **options: Any) -> Tensor:
    """For `torch.fx.symbolic_trace`, whose stand-ins have no shape to check."""
    return torch.overrides.handle_torch_function(function, arguments[:3], *arguments, **options)
