"""A user's function that has no graph, compiled by Numba as it is."""

import functools
import re
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import overload, overload_attribute

from numcol.internals.numba import cause_of
from numcol.internals.numba_frontend import replace_subscripts
from numcol.jit.epilogue import snapshot

Form = tuple[tuple[int, ...], np.dtype]  # of an argument: its shape, which is () for a number, and its dtype

_jit = numba.njit(error_model="numpy", boundscheck=True)
_CHECKED_FLAT, _MARK = "numcol_flat", "__numcol_window_function__"


@overload_attribute(numba.types.Array, _CHECKED_FLAT)
def _checked_flat(array: Any) -> Any:
    """Numba checks no index into `flat`."""

    def flat(array: Any) -> Any:
        return array.ravel()

    return flat


def _subscript(array: Any, index: Any) -> Any:
    return array[index]


def _masked(array: Any, index: Any) -> Any:
    if array.shape != index.shape:
        raise IndexError("a mask must have the shape of the array")
    values, mask, kept, count = array.flat, index.flat, np.empty(array.size, array.dtype), 0
    for at in range(array.size):
        kept[count] = values[at]
        count += mask[at]
    return kept[:count]


@overload(_subscript, jit_options={"boundscheck": True})
def _choose_subscript(array: Any, index: Any) -> Any:
    """Numba takes a mask of one axis only."""
    are_arrays = isinstance(array, numba.types.Array) and isinstance(index, numba.types.Array)
    is_mask = are_arrays and index.dtype == numba.types.bool_ and index.ndim == array.ndim
    return _masked if is_mask else _subscript


def _with_checked_flat(code: Any) -> Any:
    if not isinstance(code, types.CodeType):
        return code
    names = tuple(_CHECKED_FLAT if name == "flat" else name for name in code.co_names)
    return code.replace(co_names=names, co_consts=tuple(map(_with_checked_flat, code.co_consts)))


def _scope(named: snapshot.Named) -> dict[str, Any]:
    return {_CHECKED_FLAT if name == "flat" else name: _rebuilt(value) for name, value in named}


def _rebuilt(part: Any) -> Any:
    """The Python value of a part of a snapshot."""
    if isinstance(part, snapshot.Constant):
        return part.value
    if isinstance(part, snapshot.Record):
        return tuple.__new__(part.kind.value, map(_rebuilt, part.entries))
    if isinstance(part, snapshot.Module):
        module = types.ModuleType("module")
        vars(module).update(_scope(part.attributes))
        return module
    code, given = _with_checked_flat(part.code.value), dict(part.defaults)
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    parameters = code.co_varnames[: code.co_argcount]
    last = parameters[len(parameters) - len(given) :]
    if set(given) != set(last):
        raise TypeError(f"{code.co_name} must have its defaults last")
    cells = tuple(types.CellType(_rebuilt(cell)) for cell in part.cells)
    defaults, scope = (
        tuple(_rebuilt(given[name]) for name in last),
        {"__name__": "func", _MARK: True} | _scope(part.globals),
    )
    return _jit(types.FunctionType(code, scope, None, defaults, cells))


class Jitted(NamedTuple):
    call: Callable[..., Any]
    forms: tuple[Form, ...]
    dtypes: tuple[np.dtype, ...]  # of its results
    is_tuple: bool


def _numba_type(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    number = numba.from_dtype(dtype)
    return numba.types.Array(number, len(shape), "C", readonly=True) if shape else number


def _place_of(error: Exception) -> str:
    """The innermost line of the user's own in Numba's report."""
    for file, line in re.findall(r'File "([^"]+)", line ([1-9]\d*)', str(error)):
        if file != "<string>" and not {"numba", "numcol"} & {*Path(file).parts}:
            return f' (File "{file}", line {line})'
    return ""


@functools.cache
def jitted(function: Any, forms: tuple[Form, ...], reason: str) -> Jitted:
    """Of a snapshot. `reason` is why it has no graph."""
    names = ", ".join(f"value_{at}" for at in range(len(forms)))
    replace_subscripts(_MARK, _subscript)  # without which only a mask of several axes is refused
    try:
        call = _jit(eval(f"lambda {names}: func({names})", {"func": _rebuilt(function)}))
        with warnings.catch_warnings(action="ignore"):
            call.compile(tuple(_numba_type(*form) for form in forms))
    except Exception as error:  # Numba's errors have no common class
        cause = f"{cause_of(error)}{_place_of(error)}"
        raise TypeError(f"func cannot be compiled: it {reason}\nNor can Numba compile it: {cause}") from None
    call.disable_compile()
    returned = call.nopython_signatures[0].return_type
    is_tuple = isinstance(returned, numba.types.BaseTuple)
    results = [numba.types.unliteral(each) for each in (returned if is_tuple else [returned])]
    if not results or not all(isinstance(each, numba.types.Number | numba.types.Boolean) for each in results):
        raise TypeError(f"func must return a number, or a tuple of numbers; it returns {returned}")
    return Jitted(call, forms, tuple(np.dtype(each.name) for each in results), is_tuple)
