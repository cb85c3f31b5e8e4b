"""The operators, attributes and functions that a traced function may use."""

import builtins
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT64, INT64
from numcol.jit.graph.nodes import BOOL
from numcol.jit.tracing import ufuncs
from numcol.jit.tracing.tensors import REDUCTIONS, Tensors, is_array
from numcol.jit.tracing.values import Captured, Items, Scalar, Tensor, Untraceable, evaluated, is_known, plain

_OPERATORS: dict[Any, np.ufunc] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.truediv: np.divide,
    operator.floordiv: np.floor_divide, operator.mod: np.remainder, operator.pow: np.power, pow: np.power,
    operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert, abs: np.absolute,
    operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor,
    operator.lshift: np.left_shift, operator.rshift: np.right_shift, operator.lt: np.less,
    operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal, operator.eq: np.equal,
    operator.ne: np.not_equal,
}  # fmt: skip
_MATH = {
    getattr(math, short): name
    for name in ufuncs.ON_NODES
    if hasattr(math, short := {"power": "pow"}.get(name, name.replace("arc", "a"))) and name != "remainder"
}
_ONLY_ON_CONSTANTS = (
    np.arange, np.ones, np.zeros, np.full, np.eye, np.outer, np.linspace, np.iinfo, np.finfo, np.ndindex,
    operator.is_, operator.is_not, math.comb, math.factorial, math.gcd,
)  # fmt: skip


class Method:
    """An array's, with the array bound."""

    def __init__(self, function: Callable[..., Any], *bound: Any) -> None:
        self.call = functools.partial(function, *bound)


