"""Copies to and from a GPU, beside its kernels. A *lane* is a pinned buffer with a stream of its own."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.driver import check

BYTES = 2 << 20  # of a buffer: the second-level cache still has it when it is copied on


@functools.cache
def _idle(device: int, context_id: int) -> list[tuple[int, Any]]:
    """Pinning memory is slow, so lanes are kept. A reset destroys them."""
    return []


@contextlib.contextmanager
def _lane(device: int, like: np.ndarray) -> Iterator[tuple[Any, np.ndarray, int, Any]]:
    idle = _idle(device, driver.device(device).context_id)
    with driver.using(device) as cuda:
        try:
            address, stream = idle.pop()
        except IndexError:
            # Any other kind of stream would wait for the default one, where PyTorch works.
            stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
            address = int(check(cuda.cuMemHostAlloc(BYTES, 0)))
        pinned: Any = (ctypes.c_char * like.nbytes).from_address(address)
        yield cuda, np.frombuffer(pinned, dtypes.native(like.dtype)).reshape(like.shape), address, stream
        idle.append((address, stream))


def upload(device: int, values: np.ndarray, target: int) -> None:
    with _lane(device, values) as (cuda, pinned, address, stream):
        np.copyto(pinned, values)
        check(cuda.cuMemcpyHtoDAsync(target, address, values.nbytes, stream))
        check(cuda.cuStreamSynchronize(stream))


def download(device: int, values: np.ndarray, source: int) -> None:
    with _lane(device, values) as (cuda, pinned, address, stream):
        check(cuda.cuMemcpyDtoHAsync(address, source, values.nbytes, stream))
        check(cuda.cuStreamSynchronize(stream))
        np.copyto(values, pinned)
