"""cuFFT, called by address and on any stream, so that it serves the arrays of every library."""

import contextlib
import ctypes
import functools
import threading
import warnings
import weakref
from typing import Any

import numpy as np

from numcol.core.errors import BackendError
from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.launch import Transform

_OUT_OF_MEMORY = 2  # a value of cufftResult
_FORWARD, _INVERSE = -1, 1
# By dtype, for the forward and the inverse transform: its name, and its value of cufftType.
_KINDS = {
    "float32": (("R2C", 0x2A), ("C2R", 0x2C)),
    "float64": (("D2Z", 0x6A), ("Z2D", 0x6C)),
    "complex64": (("C2C", 0x29),) * 2,
    "complex128": (("Z2Z", 0x69),) * 2,
}
_MISSING = (
    "fastmath cannot use the FFT on the GPU without cuFFT, so large windows are slow: "
    'install numcol\'s extra for your driver, as in pip install ".[cu13]" or ".[cu12]"'
)
_captured: set["_Plan"] = set()  # a CUDA graph may read their tables at any time


@functools.cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cufft").abs_path)
    except (OSError, RuntimeError):
        warnings.warn(_MISSING, RuntimeWarning, stacklevel=2)
        return None


def _check(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise MemoryError("the GPU has no room for an FFT's plan")
    if status:
        raise BackendError(f"cuFFT reports error {status}")


def _destroy(handle: ctypes.c_int, device: int, gpu: driver.Device) -> None:
    with contextlib.suppress(RuntimeError):
        if not gpu.was_reset():
            with driver.using(device):
                _library().cufftDestroy(handle)


class _Plan:
    """It has no workspace of its own, so streams may share it. Threads take turns to queue their work."""

    def __init__(
        self,
        lengths: tuple[int, ...],
        count: int,
        dtype: np.dtype,
        inverse: bool,
        device: int,
        gpu: driver.Device,
    ) -> None:
        library, (name, kind), size = _library(), _KINDS[dtype.name][inverse], ctypes.c_size_t()
        self.handle, self.device, self.gpu, self.lock = ctypes.c_int(), device, gpu, threading.Lock()
        self.execute = getattr(library, f"cufftExec{name}")
        self.direction = [_INVERSE if inverse else _FORWARD] * (dtype.kind == "c")
        shape, dense = (ctypes.c_int * len(lengths))(*lengths), (None, 1, 0)
        with driver.using(device):
            _check(library.cufftCreate(ctypes.byref(self.handle)))
            weakref.finalize(self, _destroy, self.handle, device, gpu).atexit = False
            _check(library.cufftSetAutoAllocation(self.handle, 0))
            layout = len(lengths), shape, *dense, *dense
            _check(library.cufftMakePlanMany(self.handle, *layout, kind, count, ctypes.byref(size)))
        self.workspace_bytes = size.value

    def queue(self, source: int, target: int, workspace: int, stream: int) -> None:
        library, pointer = _library(), ctypes.c_void_p
        if driver.is_capturing(self.device, stream):
            _captured.add(self)
        with self.lock:
            _check(library.cufftSetStream(self.handle, pointer(stream)))
            if self.workspace_bytes:
                _check(library.cufftSetWorkArea(self.handle, pointer(workspace)))
            _check(self.execute(self.handle, pointer(source), pointer(target), *self.direction))


_plan = functools.lru_cache(maxsize=64)(_Plan)


def transform(device: int, *shape: Any) -> tuple[int, Transform]:
    """With a device, it is a `launch.Transforms`."""
    if _library() is None:
        raise Unsuitable
    plan, id_of = _plan(*shape, device, driver.device(device)), driver.api().cuCtxGetId

    def queue(source: int, target: int, workspace: int, stream: int) -> None:
        if id_of(None)[1] == plan.gpu.context_id:  # of the current context
            return plan.queue(source, target, workspace, stream)
        with driver.using(device):
            return _plan(*shape, device, driver.device(device)).queue(source, target, workspace, stream)

    return plan.workspace_bytes, queue
