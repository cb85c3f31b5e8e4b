"""PyTorch's tensors. Imported only once a tensor has been seen."""

import contextlib
import functools
import math
import re
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.errors import on_amd
from numcol.internals.torch import (
    count_dispatch_modes,
    in_forward_mode,
    is_recording,
    is_tracing,
    is_zero_tensor,
    stream_reader,
)
from numcol.runtime.arrays import read
from numcol.runtime.arrays.base import HOST, Array, Library
from numcol.runtime.arrays.numpy import empty_aligned

# NumPy asks for huge pages from so many bytes on, and those fill several times faster.
HUGE_PAGES_FROM = 4 << 20
# A tensor without memory has its offset for an address, and no storage is as long as this.
_PAST_ANY_OFFSET = 1 << 44


@functools.cache
def _from_torch(theirs: Any) -> np.dtype | None:
    """None for those that pack elements into bits, or that NumPy and ml_dtypes lack."""
    with contextlib.suppress(TypeError):
        dtype = dtypes.as_dtype(theirs)
        return (
            dtype if re.fullmatch(r"bool|u?int(8|\d\d)|b?float(8_.*|\d\d)|complex\d+", dtype.name) else None
        )
    return None


@functools.lru_cache(maxsize=256)
def _described(size: Any, steps: tuple[int, ...], theirs: Any) -> tuple[Any, Any, np.dtype | None, bool]:
    """The shape, the strides in bytes, the dtype and whether it is complex: one look-up for all."""
    return (
        tuple(size),
        tuple(step * theirs.itemsize for step in steps),
        _from_torch(theirs),
        theirs.is_complex,
    )


@functools.lru_cache(maxsize=256)
def _fresh(shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, tuple[int, ...], int]:
    """PyTorch's dtype, the strides and the bytes of a new tensor."""
    return torch_dtype(dtype), contiguous_strides(shape, dtype.itemsize), math.prod(shape) * dtype.itemsize


_Tensor, _CPU = torch.Tensor, torch.device("cpu")
_TRACED = (
    "only im2col, col2im, the convolutions and calls of a Conv work while PyTorch traces or fakes tensors, "
    "and only where the first argument and any out are tensors"
)


def refuse_tracked(tensor: Any, name: str) -> None:
    if tracks_gradients(tensor):
        raise ValueError(
            f"{name} requires grad, and the result would not: pass {name}.detach(). numcol's functions "
            "differentiate where the first argument is a tensor, and there is no out or epilogue function"
        )


def tracks_gradients(tensor: Any) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def dtype_of(tensor: Any, name: str) -> np.dtype:
    if (dtype := _from_torch(tensor.dtype)) is None:
        raise TypeError(f"{name} must have a dtype that NumPy or ml_dtypes has too; got {tensor.dtype}")
    return dtype


def torch_dtype(dtype: np.dtype) -> Any:
    if (theirs := getattr(torch, dtype.name, None)) is None:
        raise TypeError(f"dtype must be one that PyTorch has; got {dtype}")
    return theirs


def as_tensor(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    array = read(value, name)
    if array.device != HOST:
        return torch.as_tensor(value)
    dtypes.check_summable(name, array.dtype)
    values, dtype = array.numpy().copy(), torch_dtype(array.dtype)
    if dtypes.is_small_float(array.dtype):  # PyTorch reads none of ml_dtypes'
        values = values.astype(np.float32)
    # After `from_numpy`, a graph that PyTorch 2.5 exports would hold a fake tensor.
    return torch.tensor(values, dtype=dtype, device=_CPU)


def on_huge_pages(size: int) -> Any:
    """A tensor of so many bytes."""
    return torch.from_numpy(empty_aligned((size,), np.dtype(np.uint8)))


class PyTorch(Library):
    def view(self, value: Any, name: str) -> Array:
        if value.requires_grad or in_forward_mode():
            refuse_tracked(value, name)
        if (count_dispatch_modes() or is_tracing()) and is_recording():
            raise TypeError(f"{name} cannot be used here: {_TRACED}")
        if value.is_cuda:
            if torch.version.hip:
                raise on_amd(name, f"{name}.cpu()")
            device = value.get_device()
        elif value.is_cpu:
            device = HOST
        else:
            raise ValueError(f"{name} must be on the CPU or a CUDA device; got a tensor on {value.device}")
        try:
            address = value.data_ptr()
            shape, strides, dtype, is_complex = _described(value.shape, value.stride(), value.dtype)
        except (RuntimeError, TypeError) as error:  # a symbolic size cannot be hashed
            raise TypeError(f"{name} must be a dense tensor with memory of its own: {error}") from None
        if dtype is None:
            dtype = dtype_of(value, name)
        if (
            address < _PAST_ANY_OFFSET
            and address in (0, value.storage_offset() * dtype.itemsize)
            and all(shape)
        ):
            if name != "out" and is_zero_tensor(value):
                return self.view(torch.zeros(shape, dtype=value.dtype, device=value.device), name)
            raise TypeError(f"{name} must be a dense tensor with memory of its own; its storage is empty")
        if value.is_neg() or (is_complex and value.is_conj()):
            if name == "out":
                raise ValueError("out must be a plain tensor; got a lazily negated or conjugated view")
            return self.view(value.resolve_conj().resolve_neg(), name)
        return Array(value, self, address, shape, strides, dtype, device)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        theirs, strides, size = _fresh(shape, dtype)
        owner, device = like.owner, like.device
        try:
            if size >= HUGE_PAGES_FROM and device == HOST:
                value = on_huge_pages(size).view(theirs).view(shape).detach()
            elif type(owner) is _Tensor and owner.dtype is theirs:
                value = owner.new_empty(*shape)  # keywords take PyTorch long to parse
            else:
                value = torch.empty(*shape, dtype=theirs, device=_CPU if device == HOST else device)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError from error
        try:
            address = value.data_ptr()
        except RuntimeError:
            address = 0
        if size and not address:
            raise TypeError(f"PyTorch gave the result no memory: {_TRACED}")
        return Array(value, self, address, shape, strides, dtype, device)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array | None:
        theirs, _, size = _fresh(shape, dtype)
        if like.device != HOST or size < HUGE_PAGES_FROM:
            return None
        return self.view(
            torch.from_numpy(np.zeros(size, np.uint8)).view(theirs).view(shape).detach(), "result"
        )

    def stream(self, array: Array) -> int:
        return stream_reader(array.device)(array.device)

    def mark_written(self, array: Array) -> None:
        if not array.owner.is_inference():
            torch.autograd.graph.increment_version(array.owner)


LIBRARY = PyTorch()
