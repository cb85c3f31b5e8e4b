"""A Python function with everything that it reads from outside, as one hashable value.

Numba freezes what a function captures. So each call takes a snapshot, and kernels are compiled from that,
never from the function itself: equal snapshots share a kernel, and no change can go unseen.
"""

import dis
import enum
import functools
import hashlib
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numcol.jit.epilogue import activations

# The functions of these packages do not change, and Numba knows them by identity.
_STABLE = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator", "_operator"})
_NOT_THE_USERS = _STABLE | activations.FOREIGN
_NUMPY_NUMBERS, _PLAIN_VALUES = (np.number, np.bool_), (int, float, complex, str)
_MOST_ENTRIES = 1000  # Numba's limit on a tuple
_MOST_ELEMENTS = 1 << 20  # of an array, which every call hashes


class Uncapturable(Exception):
    """Its message completes "the function ..."."""


@dataclass(frozen=True)
class Constant:
    text: str  # tells 1 from 1.0 and 0.0 from -0.0, and NaN equals NaN
    value: Any = field(compare=False, repr=False)


Named = tuple[tuple[str, Any], ...]


class Module(NamedTuple):
    attributes: Named
    stable: bool  # its numbers, such as pi, never change


class Record(NamedTuple):
    kind: Constant  # tuple, or a named one
    entries: tuple[Any, ...]


class Function(NamedTuple):
    code: Constant
    globals: Named
    cells: tuple[Any, ...]
    defaults: Named
    by_position: int  # so many parameters come before any that is given by keyword
    is_jitted: bool = False  # the user has decorated it with Numba's `njit`


@dataclass(frozen=True)
class Frozen:
    """Stands for a function as it was when a graph was traced."""

    taken: Any
    function: Any = field(compare=False)

    def __call__(self, *values: Any) -> Any:
        return self.function(*values)


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _computes_with_text(code: types.CodeType) -> bool:
    """Whether it formats a value, other than in a statement that raises or prints."""
    has_text = False
    for op in dis.get_instructions(code):
        is_called = op.opname == "LOAD_GLOBAL" and (op.arg or 0) & 1
        if op.opname.startswith("FORMAT_") or (is_called and op.argval in ("str", "repr")):
            has_text = True
        elif op.opname in ("RAISE_VARARGS", "POP_TOP"):
            has_text = False
        elif has_text and op.opname.startswith(("STORE_", "RETURN_", "YIELD_", "POP_JUMP", "LIST_APPEND")):
            return True
    return False


@functools.lru_cache(maxsize=256)
def _inspected(code: types.CodeType) -> tuple[Constant, tuple[str, ...], tuple[str, ...]]:
    """A digest of the code that ignores its file and lines, the globals it loads, and all its names."""
    parts = list(_with_nested(code))
    meaning = [
        (part.co_code, part.co_names, part.co_varnames, part.co_argcount, part.co_flags, part.co_freevars,
         part.co_cellvars, part.co_exceptiontable,
         [constant for constant in part.co_consts if not isinstance(constant, types.CodeType)])
        for part in parts
    ]  # fmt: skip
    for part in parts:
        if _computes_with_text(part):
            raise Uncapturable("makes text of a value, for which Numba has only a placeholder")
        outer = {*part.co_freevars} & {*code.co_freevars}
        if stored := [
            op.argval
            for op in dis.get_instructions(part)
            if op.opname == "STORE_DEREF" and op.argval in outer
        ]:
            raise Uncapturable(f"assigns to the nonlocal {stored[0]!r}, but a kernel keeps no state")
    loaded = {op.argval for part in parts for op in dis.get_instructions(part) if op.opname == "LOAD_GLOBAL"}
    names = {name for part in parts for name in part.co_names}
    digest = hashlib.sha256(repr(meaning).encode()).hexdigest()
    return Constant(digest, code), tuple(sorted(loaded)), tuple(sorted(names))


@functools.lru_cache(maxsize=256)
def names_in_nested_code(code: types.CodeType) -> frozenset[str]:
    _, *nested = _with_nested(code)
    return frozenset(name for part in nested for name in (*part.co_names, *part.co_freevars))


def _is_stable(value: Any) -> bool:
    if isinstance(value, np.ufunc):
        return getattr(np, value.__name__, None) is value
    home = str(getattr(value, "__module__", None)).partition(".")[0]
    return home in _STABLE and callable(value) and not hasattr(value, "py_func")


def _function(function: Any, keywords: dict[str, Any], outer: tuple[Any, ...], arrays: bool) -> Function:
    if function in outer:
        raise Uncapturable("calls itself, which a kernel cannot")
    outer += (function,)
    code, loaded, names = _inspected(function.__code__)
    scope, defaults = function.__globals__, (function.__kwdefaults__ or {}) | keywords
    if positional := function.__defaults__:
        parameters = code.value.co_varnames[code.value.co_argcount - len(positional) : code.value.co_argcount]
        defaults = dict(zip(parameters, positional, strict=True)) | defaults
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise Uncapturable("captures a variable that has no value yet") from None
    by_position = code.value.co_argcount
    if keywords:
        by_position = min(
            [by_position, *(at for at, name in enumerate(code.value.co_varnames) if name in keywords)]
        )
    free = zip(code.value.co_freevars, cells, strict=True)
    return Function(
        code,
        tuple([(name, _take(scope[name], name, names, outer, arrays)) for name in loaded if name in scope]),
        tuple([_take(cell, name, names, outer, arrays) for name, cell in free]),
        tuple([(name, _take(value, name, names, outer, arrays)) for name, value in defaults.items()]),
        by_position,
    )


