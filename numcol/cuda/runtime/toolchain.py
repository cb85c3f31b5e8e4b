"""The only importer of numba.cuda: compiling, assembling, simulating, and Numba's device arrays."""

import contextlib
import functools
import math
import re
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba import cuda
from numba.core.compiler_lock import global_compiler_lock

from numcol.core.axes import contiguous_strides
from numcol.core.errors import BackendError
from numcol.cuda.runtime.launch import OVERLAPPING
from numcol.jit.primitives import gpu_target
from numcol.jit.tables import GPU_SYMBOL

Capability = tuple[int, int]


@contextlib.contextmanager
def _patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    saved = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if saved is None else setattr(owner, name, saved)


def _target(capability: Capability) -> tuple[Any, ...]:
    """Hopper's own instructions need code that runs on it alone."""
    return (*capability, "a") if capability == (9, 0) else capability


# A quotient within two last places, and one correction by its exact remainder.
_DIVISION = (
    r"{.reg .f32 q, r; .reg .pred p; div.full.f32 q, \2, \3; neg.f32 r, q; fma.rn.f32 r, r, \3, \2; "
    r"testp.normal.f32 p, r; setp.ne.and.f32 p, r, 0f00000000, p; div.full.f32 r, r, \3; "
    r"@p add.rn.f32 q, q, r; mov.f32 \1, q;}"
)


def _without_calls(ptx: str) -> str:
    """A division calls a routine, and in a kernel with any call, Hopper's products wait for each other."""
    ptx = re.sub(r"\brcp\.rn\.f32\s+([^,]+),", r"div.rn.f32 \1, 0f3F800000,", ptx)
    return re.sub(r"(?m)^\s*div\.rn\.f32\s+([^,]+),([^,]+),([^;]+);", _DIVISION, ptx)


def to_ptx(kernel: Any, capability: Capability, table_words: int) -> str:
    """The PTX of a `@cuda.jit` kernel, with its one parameter turned into the table itself."""
    if numba.config.ENABLE_CUDASIM:
        raise BackendError("arrays on a real GPU need Numba's compiler: unset NUMBA_ENABLE_CUDASIM")
    with (
        global_compiler_lock,
        # numba-cuda names this at its first compile; NumPy 2.5 removed it.
        _patched(np, "row_stack", getattr(np, "row_stack", lambda arrays: np.vstack(arrays))),
        # It compiles helpers for the current device, which may be another, or none.
        _patched(cuda.dispatcher, "get_current_device", lambda: gpu_target),
        _patched(gpu_target, "compute_capability", _target(capability)),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        ptx, _ = cuda.compile_ptx(
            kernel.py_func, numba.void(numba.int64), device=False, abi="numba", cc=_target(capability),
            launch_bounds=kernel.targetoptions.get("launch_bounds"),
        )  # fmt: skip
    ptx, declared = re.subn(rf"^\.extern \.const .*\b{GPU_SYMBOL}\b.*$", "", ptx, flags=re.MULTILINE)
    ptx, entries = re.subn(
        r"\.entry \S+\(\s*\.param [^)]*\)",
        f".entry kernel(.param .align 64 .b8 {GPU_SYMBOL}[{8 * table_words}])",
        ptx,
    )
    ptx = ptx.replace("ld.const.", "ld.param.")
    if (declared, entries) != (1, 1) or ".const" in ptx:
        raise BackendError(
            'backend "cuda" cannot use the PTX of this version of numba-cuda: its form has changed'
        )
    assert capability < OVERLAPPING or "griddepcontrol.wait" in ptx, (
        "every kernel must await the earlier ones"
    )
    return _without_calls(ptx) if "wgmma" in ptx else str(ptx)


def assemble(ptx: str, capability: Capability) -> bytes:
    """Machine code. The driver could make it too, but not from PTX that is newer than itself."""
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(arch="sm_" + "".join(map(str, _target(capability))))
    return bytes(Program(ptx, "ptx", options).compile("cubin").code)


def source_of(kernel: Any, **names: Any) -> Any:
    """A kernel's Python function, with its own globals: a compile in another thread needs the real `cuda`."""
    source = kernel.py_func
    return types.FunctionType(
        source.__code__, source.__globals__ | names, source.__name__, None, source.__closure__
    )


def simulate(kernel: Any, blocks: int, threads: int, table: list[int]) -> None:
    """Runs a kernel's Python source in Numba's simulator. Only one may run at a time."""
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    source = source_of(kernel)
    quiet: Any = functools.partial(np.errstate(all="ignore")(source))  # a GPU overflows in silence
    quiet.__globals__ = source.__globals__  # where the simulator replaces `cuda`
    FakeCUDAKernel(quiet, device=False)[blocks, threads](table)


def jit(function: Any, threads: int, blocks: int) -> Any:
    """`cuda.jit`, for blocks of at most `threads`, of which a multiprocessor must hold `blocks`."""
    real = getattr(cuda, "implementation", "") == "NVIDIA" and not numba.config.ENABLE_CUDASIM
    return cuda.jit(function, launch_bounds=(threads, blocks)) if real else cuda.jit(function)


def is_device_array(value: Any) -> bool:
    return bool(getattr(value, "__cuda_ndarray__", False))


def stream_kept_by(owner: Any, handle: int) -> Any:
    """Numba's name for a stream of another library's, which lives only as long as `owner`."""
    stream = cuda.external_stream(handle)
    stream.kept_by = owner
    return stream


def array_over(owner: Any, shape: tuple[int, ...], dtype: np.dtype, stream: Any) -> Any:
    """A contiguous device array of the memory at `owner.address`."""
    size, strides = math.prod(shape) * dtype.itemsize, contiguous_strides(shape, dtype.itemsize)
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (owner.address, False)}
    memory = cuda.from_cuda_array_interface(interface, owner).gpu_data
    return cuda.devicearray.DeviceNDArray(shape, strides, dtype, stream, memory)


def device_array(shape: tuple[int, ...], dtype: np.dtype, stream: Any) -> Any:
    try:
        return cuda.device_array(shape, dtype, stream=stream)
    except Exception as error:
        if "OUT_OF_MEMORY" in str(error):
            raise MemoryError from error
        raise


__all__ = [
    "array_over", "assemble", "cuda", "device_array", "is_device_array", "jit", "simulate", "source_of",
    "stream_kept_by", "to_ptx",
]  # fmt: skip
