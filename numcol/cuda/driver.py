"""The CUDA driver: devices, contexts and streams. Its bindings are imported on first use."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from numcol.cuda.launch import OVERLAPPING
from numcol.errors import BackendError

PER_THREAD_STREAM = 2
INSTALL = 'install numcol\'s extra for your driver, as in pip install ".[cu13]" or ".[cu12]"'
_OUT_OF_MEMORY = 2
_CAPTURES_OVERLAP = 12030  # older drivers refuse such a launch in a graph
_owner: int | None = None  # the process that started the driver


@functools.cache
def api() -> Any:
    global _owner
    try:
        from cuda.bindings import driver
    except ImportError:
        raise BackendError(f'backend "cuda" needs numba-cuda and NVIDIA\'s compiler: {INSTALL}') from None
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # each version of the bindings has its own for a missing library
        raise BackendError('backend "cuda" needs a GPU and its driver: install NVIDIA\'s driver') from error
    if status:
        raise BackendError(
            f'backend "cuda" found no usable GPU ({status.name}): install or check NVIDIA\'s driver'
        )
    _owner = os.getpid()
    return driver


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call that succeeded."""
    if not result[0]:
        return result[-1]
    if result[0] == _OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if _owner != os.getpid():
        raise BackendError('backend "cuda" cannot run in a forked child: start workers with "spawn"')
    raise RuntimeError(f"the CUDA driver reports {result[0].name}")


class Device(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    most_shared_bytes: int
    context: int
    overlaps: bool  # whether a kernel may be launched to start before the last one ends


@functools.cache
def device(ordinal: int) -> Device:
    cuda = api()
    handle = check(cuda.cuDeviceGet(ordinal))
    major, minor, multiprocessors, shared = (
        check(
            cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        )
        for name in (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MULTIPROCESSOR_COUNT",
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        )
    )
    name = check(cuda.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
    # The primary context is the one that PyTorch, CuPy, JAX and Numba all use.
    context = int(check(cuda.cuDevicePrimaryCtxRetain(handle)))
    overlaps = (major, minor) >= OVERLAPPING and check(cuda.cuDriverGetVersion()) >= _CAPTURES_OVERLAP
    return Device(name, (major, minor), multiprocessors, shared, context, overlaps)


def configuration(blocks: int, threads: int, shared_bytes: int, overlaps: bool, stream: int) -> Any:
    """Of a launch."""
    cuda = api()
    made, early = cuda.CUlaunchConfig(), cuda.CUlaunchAttribute()
    made.gridDimX, made.blockDimX, made.sharedMemBytes, made.hStream = blocks, threads, shared_bytes, stream
    made.gridDimY = made.gridDimZ = made.blockDimY = made.blockDimZ = 1
    if overlaps:
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        made.attrs, made.numAttrs = [early], 1
    return made


def current_device() -> int:
    """The device that this thread last chose, in any library; else the first."""
    cuda = api()
    return int(check(cuda.cuCtxGetDevice())) if int(check(cuda.cuCtxGetCurrent()) or 0) else 0


def device_of(address: int) -> int:
    if not address:
        return current_device()
    cuda = api()
    return int(
        check(
            cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
        )
    )


@contextlib.contextmanager
def using(ordinal: int) -> Iterator[Any]:
    """Makes a device current for the block, and yields the driver."""
    cuda = api()
    check(cuda.cuCtxPushCurrent(device(ordinal).context))
    try:
        yield cuda
    finally:
        cuda.cuCtxPopCurrent()


def synchronize(ordinal: int, stream: int) -> None:
    with using(ordinal) as cuda:
        check(cuda.cuStreamSynchronize(stream))


def wait_for(ordinal: int, stream: int, other: int) -> None:
    """Has `stream` wait for what is now queued on `other`."""
    with using(ordinal) as cuda:
        event = check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            check(cuda.cuEventRecord(event, other))
            check(cuda.cuStreamWaitEvent(stream, event, 0))
        finally:
            cuda.cuEventDestroy(event)


def is_capturing(ordinal: int, stream: int) -> bool:
    with using(ordinal) as cuda:
        return bool(check(cuda.cuStreamIsCapturing(stream)))