class Library(Tensors):
    @functools.cached_property
    def _functions(self) -> dict[Any, Callable[..., Any]]:
        partial = functools.partial
        return {
            **{function: partial(self._operator, function) for function in _OPERATORS},
            **{getattr(np, name): partial(self._ufunc, getattr(np, name)) for name in ufuncs.ON_NODES},
            **{function: partial(self._math, name) for function, name in _MATH.items()},
            **{getattr(np, name): partial(self.reduction, name) for name in REDUCTIONS},
            **{kind: partial(self._astype, dtype=kind) for kind in np.sctypeDict.values()},
            **dict.fromkeys(_ONLY_ON_CONSTANTS, lambda *values, **named: plain((*values, *named.values()))),
            **{getattr(builtins, name): getattr(self, f"_python_{name}") for name in _BUILTINS},
            **dict.fromkeys((np.array, np.asarray, np.copy), lambda value, dtype=None: self._astype(self.tensor(value), dtype)),
            np.amin: partial(self.reduction, "min"), np.amax: partial(self.reduction, "max"),
            np.where: partial(self.elementwise, lambda where, a, b: self.strong(self.chosen(self.truth(where), a, b))),
            np.clip: self._clip, np.ravel: self._ravel, np.round: partial(self._ufunc, np.rint), np.dot: self._dot,
            math.erf: partial(self._math, "erf"), math.erfc: partial(self._math, "erfc"),
            operator.getitem: self._getitem, operator.contains: self._contains, operator.matmul: self._dot,
            operator.not_: lambda value: self.scalar(~self.truth(value), BOOL, True),
            bool: lambda value: self.scalar(self.truth(value), BOOL, True),
            int: lambda value: self.cast(value, INT64, True),
            float: lambda value: self.cast(value, FLOAT64, True),
            divmod: lambda a, b: (self._operator(operator.floordiv, a, b), self._operator(operator.mod, a, b)),
            slice: slice,
        }  # fmt: skip

    def call(self, function: Any, values: list[Any], named: dict[str, Any]) -> Any:
        if isinstance(function, Method):
            return function.call(*values, **named)
        if function in (operator.is_, operator.is_not) and any(value is None for value in values):
            return function(*values)
        if not callable(function) or function not in self._functions:
            raise Untraceable(f"calls {getattr(function, '__name__', function)}")
        if is_known([*values, *named.values()]) and function not in (
            range,
            enumerate,
            zip,
            reversed,
            np.ndindex,
        ):
            try:
                return evaluated(function, *values, **named)
            except (ZeroDivisionError, ValueError):  # where a kernel gives infinity or NaN
                if function not in _OPERATORS and function not in _MATH:
                    raise
        if function is np.ndindex:
            return tuple(evaluated(function, *values))
        return self._functions[function](*values, **named)

    def attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, types.ModuleType | np.iinfo | np.finfo | np.dtype) or name in getattr(
            value, "_fields", ()
        ):
            return getattr(value, name)
        tensor = self.tensor(value)
        shape, dtype = tensor.shape, self.dtype_of(tensor)
        if name in REDUCTIONS:
            return Method(self.call_on, getattr(np, name), value)
        known = {"shape": shape, "size": math.prod(shape), "ndim": len(shape), "dtype": dtype, "real": value}
        lazy = {"flat": self._ravel, "T": lambda value: self.transposed(tensor, range(len(shape))[::-1])}
        methods: dict[str, Any] = {
            "astype": self._astype, "ravel": self._ravel, "flatten": self._ravel, "copy": lambda value: value,
            "clip": self._clip, "dot": self._dot, "reshape": lambda value, *shape: self.reshaped(tensor, *shape),
        }  # fmt: skip
        if name in methods:
            return Method(methods[name], value)
        if name not in known | lazy:
            raise Untraceable(f"uses the attribute {name}")
        return known[name] if name in known else lazy[name](value)

    def call_on(self, function: Any, *values: Any, **named: Any) -> Any:
        return self.call(function, list(values), named)

    def items(self, value: Any) -> Items:
        if isinstance(value, Items):
            return value
        if isinstance(value, tuple | list):
            return Items(len(value), value.__getitem__, rolled=False)
        if not is_array(value):
            raise Untraceable("loops over something other than a range, a tuple or an array")
        return self.rows(self.tensor(value))

    def listed(self, value: Any) -> list[Any]:
        items = self.items(value)
        return [items.at(index) for index in range(plain(items.length))]

    def _operator(self, function: Any, *values: Any) -> Any:
        if function is operator.add and all(type(value) is tuple for value in values):
            return values[0] + values[1]
        if any(isinstance(value, tuple | list) for value in values) and not any(
            isinstance(value, Tensor) for value in values
        ):
            raise Untraceable("does arithmetic on a tuple or a list")
        return self.elementwise(functools.partial(self.apply, _OPERATORS[function], python=function), *values)

    def _ufunc(self, ufunc: np.ufunc, *values: Any) -> Any:
        if len(values) != ufunc.nin:
            raise Untraceable(f"calls {ufunc.__name__} with {len(values)} arguments")
        return self.elementwise(functools.partial(self.apply, ufunc), *values)

    def _math(self, name: str, *values: Any) -> Any:
        kinds = [self.kind(value)[0] for value in values]
        if name in ("floor", "ceil", "trunc"):
            return self.cast(
                self.apply(getattr(np, name), *values) if kinds[0].kind == "f" else values[0], INT64, True
            )
        dtype = np.result_type(*[kind for kind in kinds if kind.kind == "f"] or [self.float])
        if name == "power":
            return self.apply(np.power, self.cast(values[0], dtype, True), values[1], python=np.power)
        node = ufuncs.ON_NODES.get(name, lambda node: node.call(name))(
            *(self.node(value, dtype) for value in values)
        )
        return self.scalar(node, node.dtype, True)

    def _astype(self, value: Any, dtype: Any) -> Any:
        return (
            value if dtype is None else self.elementwise(lambda each: self.cast(each, np.dtype(dtype)), value)
        )

    def _ravel(self, value: Any) -> Tensor:
        return self.reshaped(self.tensor(value), -1)

    def _clip(self, value: Any, low: Any = None, high: Any = None) -> Any:
        value = value if low is None else self._ufunc(np.maximum, value, low)
        return value if high is None else self._ufunc(np.minimum, value, high)

    def _dot(self, first: Any, second: Any) -> Any:
        first, second = self.tensor(first), self.tensor(second)
        if len(second.shape) != 1 or first.shape[-1:] != second.shape:
            raise Untraceable("multiplies matrices")
        products = self._ufunc(np.multiply, first, second)
        return self.reduction("sum", products, -1, dtype=self.dtype_of(products))

    def _getitem(self, value: Any, key: Any) -> Any:
        if not isinstance(value, tuple | list):
            return self.indexed(self.tensor(value), key)
        if is_known(key):
            return value[plain(key)]
        return self._item(
            value, Scalar(self.checked_index(key, len(value)), INT64, True, (0, len(value) - 1))
        )

    def _item(self, values: Any, index: Scalar) -> Any:
        if all(isinstance(each, tuple) for each in values):
            return tuple(self._item(column, index) for column in zip(*values, strict=True))
        found = self.indexed(self.tensor(values), index)
        if not all(not is_array(each) and self.kind(each)[1] for each in values):
            return found
        return self.cast(found, self.float if self.kind(found)[0].kind == "f" else self.kind(found)[0], True)

    def _contains(self, value: Any, container: Any) -> Any:
        return self._python_any([self._operator(operator.eq, value, each) for each in self.listed(container)])

    def _python_len(self, value: Any) -> Any:
        return self.items(value).length

    def _python_range(self, *values: Any) -> Items:
        values = tuple(
            self.cast(value, INT64, True) if self.kind(value)[0].kind != "f" else range(0.0)
            for value in values
        )  # type: ignore[call-overload]
        start, stop, step = (0, values[0], 1) if len(values) == 1 else (*values, 1)[:3]
        start, step = plain(start) if isinstance(start, Captured) else start, plain(step)
        add, times = (functools.partial(self.call_on, each) for each in (operator.add, operator.mul))
        if is_known((start, stop)):
            length = len(range(start, plain(stop), step))
        else:
            length = times(
                -1,
                self.call_on(
                    operator.floordiv, times(add(start, times(-1, stop)), 1 if step > 0 else -1), abs(step)
                ),
            )
        return Items(length, lambda index: add(start, times(index, step)))

    def _python_enumerate(self, value: Any, start: Any = 0) -> Items:
        items = self.items(value)
        return Items(
            items.length,
            lambda index: (self.call_on(operator.add, index, start), items.at(index)),
            items.rolled,
        )

    def _python_zip(self, *values: Any) -> Items:
        parts = [self.items(value) for value in values]
        length, rolled = min(plain(each.length) for each in parts), all(each.rolled for each in parts)
        return Items(length, lambda index: tuple(each.at(index) for each in parts), rolled)

    def _python_reversed(self, value: Any) -> Items:
        items = self.items(value)
        return Items(
            last := plain(items.length),
            lambda index: items.at(self.call_on(operator.sub, last - 1, index)),
            items.rolled,
        )

    def _python_extreme(self, wins: Any, *values: Any) -> Any:
        def better(best: Any, value: Any) -> Any:
            if is_known((best, value)) or self.common(best, value)[0].kind not in "iu":
                return self.chosen(self.truth(self.call_on(wins, value, best)), value, best)
            pair = (
                self.cast(each, *self.common(best, value)) for each in (best, value)
            )  # this way keeps the bounds
            return self.apply(np.maximum if wins is operator.gt else np.minimum, *pair, python=wins)

        return functools.reduce(better, values if len(values) > 1 else self.listed(values[0]))

    _python_max = functools.partialmethod(_python_extreme, operator.gt)
    _python_min = functools.partialmethod(_python_extreme, operator.lt)

    def _python_sum(self, value: Any, start: Any = 0) -> Any:
        return functools.reduce(functools.partial(self.call_on, operator.add), self.listed(value), start)

    def _python_any(self, value: Any) -> Any:
        return self.scalar(
            functools.reduce(operator.or_, map(self.truth, self.listed(value)), self.truth(False)), BOOL, True
        )

    def _python_all(self, value: Any) -> Any:
        return self.scalar(
            functools.reduce(operator.and_, map(self.truth, self.listed(value)), self.truth(True)), BOOL, True
        )

    def _python_round(self, value: Any) -> Any:
        return self.cast(
            self.apply(np.rint, value) if self.kind(value)[0].kind == "f" else value, INT64, True
        )


_BUILTINS = "len", "range", "enumerate", "zip", "reversed", "max", "min", "sum", "any", "all", "round"
