"""Compiles CPU kernels, through the disk cache."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding, ir
from numba import config

from numcol.internals.numba import Compiled, DiskCache, compile_kernel, compiler_lock
from numcol.jit import cache, host
from numcol.jit.primitives import I64, Value, compiled_only

binding.initialize_native_asmparser()  # for inline assembly

if hasattr(os, "register_at_fork"):  # a child forked while another thread compiles would wait for ever
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=compiler_lock.release,
    )


def on_words(emit: Callable[..., Value], returns: bool = False) -> Callable[..., Any]:
    """Lets a kernel call `emit(builder, *words)` on 64-bit integers. It `returns` one, or nothing."""
    result = numba.int64 if returns else numba.none
    return compiled_only(lambda *words: (result, *[numba.int64] * len(words)), emit)


def emit_call(builder: Any, address: Value, *arguments: Value) -> None:
    kind = ir.FunctionType(I64.as_pointer(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def _emit_increment(builder: Any, address: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")


call_address = on_words(emit_call)  # a `Compiled.address`
atomic_increment = on_words(_emit_increment, returns=True)  # returns the word as it was

_NO_CACHE = SimpleNamespace(read=lambda key: None, write=lambda key, payload: None)


def compile_function(
    function: Callable[..., None], parallel: bool = False, light: bool = False, cached: bool = True
) -> Compiled:
    """Every argument is a 64-bit integer. `function.__qualname__` must tell it from all others.

    `light` is for a kernel that is vectorised by hand, and needs little of the optimiser.
    """
    settings = config.OPT, config.BOUNDSCHECK, config.ENABLE_AVX, host.VECTOR_BYTES
    stored = DiskCache(
        cache if cached else _NO_CACHE, ("cpu", function.__module__, function.__qualname__, settings)
    )
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return compile_kernel(function, signature, stored, light, error_model="numpy", parallel=parallel)
