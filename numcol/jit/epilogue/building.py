"""Rebuilds a snapshot as functions that Numba can compile for the CPU and the GPU."""

import builtins
import collections
import types
from typing import Any

import numpy as np
from numba.extending import overload

from numcol.internals.python import lifted
from numcol.jit.epilogue import captured, division, snapshot
from numcol.jit.epilogue.scalar_math import SUBSTITUTES

_named_tuple: Any = collections.namedtuple


def compile_as(function: Any, body: Any) -> None:
    """Has kernels compile `body` where they call `function`.

    Dividing by zero must give infinity. The CPU needs an option for that, which the GPU's compiler refuses.
    """

    def choose(*values: Any, **named: Any) -> Any:
        division.install()
        return body

    for target, options in ("cpu", {"error_model": "numpy"}), ("generic", {}):
        overload(function, jit_options=options, strict=False, target=target)(choose)


class Builder:
    """Builds one epilogue's functions, whose names all start with `symbol`.

    Where `single`, Python's floats become float32, as beside a float32 in NumPy. Numba would use float64.
    """

    def __init__(self, symbol: str, single: bool) -> None:
        self.symbol, self.single, self.count = symbol, single, 0
        self.scope: dict[str, Any] = {"__name__": __name__}  # of the source that is written here

    def constant(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return value.replace(co_consts=tuple(map(self.constant, value.co_consts)))
        if type(value) is float and self.single:
            return np.float32(value) if captured.fits_float32(value) else value
        return SUBSTITUTES.get(value, value) if callable(value) else value

    def build(self, part: Any) -> Any:
        """The Python value of a part of a snapshot, or None if it holds run-time numbers."""
        if captured.holds_numbers(part):
            return None
        if isinstance(part, snapshot.Constant):
            return self.constant(part.value)
        if isinstance(part, snapshot.Record):
            kind, entries = part.kind.value, map(self.build, part.entries)
            return tuple(entries) if kind is tuple else kind(*entries)
        if isinstance(part, snapshot.Module):
            module = types.ModuleType(self.fresh_name())
            vars(module).update({name: self.build(value) for name, value in part.attributes})
            return module
        function = self.function(part)
        compile_as(function, function)
        return function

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
        return function

    def taking_numbers(self, part: snapshot.Function, plain: Any, arguments: int, numbers: int) -> Any:
        """A function of so many arguments, and then the run-time numbers. `plain` is `function(part)`.

        It is one line of source, which passes the captured values to a copy of `plain` that takes them first.
        """
        code, defaults = plain.__code__, dict(part.defaults)
        outside = [*part.globals, *zip(code.co_freevars, part.cells, strict=True)]
        changing = {name: value for name, value in outside if captured.holds_numbers(value)}
        body = types.FunctionType(lifted(code, list(changing)), plain.__globals__, closure=plain.__closure__)
        body.__qualname__ = plain.__qualname__
        compile_as(body, body)

        values = [f"value_{index}" for index in range(arguments)]
        omitted = [defaults[name] for name in code.co_varnames[arguments : code.co_argcount]]
        passed = [*map(self.expression, changing.values()), *values, *map(self.expression, omitted)]
        parameters = ", ".join([*values, *(f"number_{index}" for index in range(numbers))])
        function = eval(f"lambda {parameters}: {self.named(body)}({', '.join(passed)})", self.scope)
        function.__qualname__ = self.fresh_name()
        compile_as(function, function)
        return function

    def expression(self, part: Any) -> str:
        """Source that makes the part from the run-time numbers."""
        if not captured.holds_numbers(part):
            return self.named(self.build(part))
        if isinstance(part, captured.Number):
            return f"number_{part.place}"
        if isinstance(part, snapshot.Record):
            kind, entries = part.kind.value, part.entries
        else:  # a module, for which a named tuple stands in
            fields, entries = zip(*part.attributes, strict=True)
            kind = _named_tuple(self.fresh_name(), fields)
        return f"{'' if kind is tuple else self.named(kind)}({', '.join(map(self.expression, entries))},)"

    def named(self, value: Any) -> str:
        self.scope[name := self.fresh_name()] = value
        return name
