"""An epilogue: from a name or a user's function to one that kernels can call on either backend."""

import builtins
import contextlib
import functools
import hashlib
import inspect
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from numcol import cache, dtypes
from numcol.dtypes import FLOAT32, FLOAT64
from numcol.epilogue import division, snapshot
from numcol.epilogue.activations import ACTIVATIONS
from numcol.epilogue.scalar_math import SUBSTITUTES
from numcol.errors import check_choice

_FLOAT32_RANGE = 2.0**-126, 2.0**127


def take(epilogue: Any) -> Any:
    """The argument as it is now, fit to key a cache."""
    if epilogue is None:
        return None
    if isinstance(epilogue, str):
        return check_choice("epilogue", epilogue, ACTIVATIONS)
    if not callable(epilogue):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise TypeError(f"epilogue must be a function or one of {names}; got {epilogue!r}")
    try:
        return snapshot.take(epilogue)
    except snapshot.Uncapturable as error:
        raise TypeError(f"epilogue cannot be compiled: it {error}") from None


def _compile_as(function: Any, body: Any) -> None:
    """Dividing by zero must give infinity. The CPU's compiler has to be told, and the GPU's cannot be."""

    def choose(*values: Any, **named: Any) -> Any:
        division.install()
        return body

    for target, options in ("cpu", {"error_model": "numpy"}), ("generic", {}):
        overload(function, jit_options=options, strict=False, target=target)(choose)


