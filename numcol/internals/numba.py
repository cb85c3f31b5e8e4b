"""What numcol uses of Numba beyond its documented extension API.

A probe must compile nothing, so the parts that only a compile can try are tried by the first real one.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import pickle
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import models, register_model, type_callable

from numcol.internals import failed_probes, holds

# The module and the class of the CUDA simulator's device arrays. If renamed, they are read as NumPy's.
SIMULATED_ARRAY = "numba.cuda.simulator.cudadrv.devicearray", "FakeCUDAArray"
_POOL = "numba.np.ufunc.parallel"
_MOST_ARGUMENTS = 32  # of a primitive


def _core(name: str) -> Any:
    return importlib.import_module(f"numba.core.{name}")


def _lock_is_reentrant() -> bool:
    with (lock := _core("compiler_lock").global_compiler_lock), lock:
        return lock.is_locked() and callable(lock.acquire) and callable(lock.release)


# A lock of our own still keeps numcol's compiles apart, though not from the user's.
compiler_lock = (
    _core("compiler_lock").global_compiler_lock if holds(_lock_is_reentrant) else threading.RLock()
)


def _template(function: Any, typer: Callable[..., Any]) -> Any:
    def generic(self: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return None if keywords else typer(*args)

    members = {"key": function, "prefer_literal": True, "generic": generic}
    return type("Template", (_core("typing.templates").AbstractTemplate,), members)


def _type_by_template(function: Any, typer: Callable[..., Any]) -> None:
    _core("typing.templates").infer_global(function, types.Function(_template(function, typer)))


def _type_publicly(function: Any, typer: Callable[..., Any]) -> None:
    """Enough for the CPU. The GPU's 32-bit integers need casts that `type_callable` refuses."""
    named: Any = functools.partial(typer)  # Numba would pack `*args` into a tuple
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"x{index}", kind, default=None) for index in range(_MOST_ARGUMENTS)]
    named.__signature__ = inspect.Signature(parameters)
    type_callable(function)(lambda context: named)


def _templates_answer() -> bool:
    template = _template(None, lambda kind: kind(kind))(None)
    answer = template.apply((types.int8,), {})
    return answer == types.int8(types.int8) and callable(_core("typing.templates").infer_global)


HAS_TEMPLATES = holds(_templates_answer)
# Takes a function, and a typer from the types of a call's arguments to its signature or None.
declare_type = _type_by_template if HAS_TEMPLATES else _type_publicly


def _manager_publicly() -> Any:
    """Numba hands its manager of data models to each model that it makes for a compile."""

    class Bait(types.Type):
        pass

    managers: list[Any] = []

    @register_model(Bait)
    def model(manager: Any, kind: Any) -> Any:
        managers.append(manager)
        return models.OpaqueModel(manager, kind)

    numba.cfunc(types.void(Bait("numcol_bait")))(lambda bait: None)
    return managers[0]


def _manager_answers() -> bool:
    return _core("datamodel").default_manager.lookup(types.int16).get_value_type() == ir.IntType(16)


# From a Numba type to its data model, which knows its LLVM types.
data_model = (_core("datamodel").default_manager if holds(_manager_answers) else _manager_publicly()).lookup


class Compiled(NamedTuple):
    call: Callable[..., Any]  # from Python; it releases the GIL
    address: int  # of the same code as a C function
    keep_alive: Any


