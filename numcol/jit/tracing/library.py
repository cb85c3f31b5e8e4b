"""The operators, attributes and functions that a traced function may use."""

import builtins
import contextlib
import copy
import functools
import math
import operator
import re
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT64, INT64
from numcol.jit.graph.nodes import BOOL
from numcol.jit.tracing import ufuncs
from numcol.jit.tracing.iterables import BUILTINS, Iterables
from numcol.jit.tracing.reductions import REDUCTIONS
from numcol.jit.tracing.values import Function, Tensor, Untraceable, evaluated, is_array, is_known, plain

OPERATORS: dict[Any, np.ufunc] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide,
    operator.floordiv: np.floor_divide, operator.mod: np.remainder, operator.pow: np.power, pow: np.power,
    operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert, abs: np.absolute,
    operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift, operator.rshift: np.right_shift, operator.lt: np.less,
    operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal, operator.eq: np.equal,
    operator.ne: np.not_equal,
}  # fmt: skip
_MATH: dict[Any, str] = {math.erf: "erf", math.erfc: "erfc"} | {
    getattr(math, short): name
    for name in ufuncs.ON_NODES
    if hasattr(math, short := {"power": "pow"}.get(name, name.replace("arc", "a"))) and name != "remainder"
}
_ONLY_ON_CONSTANTS = (
    np.arange, np.ones, np.zeros, np.full, np.eye, np.outer, np.linspace, np.iinfo, np.finfo, np.dtype,
    operator.is_, operator.is_not, math.comb, math.factorial, math.gcd, math.isqrt, math.prod,
)  # fmt: skip
_METHODS = *REDUCTIONS, "clip", "dot", "round"  # which are NumPy's functions too
_MAKE_ITERATORS = enumerate, zip, reversed, np.ndindex
_OTHER_ARGUMENTS = re.compile(r"\(\) (got an unexpected|takes|missing) ")  # in Python's TypeError


def _on_constants(*values: Any, **named: Any) -> Any:
    return plain((*values, *named.values()))


def _called(name: str, function: Callable[..., Any], values: Any, named: dict[str, Any]) -> Any:
    try:
        return function(*values, **named)
    except TypeError as error:
        if _OTHER_ARGUMENTS.search(str(error)):
            raise Untraceable(f"calls {name} with such arguments") from None
        raise


