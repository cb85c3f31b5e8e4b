"""GPU memory of numcol's own, and copies to and from the host through pinned buffers."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from numcol.core.errors import BackendError
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.driver import check

# Double buffering: the bus works on one chunk while the CPU fills or drains the other.
_CHUNK_BYTES = 8 << 20
# The live blocks, by address. Every launch looks here, and a WeakValueDictionary is slower.
blocks: dict[int, weakref.ref["DeviceBlock"]] = {}


class _Address(int):
    """An address that knows its context: after a reset, the same number may be another array's."""

    gpu: driver.Device


def _free(address: _Address, device: int) -> None:
    """cuMemFree itself waits for the kernels of every stream; cuCtxSynchronize would invalidate a capture."""
    with contextlib.suppress(RuntimeError):
        if not address.gpu.was_reset():
            del blocks[address]
            with driver.using(device) as cuda:
                cuda.cuMemFree(int(address))


class DeviceBlock:
    def __init__(self, size: int, device: int) -> None:
        with driver.using(device) as cuda:
            address = _Address(check(cuda.cuMemAlloc(max(size, 1))))
        self.address, self.size, address.gpu = address, size, driver.device(device)
        blocks[address] = weakref.ref(self)
        weakref.finalize(self, _free, address, device).atexit = False


def check_alive(addresses: Iterable[int]) -> None:
    if any(isinstance(address, _Address) and address.gpu.was_reset() for address in addresses):
        raise BackendError(
            "the GPU has been reset, as by numba.cuda.close(), and that destroyed this Conv's weights: "
            "make a new Conv"
        )


def blocks_at(addresses: Iterable[int]) -> list[DeviceBlock]:
    return [block for address in addresses if (ref := blocks.get(address)) and (block := ref())]


@functools.cache
def _staging(device: int, context_id: int) -> list[tuple[int, Any]]:
    """The pinned buffers, each with the event that marks the end of its last copy. A reset destroys them."""
    with driver.using(device) as cuda:
        return [
            (int(check(cuda.cuMemHostAlloc(_CHUNK_BYTES, 0))), check(cuda.cuEventCreate(0))) for _ in range(2)
        ]


_staging_lock = threading.Lock()


def _chunks(size: int, device: int) -> list[tuple[int, int, int, Any]]:
    buffers = _staging(device, driver.device(device).context_id)
    return [
        (start, min(_CHUNK_BYTES, size - start), *buffers[turn % 2])
        for turn, start in enumerate(range(0, size, _CHUNK_BYTES))
    ]


def upload(source: int, target: int, size: int, device: int, stream: int) -> None:
    driver.check_waitable(device, stream)
    with _staging_lock, driver.using(device) as cuda:
        try:
            for start, length, pinned, done in _chunks(size, device):
                check(cuda.cuEventSynchronize(done))
                ctypes.memmove(pinned, source + start, length)
                check(cuda.cuMemcpyHtoDAsync(target + start, pinned, length, stream))
                check(cuda.cuEventRecord(done, stream))
        finally:
            check(cuda.cuStreamSynchronize(stream))


def queue_upload(source: int, target: int, size: int, device: int, stream: int) -> None:
    """From pageable memory, which the driver has copied by the time that this returns."""
    driver.check_waitable(device, stream)
    with driver.using(device) as cuda:
        check(cuda.cuMemcpyHtoDAsync(target, source, size, stream))


def download(source: int, target: int, size: int, device: int, stream: int) -> None:
    driver.check_waitable(device, stream)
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