class _Builder:
    """Makes jitable functions of snapshots. Where `single`, Python's floats become float32, as they do
    beside a float32 in NumPy; Numba would carry on in float64."""

    def __init__(self, symbol: str, single: bool) -> None:
        self.symbol, self.single, self.count = symbol, single, 0

    def constant(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return value.replace(co_consts=tuple(map(self.constant, value.co_consts)))
        if type(value) is float and self.single:
            low, high = _FLOAT32_RANGE
            return value if 0 < abs(value) < low or high < abs(value) < np.inf else np.float32(value)
        return SUBSTITUTES.get(value, value) if callable(value) else value

    def build(self, part: Any) -> Any:
        if isinstance(part, snapshot.Constant):
            return self.constant(part.value)
        if isinstance(part, snapshot.Record):
            kind, entries = part.kind.value, map(self.build, part.entries)
            return tuple(entries) if kind is tuple else kind(*entries)
        if isinstance(part, snapshot.Module):
            module = types.ModuleType(self.fresh_name())
            vars(module).update({name: self.build(value) for name, value in part.attributes})
            return module
        return self.function(part)

    def fresh_name(self) -> str:
        self.count += 1
        return f"{self.symbol}_{self.count}"

    def function(self, part: snapshot.Function) -> Any:
        code = self.constant(part.code.value)
        code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
        scope = {"__name__": __name__, "max": SUBSTITUTES[builtins.max], "min": SUBSTITUTES[builtins.min]}
        scope[division.MARK] = True
        scope |= {name: self.build(value) for name, value in part.globals}
        given, parameters = dict(part.defaults), code.co_varnames[: code.co_argcount]
        if set(given) != set(parameters[len(parameters) - len(given) :]):
            raise TypeError(
                f"epilogue must have its defaults last; got them for {sorted(given)} of {parameters}"
            )
        defaults = tuple(self.build(given[name]) for name in parameters if name in given)
        cells = tuple(types.CellType(self.build(cell)) for cell in part.cells)
        function = types.FunctionType(code, scope, None, defaults, cells)
        function.__qualname__ = self.fresh_name()
        _compile_as(function, function)
        return function


def _cause(error: Exception) -> str:
    """The last complaint in Numba's report, which is the one about the user's own code."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines()]
    starts = [index for index, line in enumerate(lines) if "Failed in " in line or line.startswith("Unsupp")]
    lines = lines[starts[-1] + ("Failed in " in lines[starts[-1]]) :] if starts else lines
    cause = " ".join(filter(None, lines[:4]))
    cause = re.split('There are |File "|During: ', cause)[0]
    return re.sub(r"\bFunction\(<(?:built-in )?(?:function|ufunc) '?(\w+)[^>]*>\)", r"\1", cause).strip()


def _raises_or_allocates(code: str, symbol: str) -> bool:
    """Of an LLVM function and those that it calls. To raise is to hand back a pickled exception."""
    bodies = dict(re.findall(r'^define [^@\n]*@"?([^"(]+)"?\((.*?)^}', code, re.S | re.M))
    pending = [symbol]
    while pending:
        body = bodies.pop(pending.pop(), "")
        if re.search(r'@"?\.const\.picklebuf|call .*@"?NRT_', body):
            return True
        pending += re.findall(r'call [^@\n]*@"?([^"(]+)', body)
    return False


class Epilogue:
    """A function for arguments of given dtypes. Its repr names all that its code depends on."""

    def __init__(self, taken: Any, arguments: tuple[np.dtype, ...]) -> None:
        self.name = taken if isinstance(taken, str) else None
        self.arguments = arguments
        self._digest = hashlib.sha256(repr((taken, arguments)).encode()).hexdigest()[:24]
        single = arguments[0] == FLOAT32 and not {FLOAT64, np.dtype(np.complex128)} & {*arguments}
        part = snapshot.take(ACTIVATIONS[taken]) if self.name else taken
        body = _Builder(f"epilogue_{self._digest}", single).build(part)
        self._check_parameters(part, body)

        def call(*values: Any) -> Any:
            return body(*values)

        def function(*values: Any) -> Any:
            """In the simulator. Python's own arithmetic would raise where a kernel's gives infinity."""
            return self._compiled(*values)

        call.__qualname__ = f"epilogue_{self._digest}"
        self._compiled = numba.njit(error_model="numpy")(call)
        _compile_as(function, call)
        self.function: Callable[..., Any] = function
        self.returns = self._named_result() if self.name else self._checked_result()

    def __repr__(self) -> str:
        return self._digest

    def compile(self) -> Any:
        """For the CPU, on its own."""
        if numba.config.DISABLE_JIT:
            return None
        signature = (numba.types.BaseTuple.from_types([numba.from_dtype(dtype) for dtype in self.arguments]),)
        with warnings.catch_warnings(action="ignore"):
            self._compiled.compile(signature)
        return self._compiled.overloads[signature]

    def _check_parameters(self, part: Any, body: Any) -> None:
        with contextlib.suppress(ValueError):  # some built-in functions do not tell
            try:
                inspect.signature(body).bind(*self.arguments)
                if isinstance(part, snapshot.Function) and part.by_position < min(
                    len(self.arguments), body.__code__.co_argcount
                ):
                    raise TypeError
            except TypeError:
                raise TypeError(
                    f"epilogue must take the value and one parameter for each of {len(self.arguments) - 1} "
                    f"operands, by position; got {self.name or 'a function'} of {inspect.signature(body)}"
                ) from None

    def _named_result(self) -> np.dtype:
        (value,) = self.arguments
        if dtypes.is_complex(value):
            raise TypeError(f"epilogue {self.name!r} needs real values; got {value}")
        return value if self.name == "relu" or dtypes.is_float(value) else FLOAT64

    def _checked_result(self) -> np.dtype:
        """Compiles it alone, so that a fault is reported as its own, before anything is written."""
        if numba.config.DISABLE_JIT:
            return np.result_type(FLOAT64, *self.arguments)
        key = f"epilogue {self}"
        if known := cache.read(key):
            return np.dtype(known.decode())
        start = f"epilogue cannot be compiled for ({', '.join(map(str, self.arguments))})"
        try:
            result = self.compile()
        except Exception as error:  # Numba's errors have no common class
            raise TypeError(f"{start}: {_cause(error)}") from error
        returned = numba.types.unliteral(result.signature.return_type)
        if _raises_or_allocates(result.library.get_llvm_str(), result.fndesc.mangled_name):
            raise TypeError(
                f"{start}: a kernel can neither raise nor allocate. Remove raise, assert and arrays, and "
                "keep each index in range with min and max"
            )
        if not isinstance(returned, numba.types.Number | numba.types.Boolean):
            raise TypeError(f"{start}: it must return one number; it returns {returned}")
        cache.write(key, returned.name.encode())
        return np.dtype(returned.name)


# Kernels are cached by identity, and Numba never unloads code, so these stay for good.
specialise = functools.cache(Epilogue)