class Library(Iterables):
    @functools.cached_property
    def _functions(self) -> dict[Any, Callable[..., Any]]:
        return {
            **{function: partial(self._operator, function) for function in OPERATORS},
            **{getattr(np, name): partial(self._ufunc, getattr(np, name)) for name in ufuncs.ON_NODES},
            **{function: partial(self._math, name) for function, name in _MATH.items()},
            **{getattr(np, name): partial(self.reduction, name) for name in REDUCTIONS},
            **{kind: partial(self._astype, dtype=kind) for kind in np.sctypeDict.values()},
            **{getattr(builtins, name): getattr(self, f"python_{name}") for name in BUILTINS},
            **dict.fromkeys(_ONLY_ON_CONSTANTS, _on_constants),
            **dict.fromkeys((np.array, np.asarray, np.copy), self._astype),
            np.amin: partial(self.reduction, "min"), np.amax: partial(self.reduction, "max"),
            np.where: partial(self.elementwise, self._where), np.clip: self._clip, np.ravel: self._ravel,
            np.round: partial(self.elementwise, self._whole), np.transpose: self._transpose,
            np.reshape: lambda value, shape: self.reshaped(self.tensor(value), shape),
            np.dot: self._dot, operator.matmul: self._dot, np.ndindex: self._ndindex,
            operator.getitem: self._getitem, operator.contains: self._contains,
            operator.not_: lambda value: self.scalar(~self.truth(value), BOOL, True),
            bool: lambda value: self.scalar(self.truth(value), BOOL, True),
            int: lambda value: self.cast(value, INT64, True),
            float: lambda value: self.cast(value, FLOAT64, True),
            round: lambda value: self.cast(self._whole(value), INT64, True),
            divmod: lambda a, b: (self.call(operator.floordiv, a, b), self.call(operator.mod, a, b)),
            slice: slice,
        }  # fmt: skip

    def call(self, function: Any, /, *values: Any, **named: Any) -> Any:
        if isinstance(function, Function):
            return function.call(list(values), named)
        if function in (operator.is_, operator.is_not) and any(value is None for value in values):
            return function(*values)
        if not callable(function) or function not in self._functions:
            raise Untraceable(f"calls {getattr(function, '__name__', function)}")
        if is_known([*values, *named.values()]) and function not in (range, *_MAKE_ITERATORS):
            # Where Python raises, a kernel gives infinity or NaN, or reports a fault if a lane gets there.
            goes_on = function in OPERATORS or function in _MATH or function is operator.getitem
            with contextlib.suppress(*[ArithmeticError, ValueError, IndexError] * goes_on):
                return evaluated(function, *values, **named)
        found = _called(function.__name__, self._functions[function], values, named)
        return self.iterator(found) if function in _MAKE_ITERATORS else found

    def attribute(self, value: Any, name: str) -> Any:
        is_record = name in getattr(value, "_fields", ())
        if is_record or isinstance(value, types.ModuleType | np.iinfo | np.finfo | np.dtype):
            return getattr(value, name)
        if isinstance(value, tuple | list):
            raise Untraceable(f"uses the method {name} of a list or a tuple")
        shape = (tensor := self.tensor(value)).shape
        attributes: dict[str, Callable[[], Any]] = {
            "shape": lambda: shape, "size": lambda: math.prod(shape), "ndim": lambda: len(shape),
            "dtype": lambda: self.dtype_of(tensor), "real": lambda: value,
            "flat": lambda: self.iterator(copy.copy(self._ravel(value))), "T": lambda: self._transpose(value),
        }  # fmt: skip
        methods: dict[str, Callable[..., Any]] = {
            **{each: partial(self.call, getattr(np, each), value) for each in _METHODS},
            **dict.fromkeys(("ravel", "flatten"), partial(self._ravel, value)),
            "astype": partial(self._astype, value), "copy": lambda: value,
            "reshape": partial(self.reshaped, tensor), "transpose": partial(self._transpose, value),
        }  # fmt: skip
        if name in methods:
            return Function(partial(_called, name, methods[name]))
        if name not in attributes:
            raise Untraceable(f"uses the attribute {name}")
        return attributes[name]()

    def _operator(self, function: Any, *values: Any) -> Any:
        is_sequence = [isinstance(value, tuple | list) for value in values]
        if function is operator.add and all(is_sequence):
            return values[0] + values[1]
        if any(is_sequence) and sum(map(is_array, values)) == sum(is_sequence):
            raise Untraceable("does arithmetic on a tuple or a list")
        return self.elementwise(partial(self.apply, OPERATORS[function], python=function), *values)

    def _ufunc(self, ufunc: np.ufunc, *values: Any) -> Any:
        if len(values) != ufunc.nin:
            raise Untraceable(f"calls {ufunc.__name__} with {len(values)} arguments")
        return self.elementwise(partial(self.apply, ufunc), *values)

    def _math(self, name: str, *values: Any) -> Any:
        floats = [dtype for dtype, _ in map(self.kind, values) if dtype.kind == "f"]
        if name in ("floor", "ceil", "trunc"):
            return self.cast(self.apply(getattr(np, name), *values) if floats else values[0], INT64, True)
        if name == "log" and len(values) == 2:
            return self.call(operator.truediv, *(self.call(math.log, value) for value in values))
        dtype = np.result_type(*floats or [self.float])
        if name == "power":
            base, exponent = (self.cast(value, dtype, True) for value in values)
            return self.apply(np.power, base, exponent, python=lambda *known: float(np.power(*known)))
        if name == "hypot" and len(values) > 2:
            return self._math(name, self._math(name, *values[:2]), *values[2:])
        function = ufuncs.ON_NODES.get(name, lambda node: node.call(name))
        node = function(*(self.node(value, dtype) for value in values))
        return self.scalar(node, node.dtype, True)

    def _astype(self, value: Any, dtype: Any = None) -> Any:
        convert = self.strong if dtype is None else partial(self.cast, dtype=np.dtype(dtype))
        return self.elementwise(convert, value)

    def _whole(self, value: Any) -> Any:
        return self.apply(np.rint, value) if self.kind(value)[0].kind == "f" else self.strong(value)

    def _where(self, condition: Any, *pair: Any) -> Any:
        dtype = np.result_type(*(own.type(0).item() if weak else own for own, weak in map(self.kind, pair)))
        return self.chosen(self.truth(condition), *(self.cast(value, dtype) for value in pair))

    def _ravel(self, value: Any) -> Tensor:
        return self.reshaped(self.tensor(value), -1)

    def _transpose(self, value: Any) -> Tensor:
        return self.transposed(tensor := self.tensor(value), range(len(tensor.shape))[::-1])

    def _clip(
        self, value: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
    ) -> Any:
        """As in NumPy, one of Python's integers that lies beyond the dtype's range clips nothing."""
        value, low, high = (
            self._astype(value),
            min if a_min is None else a_min,
            max if a_max is None else a_max,
        )
        dtype = self.dtype_of(self.tensor(value))
        for extreme, limit in (np.maximum, low), (np.minimum, high):
            if dtype.kind in "iu" and is_known(limit) and type(number := plain(limit)) is int:
                beyond = (
                    number < np.iinfo(dtype).min if extreme is np.maximum else number > np.iinfo(dtype).max
                )
                limit = None if beyond else limit
            value = value if limit is None else self._ufunc(extreme, value, limit)
        return value

    def _dot(self, first: Any, second: Any) -> Any:
        first, second = self.tensor(first), self.tensor(second)
        if len(second.shape) != 1 or first.shape[-1:] != second.shape:
            raise Untraceable("multiplies matrices")
        products = self._ufunc(np.multiply, first, second)
        return self.reduction("sum", products, -1, dtype=self.dtype_of(products))

    def _ndindex(self, *given: Any) -> Any:
        shape = tuple(map(operator.index, plain(given[0] if is_array(given[0]) else given)))

        def place(axis: int, index: Any) -> Any:
            return self.scalar(index[axis], INT64, True, (0, shape[axis] - 1))

        return self.python_zip(*(self._ravel(Tensor(shape, partial(place, at))) for at in range(len(shape))))

    def _getitem(self, value: Any, key: Any) -> Any:
        if not isinstance(value, tuple | list):
            return self.indexed(self.tensor(value), key)
        if isinstance(key, slice):
            return value[plain(key)]
        is_flag = not is_array(key) and self.kind(key) == (BOOL, True)
        index = self.checked_index(self.cast(key, INT64, True) if is_flag else key, len(value))
        return self._item(value, index)

    def _item(self, values: Any, index: Any) -> Any:
        if index.known is not None:
            return values[index.known]
        if all(type(each) is tuple and len(each) == len(values[0]) for each in values):
            return tuple(self._item(column, index) for column in zip(*values, strict=True))
        kinds = {None if is_array(each) or not is_known(each) else self.kind(each) for each in values}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            return self.picked(values, index)
        table = self.tensor(evaluated(np.array, values, kind[0]))
        return self.cast(table.at((index,)), *kind)

    def _contains(self, container: Any, value: Any) -> Any:
        if is_array(container) and not isinstance(container, tuple | list):
            found = [self.reduction("any", self.call(operator.eq, container, value))]
        else:
            listed = container if isinstance(container, frozenset) else self.python_list(container)
            found = [self.call(operator.eq, value, each) for each in listed]
        return self.python_any(found)
