"""GPU memory of numcol's own, and copies to and from the host through pinned buffers."""

import contextlib
import ctypes
import functools
import threading
import weakref
from typing import Any

from numcol.cuda import driver
from numcol.cuda.driver import check

# Two buffers take turns: the bus works on one while the CPU fills or drains the other.
_CHUNK_BYTES = 8 << 20


def _free(address: int, device: int) -> None:
    with contextlib.suppress(RuntimeError), driver.using(device) as cuda:
        cuda.cuCtxSynchronize()  # a kernel on any stream may still be reading it
        cuda.cuMemFree(address)


class DeviceBlock:
    def __init__(self, size: int, device: int) -> None:
        with driver.using(device) as cuda:
            self.address = int(check(cuda.cuMemAlloc(max(size, 1))))
        weakref.finalize(self, _free, self.address, device).atexit = False


@functools.cache
def _staging(device: int) -> list[tuple[int, Any]]:
    """The pinned buffers, each with the event that marks the end of its last copy."""
    with driver.using(device) as cuda:
        return [
            (int(check(cuda.cuMemHostAlloc(_CHUNK_BYTES, 0))), check(cuda.cuEventCreate(0))) for _ in range(2)
        ]


_staging_lock = threading.Lock()


def _chunks(size: int, device: int) -> list[tuple[int, int, int, Any]]:
    buffers = _staging(device)
    return [
        (start, min(_CHUNK_BYTES, size - start), *buffers[turn % 2])
        for turn, start in enumerate(range(0, size, _CHUNK_BYTES))
    ]


def upload(source: int, target: int, size: int, device: int, stream: int) -> None:
    with _staging_lock, driver.using(device) as cuda:
        try:
            for start, length, pinned, done in _chunks(size, device):
                check(cuda.cuEventSynchronize(done))
                ctypes.memmove(pinned, source + start, length)
                check(cuda.cuMemcpyHtoDAsync(target + start, pinned, length, stream))
                check(cuda.cuEventRecord(done, stream))
        finally:
            check(cuda.cuStreamSynchronize(stream))


def download(source: int, target: int, size: int, device: int, stream: int) -> None:
    with _staging_lock, driver.using(device) as cuda:
        chunks = _chunks(size, device)
        try:
            for turn in range(len(chunks) + 1):
                if turn < len(chunks):
                    start, length, pinned, done = chunks[turn]
                    check(cuda.cuMemcpyDtoHAsync(pinned, source + start, length, stream))
                    check(cuda.cuEventRecord(done, stream))
                if turn:
                    start, length, pinned, done = chunks[turn - 1]
                    check(cuda.cuEventSynchronize(done))
                    ctypes.memmove(target + start, pinned, length)
        finally:
            check(cuda.cuStreamSynchronize(stream))
