"""Eager calls on tensors that nobody watches: one look-up finds a program that has only to be launched."""

import functools
import marshal
import math
from collections.abc import Sequence
from typing import Any

import torch

from numcol.core import dtypes
from numcol.core.axes import ordered_strides
from numcol.internals.torch import is_profiling, stream_reader
from numcol.interop.torch.registry import Tensor
from numcol.interop.torch.threads import on_pytorchs_threads
from numcol.ops.operation import Operation
from numcol.ops.program import RESULT, WORKSPACE, WORKSPACE_ALIGNMENT, Program
from numcol.runtime import arrays, dispatch, workspace
from numcol.runtime.arrays.torch import HUGE_PAGES_FROM, on_huge_pages
from numcol.runtime.shortcut import FRESH_ALIGNMENT

FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
_PLAIN = torch.Tensor, torch.nn.Parameter
_WIDEST = 16  # bytes of an element
_WITHOUT_REFERENCES = 2  # the last version of `marshal` that writes equal objects alike


class _NoRoom(MemoryError, torch.cuda.OutOfMemoryError):
    """numcol's class, and PyTorch's for the programs that catch it."""


def described(tensor: Any) -> tuple[Any, ...] | None:
    """All that a program depends on. None unless it is a plain tensor whose memory holds its values."""
    try:
        # A tensor without memory has no address, or its offset for one.
        if type(tensor) in _PLAIN and tensor.data_ptr() > _WIDEST * tensor.storage_offset():
            return None if tensor.is_neg() else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    except RuntimeError:  # sparse, nested or batched
        pass
    return None


def fingerprint(options: Any) -> bytes | None:
    """A key for options, which may hold lists. In a tuple, 3.0 and True would pass for 3 and 1."""
    for _ in range(2):
        try:
            return marshal.dumps(options, _WITHOUT_REFERENCES)
        except ValueError:  # it takes no subclass, such as `torch.Size`
            options = [tuple(each) if isinstance(each, list | tuple) else each for each in options]
    return None


def are_builtin(options: Any) -> bool:
    """Only these have fingerprints of their own: NumPy's numbers leave their bytes alone."""
    if isinstance(options, list | tuple):
        return all(map(are_builtin, options))
    return options is None or type(options) in (int, bool, str)


def is_served(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and (tensor.is_cpu or tensor.is_cuda)


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """Where the channels come last, they are the second axis."""
    axes = range(len(shape))
    return ordered_strides([max(size, 1) for size in shape], [0, *axes[2:], 1] if channels_last else axes)


def runs_like(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether it has the same innermost axis as those strides, and repeats no element."""
    pairs = [pair for size, *pair in zip(tensor.shape, tensor.stride(), strides, strict=True) if size > 1]
    return all(own > 0 and (own == 1) == (wanted == 1) for own, wanted in pairs)


class Prepared:
    """An operation's call for one description of each input. It allocates the result with given strides.

    The first call takes the dispatcher's way, with all its checks. So do any that need more than a launch.
    """

    def __init__(
        self, kind: type[Operation], spec: Any, shape: Sequence[int], strides: Sequence[int], dtype: Any,
        backend: str | None, first: Tensor,
    ) -> None:  # fmt: skip
        """`first` is like the first input."""
        self._kind, self._spec, self._backend = kind, spec, backend
        self.shape, self.strides, self._dtype = tuple(shape), tuple(strides), dtype
        self._program: Program | None = None
        self._keeps_dtype, self._device = dtype == first.dtype, first.get_device()
        self._stream = stream_reader(self._device) if first.is_cuda else None
        size = math.prod(shape) * dtype.itemsize
        self._huge_bytes = size if first.is_cpu and size >= HUGE_PAGES_FROM else 0
        like = arrays.read(first.detach(), kind.arrays[0])
        arrays.check_room("the result", self.shape, dtypes.as_dtype(dtype), like)

    def __call__(self, first: Tensor, second: Tensor = None, third: Tensor = None) -> Tensor:
        try:
            if is_profiling():
                with torch.profiler.record_function(f"numcol::{self._kind.name}"):
                    return self._run(first, second, third)
            return self._run(first, second, third)
        except torch.cuda.OutOfMemoryError as error:
            raise _NoRoom(f"{self._kind.name}, with a result of shape {self.shape}: {error}") from None

    def _run(self, first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        if self._huge_bytes:
            flat = on_huge_pages(self._huge_bytes).view(self._dtype)
            result = flat.as_strided(self.shape, self.strides).detach()
        elif self._keeps_dtype:
            result = first.new_empty_strided(self.shape, self.strides)
        else:
            result = first.new_empty_strided(self.shape, self.strides, dtype=self._dtype)
        addresses = [first.data_ptr(), 0 if second is None else second.data_ptr(), result.data_ptr(), 0, 0]
        bits = addresses[0] | addresses[1] | addresses[RESULT]
        if third is not None:
            addresses.append(third.data_ptr())
            bits |= addresses[-1]
        if (program := self._program) is None or bits % FRESH_ALIGNMENT:
            given = (first, second, third)[: len(self._kind.arrays + self._kind.optional)]
            call = functools.partial(dispatch.run_into, self._kind, self._spec, given, result, self._backend)
            program = call() if self._stream else on_pytorchs_threads(call)
            if not bits % FRESH_ALIGNMENT:
                self._program = program
            return result
        if self._stream is None:
            if program.workspace_bytes:
                _block, addresses[WORKSPACE] = workspace.on_host(program.workspace_bytes)
            on_pytorchs_threads(program.run, addresses, 0)
            return result
        if program.workspace_bytes:  # PyTorch's pool reuses it in stream order, and within a graph's capture
            _block = first.new_empty((program.workspace_bytes + WORKSPACE_ALIGNMENT) // first.itemsize + 1)
            addresses[WORKSPACE] = (start := _block.data_ptr()) + -start % WORKSPACE_ALIGNMENT
        program.run(addresses, self._stream(self._device))
        return result
