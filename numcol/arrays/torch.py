"""PyTorch's tensors. Imported only once a tensor has been seen."""

import contextlib
import functools
import math
import re
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from numcol import dtypes
from numcol.arrays.base import HOST, Array, Library
from numcol.arrays.numpy import on_a_line
from numcol.errors import Tracked
from numcol.plan import contiguous_strides

# NumPy asks for huge pages from so many bytes on, and those fill several times faster.
_HUGE_PAGES_FROM = 4 << 20


@functools.cache
def _from_torch(theirs: Any) -> np.dtype | None:
    """None for those that pack elements into bits, or that NumPy and ml_dtypes lack."""
    with contextlib.suppress(TypeError):
        dtype = dtypes.as_dtype(theirs)
        return (
            dtype if re.fullmatch(r"bool|u?int(8|\d\d)|b?float(8_.*|\d\d)|complex\d+", dtype.name) else None
        )
    return None


@functools.cache
def _to_torch(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name, None)


@functools.lru_cache(maxsize=256)
def _byte_strides(steps: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(step * itemsize for step in steps)


_fresh_strides = functools.lru_cache(maxsize=256)(contiguous_strides)

# The public call builds a Stream object, which costs as much as the launch.
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def _tracks_gradients(tensor: Any) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class PyTorch(Library):
    def view(self, value: Any, name: str) -> Array:
        if _tracks_gradients(value):
            raise Tracked(
                f"{name} requires grad, and the result would not: pass {name}.detach(). numcol's functions "
                "differentiate where the first argument is a tensor, and there is no out or epilogue function"
            )
        dtype = _from_torch(value.dtype)
        if dtype is None:
            raise TypeError(f"{name} must have a dtype that NumPy or ml_dtypes has too; got {value.dtype}")
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{name} must be on the CPU or a CUDA device; got a tensor on {value.device}")
        if value.is_neg() or value.is_conj():
            if name == "out":
                raise ValueError("out must be a plain tensor; got a lazily negated or conjugated view")
            value = value.resolve_conj().resolve_neg()
        try:
            address, shape, steps = value.data_ptr(), tuple(value.shape), value.stride()
        except RuntimeError as error:
            raise TypeError(f"{name} must be a dense tensor with memory of its own: {error}") from None
        if address == value.storage_offset() * dtype.itemsize and 0 not in shape:
            raise TypeError(f"{name} must be a dense tensor with memory of its own; its storage is empty")
        return Array(
            value, self, address, shape, _byte_strides(steps, dtype.itemsize), dtype, value.get_device()
        )

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        theirs, device = _to_torch(dtype), like.device
        if theirs is None:
            raise TypeError(f"dtype must be one that PyTorch has; got {dtype}")
        if device == HOST and (size := math.prod(shape) * dtype.itemsize) >= _HUGE_PAGES_FROM:
            value = torch.from_numpy(on_a_line((size,), np.dtype(np.uint8))).view(theirs).view(shape).detach()
        else:
            try:
                value = torch.empty(*shape, dtype=theirs, device="cpu" if device == HOST else device)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError from error
        return Array(
            value, self, value.data_ptr(), shape, _fresh_strides(shape, dtype.itemsize), dtype, device
        )

    def stream(self, array: Array) -> int:
        return int(_current_stream(array.device))

    def mark_written(self, array: Array) -> None:
        if not array.owner.is_inference():
            torch.autograd.graph.increment_version(array.owner)


LIBRARY = PyTorch()
