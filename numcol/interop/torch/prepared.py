"""An eager call on tensors that nobody watches, as a program that has only to be launched."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from numcol.core import dtypes
from numcol.core.axes import ordered_strides
from numcol.internals.torch import is_profiling, stream_reader
from numcol.internals.torch_guards import allocator
from numcol.interop.torch.lookup import WIDEST
from numcol.interop.torch.registry import Tensor
from numcol.interop.torch.threads import on_pytorchs_threads
from numcol.ops.operation import Operation
from numcol.ops.program import RESULT, WEIGHT, WORKSPACE, WORKSPACE_ALIGNMENT, Program
from numcol.runtime import arrays, dispatch, workspace
from numcol.runtime.arrays.torch import HUGE_PAGES_FROM, on_huge_pages
from numcol.runtime.shortcut import FRESH_ALIGNMENT

FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64


class _NoRoom(MemoryError, torch.cuda.OutOfMemoryError):
    """numcol's class, and PyTorch's for the programs that catch it."""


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


def _on_huge_pages(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Tensor:
    return on_huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).as_strided(shape, strides).detach()


class Prepared:
    """An operation's call for one description of each input. It allocates the result with given strides.

    The first call takes the dispatcher's way, with all its checks. So do any that need more than a launch.
    """

    def __init__(
        self, kind: type[Operation], spec: Any, shape: Sequence[int], strides: Sequence[int], dtype: Any,
        backend: str | None, first: Tensor,
    ) -> None:  # fmt: skip
        """`first` is like the first input."""
        self.kind, self.spec, self._backend = kind, spec, backend
        self.shape, self.strides, self.dtype = tuple(map(int, shape)), tuple(map(int, strides)), dtype
        self._program: Program | None = None
        self._device = first.get_device()
        self._stream = stream_reader(self._device) if first.is_cuda else None
        is_huge = first.is_cpu and math.prod(shape) * dtype.itemsize >= HUGE_PAGES_FROM
        self._empty = _on_huge_pages if is_huge else allocator(first.device)
        like = arrays.read(first.detach(), kind.arrays[0])
        arrays.check_room("the result", self.shape, dtypes.as_dtype(dtype), like)

    def run(self, first: Tensor, second: Tensor = None, third: Tensor = None, named: bool = False) -> Tensor:
        """One function, since each further call would show. `named` is for the profiler's own turn."""
        if is_profiling() and not named:
            with torch.profiler.record_function(f"numcol::{self.kind.name}"):
                return self.run(first, second, third, True)
        try:
            result = self._empty(self.shape, self.strides, self.dtype)
            addresses = [bits := first.data_ptr(), 0, result.data_ptr(), 0, 0]
            # A tensor whose memory has been freed has no address, or its offset for one.
            has_memory = bits > WIDEST * first.storage_offset()
            if second is not None:
                addresses[WEIGHT] = address = second.data_ptr()
                bits, has_memory = bits | address, has_memory and address > WIDEST * second.storage_offset()
            if third is not None:
                addresses.append(address := third.data_ptr())
                bits, has_memory = bits | address, has_memory and address > WIDEST * third.storage_offset()
            is_usual = has_memory and not (bits | addresses[RESULT]) % FRESH_ALIGNMENT
            if (program := self._program) is None or not is_usual:
                program = self._dispatch((first, second, third), result)
                self._program = program if is_usual else self._program
            elif self._stream is None:
                if program.workspace_bytes:
                    _block, addresses[WORKSPACE] = workspace.on_host(program.workspace_bytes)
                on_pytorchs_threads(program.run, addresses, 0)
            else:
                if program.workspace_bytes:  # PyTorch's pool reuses it in stream order, and within a capture
                    _block = self._empty((program.workspace_bytes + WORKSPACE_ALIGNMENT,), (1,), torch.uint8)
                    addresses[WORKSPACE] = (start := _block.data_ptr()) + -start % WORKSPACE_ALIGNMENT
                program.run(addresses, self._stream(self._device))
        except torch.cuda.OutOfMemoryError as error:
            raise _NoRoom(f"{self.kind.name}, with a result of shape {self.shape}: {error}") from None
        return result

    def _dispatch(self, inputs: Sequence[Tensor], result: Tensor) -> Program | None:
        given = inputs[: len(self.kind.arrays + self.kind.optional)]
        call = functools.partial(dispatch.run_into, self.kind, self.spec, given, result, self._backend)
        return call() if self._stream else on_pytorchs_threads(call)
