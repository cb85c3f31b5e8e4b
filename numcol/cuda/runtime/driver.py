"""The CUDA driver: devices, contexts and streams. Its bindings are imported on first use."""

import contextlib
import functools
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from numcol.core.errors import BackendError
from numcol.cuda.runtime.launch import OVERLAPPING

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # 0 names the legacy default stream too
NO_COMPILER = (
    'backend "cuda" needs numba-cuda and NVIDIA\'s compiler: '
    'install numcol\'s extra for your driver, as in pip install ".[cu13]" or ".[cu12]"'
)
_INVALID_VALUE, _OUT_OF_MEMORY, _CAPTURE_IMPLICIT = 1, 2, 906  # values of CUresult
_NO_CONTEXT = 201, 709  # an invalid context, and a destroyed one
_CAPTURES_OVERLAP = 12, 3  # older drivers refuse a programmatic dependent launch in a graph
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major release of CUDA
_ROCM_DEVICE = "/dev/kfd"  # of the Linux driver for AMD's GPUs
_owner: int | None = None  # the process that started the driver


def _without_nvidia(message: str) -> BackendError:
    if os.path.exists(_ROCM_DEVICE) and not shutil.which("nvidia-smi"):
        message = "backend \"cuda\" runs on NVIDIA's GPUs alone, and this machine has AMD's (ROCm)"
    return BackendError(message)


def _version(cuda: Any) -> tuple[int, int]:
    major, rest = divmod(check(cuda.cuDriverGetVersion()), 1000)
    return major, rest // 10


def version() -> tuple[int, int]:
    """The release of CUDA that the driver came with."""
    return _version(api())


def too_old(subject: str, needed: int, found: tuple[int, int]) -> str:
    wanted = f"driver {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else "a newer driver"
    return f"{subject} needs {wanted}, and this one is for CUDA {found[0]}.{found[1]}: install a newer driver"


@functools.cache
def api() -> Any:
    global _owner
    if sys.platform == "darwin":
        raise BackendError('backend "cuda" cannot run on macOS, for which NVIDIA has no driver: use "cpu"')
    try:
        from cuda.bindings import driver
    except ImportError:
        raise _without_nvidia(NO_COMPILER) from None
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # each version of the bindings has its own for a missing library
        raise _without_nvidia(
            'backend "cuda" needs a GPU and its driver: install NVIDIA\'s driver'
        ) from error
    if status:
        raise _without_nvidia(
            f'backend "cuda" found no usable GPU ({status.name}): install or check NVIDIA\'s driver'
        )
    if (found := _version(driver))[0] < (oldest := min(_FIRST_DRIVERS)):
        raise BackendError(too_old('backend "cuda"', oldest, found))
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
    context_id: int  # after a reset, the context has the same handle and another id
    overlaps: bool  # programmatic dependent launch: a kernel may start before the last one ends

    def was_reset(self) -> bool:
        """Whether its context is destroyed, with all memory and kernels, as by `numba.cuda.close()`."""
        answer = api().cuCtxGetId(self.context)
        return bool(answer[0] in _NO_CONTEXT or check(answer) != self.context_id)


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    gpu = _devices.get(ordinal)
    if gpu is None or gpu.was_reset():
        gpu = _devices[ordinal] = _open(ordinal)
    return gpu


def _open(ordinal: int) -> Device:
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
    overlaps = (major, minor) >= OVERLAPPING and version() >= _CAPTURES_OVERLAP
    context_id = check(cuda.cuCtxGetId(context))
    return Device(name, (major, minor), multiprocessors, shared, context, context_id, overlaps)


def configuration(blocks: int, threads: int, shared_bytes: int, overlaps: bool, stream: int) -> Any:
    """The `CUlaunchConfig` of a 1-D grid. `overlaps` asks for a programmatic dependent launch."""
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
    answer = api().cuCtxGetDevice()
    return 0 if answer[0] in _NO_CONTEXT else int(check(answer))


def device_of(address: int) -> int | None:
    """The GPU that has this address, or None. An empty array has none, and is on the current GPU."""
    if not address:
        return current_device()
    cuda = api()
    answer = cuda.cuPointerGetAttribute(cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return None if answer[0] == _INVALID_VALUE else int(check(answer))


@contextlib.contextmanager
def using(ordinal: int) -> Iterator[Any]:
    """Makes a device current for the block, and yields the driver.

    The thread's capture mode is relaxed meanwhile. In any other, to allocate, to free or to wait invalidates
    a CUDA graph that is being captured, even on another stream and by another thread.
    """
    cuda = api()
    check(cuda.cuCtxPushCurrent(device(ordinal).context))
    exchange = cuda.cuThreadExchangeStreamCaptureMode
    status, mode = exchange(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield cuda
    finally:
        if not status:
            exchange(mode)
        cuda.cuCtxPopCurrent()


def is_capturing(ordinal: int, stream: int) -> bool:
    if stream <= LEGACY_STREAM:
        return False
    if stream != PER_THREAD_STREAM and not (answer := api().cuStreamIsCapturing(stream))[0]:
        return bool(answer[1])
    with using(ordinal) as cuda:
        return bool(check(cuda.cuStreamIsCapturing(stream)))


def check_usable(ordinal: int, stream: int) -> None:
    """Refuses the default stream while a stream that synchronizes with it is capturing a graph."""
    if stream > LEGACY_STREAM or not api().cuStreamIsCapturing(stream)[0]:
        return
    with using(ordinal) as cuda:  # that answer was for whichever context is current, or for none
        status = cuda.cuStreamIsCapturing(stream)[0]
    if status == _CAPTURE_IMPLICIT:
        raise BackendError(
            "an array is on the default stream, which cannot be used while a CUDA graph is being captured: "
            "put the first argument on the stream that is captured, as with a Numba array's bind(stream)"
        )


def check_waitable(ordinal: int, stream: int) -> None:
    check_usable(ordinal, stream)
    if is_capturing(ordinal, stream):
        raise BackendError(
            "this call cannot be captured in a CUDA graph, since it waits for the GPU. So does any that "
            "makes a Conv, takes a JAX array, or copies an array: to or from the host, or because it is "
            "unaligned or overlaps out"
        )


def synchronize(ordinal: int, stream: int) -> None:
    with using(ordinal) as cuda:
        check_waitable(ordinal, stream)
        check(cuda.cuStreamSynchronize(stream))


def wait_for(ordinal: int, stream: int, other: int) -> None:
    """Has `stream` wait for what is now queued on `other`."""
    with using(ordinal) as cuda:
        check_usable(ordinal, min(stream, other))
        event = check(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            check(cuda.cuEventRecord(event, other))
            check(cuda.cuStreamWaitEvent(stream, event, 0))
        finally:
            cuda.cuEventDestroy(event)


class Event:
    def __init__(self, handle: Any) -> None:
        self.handle = handle


def record(ordinal: int, stream: int) -> Event:
    """An event behind what is now queued on a stream. Any thread may wait to `reach` it."""
    with using(ordinal) as cuda:
        check_waitable(ordinal, stream)
        flags = cuda.CUevent_flags
        event = Event(check(cuda.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)))
        weakref.finalize(event, cuda.cuEventDestroy, event.handle).atexit = False
        check(cuda.cuEventRecord(event.handle, stream))
        return event


def reach(ordinal: int, event: Event) -> None:
    with using(ordinal) as cuda:
        check(cuda.cuEventSynchronize(event.handle))