class DiskCache:
    """What a Numba dispatcher asks of a cache, for one kernel. `store` has `read` and `write`, by key."""

    def __init__(self, store: Any, key: object) -> None:
        self.store, self.key = store, key

    def _key(self, context: Any) -> str:
        return repr((self.key, context.codegen().magic_tuple()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        _core("runtime").rtsys.initialize(context)  # enough to load; a full refresh takes half a second
        if (payload := self.store.read(self._key(context))) is not None:
            with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling mends it
                return _core("compiler").CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            self.store.write(self._key(result.target_context), _core("serialize").dumps(result._reduce()))


def _light_pipeline(*arguments: Any) -> Any:
    """For kernels that are mostly LLVM code already, vectors and all.

    Numba would optimise them three times at its highest level. Once at the lowest takes half the time.
    """
    pipeline = _core("compiler").Compiler(*arguments)
    codegen = pipeline.state.targetctx.codegen()
    library = pipeline.state.library = codegen.create_library("kernel")
    library.enable_object_caching()

    def set_layout(module: Any) -> None:
        module.data_layout = str(codegen.target_data)

    def optimise() -> None:
        passes = binding.create_pass_builder(codegen._tm, binding.create_pipeline_tuning_options(1))
        passes.getModulePassManager().run(library._final_module, passes)

    library._optimize_functions, library._optimize_final_module = set_layout, optimise
    return pipeline


def _compile_cached(function: Any, signature: Any, cache: DiskCache, **options: Any) -> Compiled:
    dispatcher = numba.njit(nogil=True, **options)(function)
    dispatcher._cache = cache
    call, result = dispatcher.compile(signature), dispatcher.overloads[signature.args]
    symbol = result.fndesc.llvm_cfunc_wrapper_name
    address = result.library.get_pointer_to_function(symbol)
    if not (callable(call) and symbol.startswith("cfunc.") and address):
        raise LookupError("Numba made no function with C's calling convention")
    return Compiled(call, address, dispatcher)


def _compile_lightly(*arguments: Any, **options: Any) -> Compiled:
    return _compile_cached(*arguments, pipeline_class=_light_pipeline, **options)


def _compile_publicly(function: Any, signature: Any, cache: DiskCache, **options: Any) -> Compiled:
    """With no cache, since Numba's own can run stale code."""
    compiled = numba.cfunc(signature, **options)(function)
    return Compiled(compiled.ctypes, compiled.address, compiled)


def compile_kernel(function: Any, signature: Any, cache: DiskCache, light: bool, **options: Any) -> Compiled:
    """By the first way that works. One that fails where a later one does not is never tried again."""
    failed = []
    with compiler_lock:
        for way in (_compile_lightly, _compile_cached) if light else (_compile_cached,):
            if (name := f"{__name__}.{way.__name__}") not in failed_probes:
                with contextlib.suppress(Exception):
                    compiled = way(function, signature, cache, **options)
                    break
                failed.append(name)
        else:  # a fault of the kernel's own is raised here
            compiled = _compile_publicly(function, signature, cache, **options)
        failed_probes.update(failed)
    return compiled


@functools.cache
def thread_counter() -> Callable[[], int]:
    """Returns `numba.get_num_threads` without its two locks. The thread pool must have started."""

    def count_agrees() -> bool:
        return bool(sys.modules[_POOL]._get_num_threads() == numba.get_num_threads())

    return sys.modules[_POOL]._get_num_threads if holds(count_agrees) else numba.get_num_threads


def finds_tbb() -> bool:
    """Whether Numba can use TBB. A wrong no only keeps a forked child on one thread."""
    with contextlib.suppress(Exception):
        sys.modules[_POOL]._check_tbb_version_compatible()
        return bool(importlib.import_module("numba.np.ufunc.tbbpool"))
    return False


@functools.cache
def _add_division_pass(rewrites: Any, mark: str, replacement: Any) -> bool:
    def match(self: Any, function: Any, block: Any, *unused: Any) -> bool:
        """It changes the block in place, so there is nothing to apply."""
        with contextlib.suppress(AttributeError, TypeError):  # every compile in the process comes here
            if mark in function.func_id.func.__globals__:
                for expression in (*block.find_exprs("binop"), *block.find_exprs("inplace_binop")):
                    if expression.fn is operator.itruediv:
                        expression.fn = expression.immutable_fn = replacement
                    elif expression.fn is operator.truediv:
                        expression.fn = replacement
        return False

    def pass_registers() -> bool:
        rewrites.register_rewrite("before-inference")(type("Division", (rewrites.Rewrite,), {"match": match}))
        return True

    return holds(pass_registers)


def replace_division(mark: str, replacement: Any) -> bool:
    """Has each compiler imported so far call `replacement` for `/`, in functions with the global `mark`."""
    found = filter(None, map(sys.modules.get, ("numba.core.rewrites", "numba.cuda.core.rewrites")))
    return any([_add_division_pass(rewrites, mark, replacement) for rewrites in found])  # noqa: C419


def _exceptions_are_pickled() -> bool:
    return ".const.picklebuf" in str(_core("pythonapi").PythonAPI.serialize_object.__code__.co_consts)


def raises_or_allocates(dispatcher: Any, arguments: tuple[Any, ...]) -> bool:
    """Of a function that has been compiled for these types, and of those that it calls."""
    code, pending = dispatcher.inspect_llvm(arguments), []
    bodies = dict(re.findall(r'^define [^@\n]*@"?([^"(]+)"?\((.*?)^}', code, re.S | re.M))

    def entry_is_found() -> bool:
        pending.append(dispatcher.overloads[arguments].fndesc.mangled_name)
        return pending[0] in bodies

    if not (holds(_exceptions_are_pickled) and holds(entry_is_found)):
        # Every compiled function returns a status, zero for success. This errs towards yes.
        return bool(re.search(r"ret i32 (?!0\b)", code))
    while pending:
        body = bodies.pop(pending.pop(), "")
        if re.search(r'@"?\.const\.picklebuf|call .*@"?NRT_', body):
            return True
        pending += re.findall(r'call [^@\n]*@"?([^"(]+)', body)
    return False


def cause_of(error: Exception) -> str:
    """The last complaint in Numba's report, which is about the user's own code; or else its first lines."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines()]
    starts = [index for index, line in enumerate(lines) if "Failed in " in line or line.startswith("Unsupp")]
    lines = lines[starts[-1] + ("Failed in " in lines[starts[-1]]) :] if starts else lines
    cause = " ".join(filter(None, lines[:4]))
    cause = re.split('There are |File "|During: ', cause)[0]
    return re.sub(r"\bFunction\(<(?:built-in )?(?:function|ufunc) '?(\w+)[^>]*>\)", r"\1", cause).strip()
