"""Compiles CPU kernels, through the disk cache."""

import contextlib
import os
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir
from numba.core import config, serialize
from numba.core.caching import NullCache
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from numcol.jit import cache, host
from numcol.jit.primitives import I64, Value, compiled_only

binding.initialize_native_asmparser()  # for inline assembly

if hasattr(os, "register_at_fork"):  # a child forked while another thread compiles would wait for ever
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _DiskCache(NullCache):
    """What a Numba dispatcher asks of a cache, answered by ours."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _key(self, context: Any) -> str:
        settings = config.OPT, config.BOUNDSCHECK, config.ENABLE_AVX, host.VECTOR_BYTES
        return repr(("cpu", self.name, context.codegen().magic_tuple(), settings))

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # all that loading needs; refreshing the context takes half a second
        payload = cache.read(self._key(context))
        if payload is not None:
            with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling mends it
                return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            cache.write(self._key(result.target_context), serialize.dumps(result._reduce()))


class _LightPipeline(Compiler):
    """For kernels that are mostly LLVM code already, vectors and all.

    Numba would optimise them three times at its highest level. Once at the lowest takes half the time.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        codegen = self.state.targetctx.codegen()
        library = self.state.library = codegen.create_library("kernel")
        library.enable_object_caching()

        def set_layout(module: Any) -> None:
            module.data_layout = str(codegen.target_data)

        def optimise() -> None:
            passes = binding.create_pass_builder(codegen._tm, binding.create_pipeline_tuning_options(1))
            passes.getModulePassManager().run(library._final_module, passes)

        library._optimize_functions, library._optimize_final_module = set_layout, optimise


class Compiled(NamedTuple):
    call: Callable[..., None]  # from Python; it releases the GIL
    address: int  # of the same code as a C function
    keep_alive: Any


def emit_call(builder: Any, address: Value, *arguments: Value) -> None:
    kind = ir.FunctionType(I64.as_pointer(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


# Calls a `Compiled.address` from compiled code.
call_address = compiled_only(lambda *arguments: (numba.none, *[numba.int64] * len(arguments)), emit_call)


def compile_function(function: Callable[..., None], parallel: bool = False, light: bool = False) -> Compiled:
    """Every argument is a 64-bit integer. `function.__qualname__` must tell it from all others."""
    dispatcher = numba.njit(
        nogil=True,
        error_model="numpy",
        parallel=parallel,
        pipeline_class=_LightPipeline if light else Compiler,
    )(function)
    dispatcher._cache = _DiskCache(f"{function.__module__}.{function.__qualname__}")
    arguments = (numba.int64,) * function.__code__.co_argcount
    call = dispatcher.compile(numba.void(*arguments))
    result = dispatcher.overloads[arguments]
    return Compiled(
        call, result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name), dispatcher
    )
