"""PyTorch's tensors. Imported only once a tensor has been seen."""

import math
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from numcol.arrays.base import HOST, Array, Library
from numcol.arrays.numpy import NUMPY
from numcol.dtypes import SMALL_FLOATS

_DTYPES = [*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()), *SMALL_FLOATS]
_TO_TORCH = {dtype: getattr(torch, dtype.name) for dtype in _DTYPES if hasattr(torch, dtype.name)}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}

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
            raise ValueError(
                f"{name} requires grad, and the result would not: pass {name}.detach(), or use "
                "torch.nn.functional.unfold and fold, which can be differentiated"
            )
        dtype = _FROM_TORCH.get(value.dtype)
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
        itemsize = dtype.itemsize
        strides = tuple([step * itemsize for step in steps])
        return Array(value, self, address, shape, strides, dtype, value.get_device())

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        theirs = _TO_TORCH.get(dtype)
        if theirs is None:
            raise TypeError(f"dtype must be one that PyTorch has; got {dtype}")
        itemsize = dtype.itemsize
        if like.device == HOST and math.prod(shape) * itemsize >= 4 << 20:
            # NumPy asks for huge pages from this size on, and those fill several times faster.
            raw = NUMPY.empty((math.prod(shape) * itemsize,), np.dtype(np.uint8), like).owner
            value = torch.from_numpy(raw).view(theirs).view(shape).detach()
        else:
            try:
                value = torch.empty(shape, dtype=theirs, device=like.owner.device)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError from error
        strides = tuple([step * itemsize for step in value.stride()])
        return Array(value, self, value.data_ptr(), shape, strides, dtype, like.device)

    def stream(self, array: Array) -> int:
        return int(_current_stream(array.device))

    def mark_written(self, array: Array) -> None:
        if not array.owner.is_inference():
            torch.autograd.graph.increment_version(array.owner)


LIBRARY = PyTorch()
