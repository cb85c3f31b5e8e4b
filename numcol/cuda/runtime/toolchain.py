"""numba.cuda for the rest of the package: compiling, assembling, simulating, and Numba's device arrays."""

import functools
import re
import types
import warnings
from typing import Any

import numba
import numpy as np
from numba import cuda

from numcol.core.errors import BackendError
from numcol.cuda.runtime.launch import OVERLAPPING
from numcol.internals import numba_cuda
from numcol.internals.numba import compiler_lock
from numcol.jit.primitives import gpu_target
from numcol.jit.tables import GPU_SYMBOL

Capability = tuple[int, int]


def _target(capability: Capability) -> tuple[Any, ...]:
    """Hopper's wgmma needs the target sm_90a, whose code runs on no other GPU."""
    return (*capability, "a") if capability == (9, 0) else capability


# Inline float32 division: an approximate quotient (2 ulp), then one correction by its exact remainder.
_DIVISION = (
    r"{.reg .f32 q, r; .reg .pred p; div.full.f32 q, \2, \3; neg.f32 r, q; fma.rn.f32 r, r, \3, \2; "
    r"testp.normal.f32 p, r; setp.ne.and.f32 p, r, 0f00000000, p; div.full.f32 r, r, \3; "
    r"@p add.rn.f32 q, q, r; mov.f32 \1, q;}"
)


def _without_calls(ptx: str) -> str:
    """ptxas makes an exact division a subroutine call, and serialises the wgmmas of a kernel with a call."""
    ptx = re.sub(r"\brcp\.rn\.f32\s+([^,]+),", r"div.rn.f32 \1, 0f3F800000,", ptx)
    return re.sub(r"(?m)^\s*div\.rn\.f32\s+([^,]+),([^,]+),([^;]+);", _DIVISION, ptx)


def to_ptx(kernel: Any, capability: Capability, table_words: int) -> str:
    """The PTX of a `@cuda.jit` kernel, edited to take its table of arguments by value.

    Numba has no such parameter. So the kernel reads a `.const` array, which here becomes a `.param`.
    """
    if numba.config.ENABLE_CUDASIM:
        raise BackendError("arrays on a real GPU need Numba's compiler: unset NUMBA_ENABLE_CUDASIM")
    with (
        compiler_lock,
        numba_cuda.compiling_for(gpu_target),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        gpu_target.compute_capability = target = _target(capability)
        bounds = getattr(kernel.py_func, "launch_bounds", None)
        signature = numba.void(numba.int64)
        ptx, _ = cuda.compile_ptx(
            kernel.py_func, signature, device=False, abi="numba", cc=target, launch_bounds=bounds
        )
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


def streaming(ptx: str) -> str:
    """With stores that are marked as the first to be evicted."""
    return ptx.replace("st.global.", "st.global.cs.")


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
    source = source_of(kernel)
    quiet: Any = functools.partial(np.errstate(all="ignore")(source))  # a GPU overflows in silence
    quiet.__globals__ = source.__globals__  # where the simulator replaces `cuda`
    numba_cuda.simulated(quiet)[blocks, threads](table)


def jit(function: Any, threads: int, blocks: int) -> Any:
    """`cuda.jit` with launch bounds: at most `threads` a block, and at least `blocks` an SM."""
    function.launch_bounds = threads, blocks  # for `to_ptx`
    return cuda.jit(function)


def stream_kept_by(owner: Any, handle: int) -> Any:
    """Numba's name for a stream of another library's, which lives only as long as `owner`."""
    stream = cuda.external_stream(handle)
    stream.kept_by = owner
    return stream


def array_over(owner: Any, shape: tuple[int, ...], dtype: np.dtype, stream: Any) -> Any:
    """A contiguous device array of the memory at `owner.address`."""
    in_bytes = *shape[:-1], shape[-1] * dtype.itemsize  # the interface has no name for bfloat16 or float8
    interface = {"version": 3, "shape": in_bytes, "typestr": "|u1", "data": (owner.address, False)}
    return cuda.from_cuda_array_interface(interface, owner).view(dtype).bind(stream)


def device_array(shape: tuple[int, ...], dtype: np.dtype, stream: Any) -> Any:
    try:
        return cuda.device_array(shape, dtype, stream=stream)
    except Exception as error:
        if "OUT_OF_MEMORY" in str(error):
            raise MemoryError from error
        raise
