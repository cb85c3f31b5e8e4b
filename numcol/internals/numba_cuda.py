"""numba-cuda's private parts: compiling for a chosen GPU, and its simulator without NUMBA_ENABLE_CUDASIM."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba import cuda

from numcol.core.errors import BackendError
from numcol.internals import holds
from numcol.internals.numba import HAS_TEMPLATES


@contextlib.contextmanager
def compiling_for(device: Any) -> Iterator[None]:
    """Helpers are compiled for `device.compute_capability`, as the kernel is. Hold the compiler's lock.

    Left alone, numba-cuda compiles them for the current GPU, which is right unless the GPUs differ.
    """
    if not HAS_TEMPLATES:
        raise BackendError(f'backend "cuda" cannot compile with Numba {numba.__version__}: upgrade numcol')
    with contextlib.ExitStack() as undo:
        if not hasattr(np, "row_stack"):  # numba-cuda names it at its first compile; NumPy 2.5 removed it
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
            undo.callback(delattr, np, "row_stack")
        if saved := getattr(getattr(cuda, "dispatcher", None), "get_current_device", None):
            cuda.dispatcher.get_current_device = lambda: device
            undo.callback(setattr, cuda.dispatcher, "get_current_device", saved)
        yield


def _simulated(function: Any) -> Any:
    return importlib.import_module("numba.cuda.simulator.kernel").FakeCUDAKernel(function, device=False)


@functools.cache
def _can_simulate() -> bool:
    def simulator_runs() -> bool:
        seen: list[int] = []
        # The simulator replaces `cuda` in a function's globals, so this one gets its own.
        _simulated(eval("lambda seen: seen.append(cuda.grid(1))", {"cuda": cuda}))[2, 1](seen)
        return seen == [0, 1]

    return holds(simulator_runs)


def simulated(function: Any) -> Any:
    """As `cuda.jit` under NUMBA_ENABLE_CUDASIM, whether or not that is set."""
    if _can_simulate():
        return _simulated(function)
    if numba.config.ENABLE_CUDASIM:
        return cuda.jit(function)
    raise BackendError(
        'backend "simulator" cannot start in this release of Numba: set NUMBA_ENABLE_CUDASIM=1, '
        "or set NUMCOL_SIMULATE=9.0 for numcol's own"
    )


def is_device_array(value: Any) -> bool:
    """A wrong no only has the array read like any other with the CUDA Array Interface."""
    return bool(getattr(value, "__cuda_ndarray__", False))


def memory_of(simulated_array: Any) -> np.ndarray:
    """The NumPy array inside one of the simulator's device arrays."""
    inner = getattr(simulated_array, "_ary", None)
    if not isinstance(inner, np.ndarray) or inner.shape != simulated_array.shape:
        raise TypeError(
            "numcol cannot read this release of Numba's simulated arrays: pass their copy_to_host()"
        )
    return inner


def emit_call(context: Any, builder: Any, function: Any, signature: Any, arguments: Any) -> Any:
    """Calls a plain function from a primitive's LLVM code."""
    return context.compile_internal(builder, function, signature, arguments)