def _of_arrays(value: Any) -> Constant | None:
    """An array, or what describes one."""
    if isinstance(value, slice | range | np.dtype):
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else ()
        is_fixed = all(isinstance(part, int | np.integer | None) for part in parts)
        return Constant(repr(value), value) if is_fixed else None
    if not isinstance(value, np.ndarray) or value.size > _MOST_ELEMENTS or value.dtype.kind not in "biufc":
        return None
    if type(value) is not np.ndarray and hasattr(value, "mask"):
        raise Uncapturable("captures a masked array, whose mask would be lost")
    copy = np.array(value, value.dtype.newbyteorder("="), order="C")
    return Constant(f"{copy.dtype.str}{copy.shape}{hashlib.sha256(copy.data).hexdigest()}", copy)


def _module(module: Any, name: str, names: tuple[str, ...], outer: tuple[Any, ...], arrays: bool) -> Module:
    held, outer = vars(module), (*outer, module)
    used = [key for key in names if key in held and not any(held[key] is seen for seen in outer)]
    attributes = tuple([(key, _take(held[key], f"{name}.{key}", names, outer, arrays)) for key in used])
    return Module(attributes, module.__name__.partition(".")[0] in _STABLE)


@functools.lru_cache(maxsize=256)
def _stable_module(module: Any, name: str, names: tuple[str, ...], size: int) -> Module:
    """It changes only by growing, when a part of it is imported."""
    return _module(module, name, names, (), False)


def _take(value: Any, name: str, names: tuple[str, ...], outer: tuple[Any, ...], arrays: bool) -> Any:
    """Of a module, only the attributes in `names` are taken. `outer` is the path here, against cycles."""
    if type(value) in (float, int):
        return Constant(repr(value), value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, _NUMPY_NUMBERS):
        return Constant(f"{value.dtype.str}({value.tobytes().hex()})", value)
    if isinstance(value, enum.Enum):
        return _take(value.value, name, names, outer, arrays)
    if value is None or isinstance(value, _PLAIN_VALUES):
        return Constant(repr(value), value)
    if arrays and (constant := _of_arrays(value)):
        return constant
    if isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim == 1):
        if len(value) <= _MOST_ENTRIES:
            if (
                not arrays
                and isinstance(value, list)
                and all(isinstance(each, int | float) for each in value)
            ):
                value = np.array(value).tolist()  # one type, so that any index will do
            kind = type(value) if hasattr(value, "_fields") else tuple
            entries = tuple([_take(entry, name, names, outer, arrays) for entry in value])
            return Record(Constant(repr(getattr(kind, "_fields", ())), kind), entries)
    elif _is_stable(value):
        return Constant(f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', value)}", value)
    elif isinstance(value, types.ModuleType):
        if value.__name__ in _STABLE and outer and not isinstance(outer[-1], types.ModuleType):
            return _stable_module(value, name, names, len(vars(value)))
        return _module(value, name, names, outer, arrays)
    elif callable(value) and (complaint := activations.complaint(value)):
        raise Uncapturable(complaint)
    else:
        keywords = {}
        if isinstance(value, functools.partial) and not value.args:
            value, keywords = value.func, value.keywords
        if isinstance(inner := getattr(value, "py_func", value), types.FunctionType):
            taken = _function(inner, keywords, outer, arrays)
            return taken if inner is value else taken._replace(is_jitted=True)
    more = f", and NumPy arrays of up to {_MOST_ELEMENTS} numbers" * arrays
    raise Uncapturable(
        f"uses {name!r}, of type {type(value).__name__}. It can capture numbers, functions, modules, and "
        f"sequences of up to {_MOST_ENTRIES} of those{more}; pass arrays in operands"
    )


@functools.lru_cache(maxsize=256)
def _alone(code: types.CodeType) -> tuple[Function, tuple[str, ...]]:
    """The snapshot of this code if it captures nothing, and the names that it looks for in its globals."""
    constant, loaded, _ = _inspected(code)
    return Function(constant, (), (), (), code.co_argcount), loaded


def take(function: Any, with_arrays: bool = False) -> Any:
    """A `Function`, or a `Constant` for one that Numba knows, such as `math.tanh`.

    `with_arrays`, it may capture arrays of any rank. Without, those of one axis count as tuples.
    """
    if type(function) is types.FunctionType and not (
        function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__
    ):
        taken, loaded = _alone(function.__code__)
        home = str(function.__module__).partition(".")[0]
        if function.__globals__.keys().isdisjoint(loaded) and home not in _NOT_THE_USERS:
            return taken
    if type(function) is Frozen:
        return function.taken
    return _take(function, getattr(function, "__name__", "a callable object"), (), (), with_arrays)
