"""PyTorch's private parts that make a repeated call quick: Dynamo's guards, and Inductor's allocator.

Their probes run operators, so they wait for a call that nobody watches.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from numcol.internals import holds

Tensor = Any
Guard = Callable[..., bool]
Allocator = Callable[[tuple[int, ...], tuple[int, ...], Any], Tensor]  # of a shape, strides and a dtype
_C = torch._C


def _guard(*tensors: Tensor) -> Guard:
    check: Guard = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def _guards_tell_tensors_apart() -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
        passes, negated = _guard(tensor), torch._neg_view(tensor)
        others = tensor.T, tensor[:1], tensor.int(), tensor.to("meta"), negated, None
        return passes(tensor.clone()) is True and not any(map(passes, others))


_has_guards = functools.cache(lambda: holds(_guards_tell_tensors_apart))


def guard_of(tensors: Sequence[Tensor]) -> Guard | None:
    """A test for tensors of the same classes, shapes, strides, dtypes, devices and dispatch keys.

    It keeps none of them, and does not look at their memory. None if it would refuse these very tensors, as
    it does one that comes twice.
    """
    return guard if _has_guards() and (guard := _guard(*tensors))(*tensors) else None


def _quick_allocator(device: Any, public: Allocator) -> Allocator:
    quick: Allocator = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")
    if device.type == "cpu":
        return quick
    current, index = _C._cuda_getDevice, device.index  # it knows only the current GPU
    return lambda shape, strides, dtype: (quick if current() == index else public)(shape, strides, dtype)


@functools.cache
def allocator(device: Any) -> Allocator:
    """As `torch.empty_strided`, in half the time. It takes only tuples of Python's integers."""

    def public(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def allocator_agrees() -> bool:
        made = _quick_allocator(device, public)(*(form := ((2, 3), (1, 2), torch.int8)))
        return (made.shape, made.stride(), made.dtype, made.device) == (*form, device)

    return _quick_allocator(device, public) if holds(allocator_agrees) else public
