"""Checks an epilogue, and compiles it for the dtypes of a call."""

import contextlib
import functools
import hashlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.core.errors import check_choice
from numcol.internals.numba import cause_of, raises_or_allocates
from numcol.jit import cache
from numcol.jit.epilogue import captured, division, formula, snapshot
from numcol.jit.epilogue.activations import ACTIVATIONS
from numcol.jit.epilogue.building import Builder, compile_as
from numcol.jit.epilogue.captured import WithNumbers
from numcol.jit.epilogue.formula import CLAMPS, Formula
from numcol.jit.unpatched import unpatched

_FAILED = b"failed"  # in the disk cache, in place of the name of the result's dtype
_need_constants: set[WithNumbers] = set()


class NeedsConstants(Exception):
    """The function does not compile with these numbers as run-time arguments: call `settled` again."""


def take(epilogue: Any) -> Any:
    """The checked `epilogue` argument as a hashable value: None, a name, a `Formula` or a snapshot."""
    if epilogue is None:
        return None
    if isinstance(epilogue, str):
        return check_choice("epilogue", epilogue, ACTIVATIONS)
    if type(epilogue) is Formula:
        return formula.check(epilogue)
    if not callable(epilogue):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise TypeError(f"epilogue must be a function or one of {names}; got {epilogue!r}")
    try:
        whole = snapshot.take(epilogue)
    except snapshot.Uncapturable as error:
        raise TypeError(f"epilogue cannot be compiled: it {error}") from None
    captures = type(whole) is snapshot.Function and (whole.globals or whole.cells or whole.defaults)
    return settled(whole) if captures and not numba.config.DISABLE_JIT else whole


def settled(whole: snapshot.Function) -> Any:
    """The snapshot with as many of its numbers made run-time arguments as is not known to fail.

    That is all of them, or all but the integers (an index may have to be a constant), or none.
    """
    for integers in True, False:
        taken = captured.separated(whole, integers)
        if not _need_constants or taken not in _need_constants:
            return taken
    return whole


class Epilogue:
    """An epilogue for given dtypes. Its repr is a digest of all that its code depends on.

    Kernels call `function` with the `arguments`, and then the captured numbers, whose dtypes are `numbers`.
    A named one of float32 is a `formula` too, and may be `rough`: see `emitting.emit`.
    """

    @unpatched()
    def __init__(self, taken: Any, arguments: tuple[np.dtype, ...], rough: bool = False) -> None:
        self.name = taken if isinstance(taken, str) else None
        self.arguments = arguments
        self.numbers: tuple[np.dtype, ...] = ()
        self._digest = hashlib.sha256(repr((taken, arguments, rough)).encode()).hexdigest()[:24]
        self._recipe = taken, arguments, rough
        self.formula = taken if type(taken) is Formula else None
        chain = formula.named(taken) if self.name else self.formula
        self.clamp = chain and formula.as_clamp(chain)
        if chain and (self.formula or arguments == (FLOAT32,)):
            self._set_formula(chain, rough)
            return
        single = arguments[0] == FLOAT32 and not {FLOAT64, np.dtype(np.complex128)} & {*arguments}
        builder = Builder(f"epilogue_{self._digest}", single)
        if type(taken) is not WithNumbers:
            part = snapshot.take(ACTIVATIONS[taken]) if self.name else taken
            self._check_parameters(part, body := builder.build(part))
            self._set_body(body)
            return
        weak = FLOAT32 if single else FLOAT64
        self.numbers = tuple(weak if kind == captured.WEAK_FLOAT else np.dtype(kind) for kind in taken.kinds)
        self._check_parameters(taken.function, plain := builder.function(taken.function))
        if cache.read(f"epilogue {self}") != _FAILED:
            with contextlib.suppress(TypeError, ValueError):
                self._set_body(
                    builder.taking_numbers(taken.function, plain, len(arguments), len(taken.kinds))
                )
                return
            cache.write(f"epilogue {self}", _FAILED)
        _need_constants.add(taken)
        raise NeedsConstants

    def _set_formula(self, chain: Formula, rough: bool) -> None:
        from numcol.jit.epilogue import emitting

        if self.arguments != (FLOAT32,) * formula.check(chain).inputs:
            raise TypeError(
                f"epilogue is a formula of {chain.inputs} float32 values, the sum and its operands; got "
                f"({', '.join(map(str, self.arguments))})"
            )
        self.formula, self.returns = chain, FLOAT32
        self.function: Callable[..., Any] = emitting.as_primitive(chain, rough)

    def _set_body(self, body: Any) -> None:
        def call(*values: Any) -> Any:
            return body(*values)

        def function(*values: Any) -> Any:
            """In the simulator. Python's own arithmetic would raise where a kernel's gives infinity."""
            return self._compiled(*values)

        call.__qualname__ = f"epilogue_{self._digest}"
        self._compiled = numba.njit(error_model="numpy")(call)
        compile_as(function, call)
        self.function = function
        self.returns = self._named_result() if self.name else self._checked_result()

    def __repr__(self) -> str:
        return self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        """For a process that compiles a kernel of it."""
        return Epilogue, self._recipe

    def compile(self) -> Any:
        """Compiles it on its own, for the CPU, and returns the Numba types of its arguments."""
        kinds = [numba.from_dtype(dtype) for dtype in (*self.arguments, *self.numbers)]
        arguments = (numba.types.BaseTuple.from_types(kinds),)
        if not (self.formula or numba.config.DISABLE_JIT):
            with warnings.catch_warnings(action="ignore"):
                self._compiled.compile(arguments)
        return arguments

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
        return value if self.name in CLAMPS or dtypes.is_float(value) else FLOAT64

    def _checked_result(self) -> np.dtype:
        """Compiles it alone, so that a fault is reported as its own, before anything is written."""
        if numba.config.DISABLE_JIT:
            return np.result_type(FLOAT64, *self.arguments)
        key = f"epilogue {self}"
        if known := cache.read(key):
            return np.dtype(known.decode())
        start = f"epilogue cannot be compiled for ({', '.join(map(str, self.arguments))})"
        try:
            arguments = self.compile()
        except Exception as error:  # Numba's errors have no common class
            raise TypeError(f"{start}: {cause_of(error)}") from error
        results = {each.args: each.return_type for each in self._compiled.nopython_signatures}
        returned = numba.types.unliteral(results[arguments])
        if raises_or_allocates(self._compiled, arguments):
            raise TypeError(
                f"{start}: a kernel can neither raise nor allocate. Remove raise, assert and arrays, and "
                "keep each index in range with min and max"
                + ("" if division.install() else ". With this Numba, divide complex numbers by numpy.divide")
            )
        if not isinstance(returned, numba.types.Number | numba.types.Boolean):
            raise TypeError(f"{start}: it must return one number; it returns {returned}")
        cache.write(key, returned.name.encode())
        return np.dtype(returned.name)


# Kernels are cached by identity, and Numba never unloads code, so these stay for good.
specialise = functools.cache(Epilogue)
