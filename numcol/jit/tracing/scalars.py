"""Arithmetic on a traced function's numbers, by NumPy's rules of promotion (NEP 50).

Integers carry bounds. Those prove indices safe, and let 64-bit integers be computed in 32 bits.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from numcol.jit.epilogue.captured import fits_float32
from numcol.jit.graph import functions
from numcol.jit.graph.nodes import BOOL, INT32, Graph, Node, bits_dtype, number_dtype
from numcol.jit.tracing import ufuncs
from numcol.jit.tracing.values import Bounds, Captured, Scalar, Untraceable, evaluated, is_known, plain

_MOST_WORDS = 256  # of captured numbers in a kernel's table; any more go with the captured arrays
_MOST_SQUARED = 64  # a constant exponent up to this is worked out by multiplying


def holds(dtype: np.dtype, *bounds: Bounds) -> bool:
    low, high = dtypes.integer_range(dtype)
    return all(low <= each[0] and each[1] <= high for each in bounds)


def narrowed(dtype: np.dtype, *bounds: Bounds) -> np.dtype:
    """In which to compute integers of a dtype."""
    return INT32 if dtype.itemsize == 8 and holds(INT32, *bounds) else dtype


class Arithmetic:
    """Where `single`, Python's floats are computed as float32, as in an epilogue."""

    def __init__(self, graph: Graph, single: bool) -> None:
        self.graph, self.float = graph, FLOAT32 if single else FLOAT64
        self.words: list[int] = []  # the bits of captured numbers
        self.constants = bytearray()  # captured arrays
        self._offsets: dict[bytes, int] = {}

    def kind(self, value: Any) -> tuple[np.dtype, bool]:
        """A number's dtype, and whether it is weak."""
        if isinstance(value, Scalar):
            return value.dtype, value.weak
        number = value.value if isinstance(value, Captured) else value
        if isinstance(number, np.generic) and (
            dtypes.is_integer(number.dtype) or dtypes.is_float(number.dtype)
        ):
            return number_dtype(number.dtype), False
        if isinstance(number, float):
            return self.float if fits_float32(number) else FLOAT64, True
        if isinstance(number, int) and -(2**63) <= number < 2**64:
            return BOOL if isinstance(number, bool) else INT64 if number < 2**63 else UINT64, True
        what = "an array" if hasattr(number, "shape") and number.shape else f"a {type(number).__name__}"
        raise Untraceable(f"uses {what} where it needs one real number")

    def bounds(self, value: Any) -> Bounds:
        if not isinstance(value, Scalar):
            return int(plain(value)), int(plain(value))
        return value.bounds or dtypes.integer_range(value.node.dtype)

    def node(self, value: Any, dtype: np.dtype) -> Node:
        """A float must not become an integer."""
        if isinstance(value, Scalar):
            return value.node.astype(dtype)
        constant = self.graph.constant(plain(value), dtype)
        if not isinstance(value, Captured) or dtype == BOOL:
            return constant
        bits = int(constant.known.view(bits_dtype(dtype)).astype(INT64))
        if bits not in self.words and len(self.words) == _MOST_WORDS:
            return self.looked_up(np.array([constant.known]), self.graph.constant(0, INT32))
        self.words += [bits] * (bits not in self.words)
        return self.graph.node("leaf", dtype, detail=("number", (self.words.index(bits), dtype)))

    def looked_up(self, values: np.ndarray, index: Node) -> Node:
        data = values.tobytes()
        if data not in self._offsets:
            self._offsets[data] = len(self.constants)
            self.constants += data + bytes(-len(data) % 8)
        offset = index * values.itemsize + self._offsets[data]
        return self.graph.node("leaf", number_dtype(values.dtype), offset, detail=("constant", values.dtype))

    def own_node(self, value: Any) -> Node:
        return value.node if isinstance(value, Scalar) else self.node(value, self.kind(value)[0])

    def truth(self, value: Any) -> Node:
        if is_known(value):
            return self.graph.constant(bool(plain(value)), BOOL)
        self.kind(value)
        return value.node.astype(BOOL)

    def scalar(self, node: Node, dtype: np.dtype, weak: bool = False, bounds: Bounds | None = None) -> Any:
        if node.known is not None:
            return node.known.item() if weak else dtype.type(node.known)
        return Scalar(node, dtype, weak, bounds)

    def cast(self, value: Any, dtype: np.dtype, weak: bool = False) -> Any:
        """As NumPy's `astype`. A float that an integer cannot hold saturates."""
        source = self.kind(value)[0]
        if dtype not in (FLOAT32, FLOAT64) and not dtypes.is_integer(dtype):
            raise Untraceable(f"makes a {dtype}")
        if is_known(value):
            return evaluated(
                lambda number: (cast := np.array(number).astype(dtype)).item() if weak else cast[()], value
            )
        if dtype.kind not in "iu":
            return self.scalar(value.node.astype(dtype), dtype, weak)
        if source.kind == "f":
            whole = (
                value.node.call("trunc").encoded(wide := dtype if dtype.itemsize > 2 else INT32).view(wide)
            )
            return Scalar(whole.astype(dtype), dtype, weak)
        if not holds(dtype, bounds := self.bounds(value)):
            return Scalar(value.node.astype(dtype), dtype, weak)
        return Scalar(value.node.astype(narrowed(dtype, bounds)), dtype, weak, bounds)

    def common(self, first: Any, second: Any) -> tuple[np.dtype, bool]:
        """The one kind of a variable that may hold either."""
        (a, a_weak), (b, b_weak) = self.kind(first), self.kind(second)
        if a_weak != b_weak:
            weak, (own, strong) = first if a_weak else second, (a, b) if a_weak else (b, a)
            if strong.kind == "f" or (own.kind != "f" and holds(strong, self.bounds(weak))):
                return strong, False
        elif a_weak and (a.kind == "f") != (b.kind == "f"):
            return a if a.kind == "f" else b, True
        return np.result_type(a, b), a_weak and b_weak

    def chosen(self, condition: Node, first: Any, second: Any) -> Any:
        dtype, weak = self.common(first, second)
        machine, bounds = dtype, None
        if dtype.kind in "iu":
            (a_low, a_high), (b_low, b_high) = self.bounds(first), self.bounds(second)
            machine = narrowed(dtype, bounds := (min(a_low, b_low), max(a_high, b_high)))
        return self.scalar(
            condition.where(self.node(first, machine), self.node(second, machine)), dtype, weak, bounds
        )

    def apply(self, ufunc: np.ufunc, *values: Any, python: Callable[..., Any] | None = None) -> Any:
        """`python` is the operator that was written, if any: on Python's own numbers it gives one of those."""
        if is_known(values):
            with contextlib.suppress(ZeroDivisionError):  # a kernel cannot raise, and gives NumPy's answer
                return evaluated(python or ufunc, *values)
        name, kinds = ufunc.__name__, [self.kind(value) for value in values]
        weak = python is not None and all(is_weak for _, is_weak in kinds)
        *inputs, dtype = self._python_loop(ufunc, values) if weak else self._numpy_loop(ufunc, kinds)
        if name == "power" and is_known(values[1]) and (raised := self._power(*values, dtype, weak)):
            return raised
        if all(each.kind != "f" for each in inputs) and any(each != BOOL for each in inputs):
            return self._on_integers(name, values, inputs[0], dtype, weak)
        return self.scalar(ufuncs.ON_NODES[name](*map(self.node, values, inputs)), dtype, weak)

    def _numpy_loop(self, ufunc: np.ufunc, kinds: list[tuple[np.dtype, bool]]) -> list[np.dtype]:
        given = [
            dtype if not weak or dtype == BOOL else float if dtype.kind == "f" else int
            for dtype, weak in kinds
        ]
        if all(weak for _, weak in kinds):
            given = list(map(np.dtype, given))
        return [number_dtype(dtype) for dtype in ufunc.resolve_dtypes((*given, None))]

    def _python_loop(self, ufunc: np.ufunc, values: tuple[Any, ...]) -> list[np.dtype]:
        given = [self.kind(value)[0] for value in values]
        floats = [dtype for dtype in given if dtype.kind == "f"]
        if floats or ufunc is np.divide or (ufunc is np.power and self.bounds(values[1])[0] < 0):
            dtype = np.result_type(*floats or [self.float])
        else:
            dtype = BOOL if "bitwise" in ufunc.__name__ and set(given) == {BOOL} else INT64
        return list(ufunc.resolve_dtypes((*[dtype] * len(values), None)))

    def _power(self, base: Any, exponent: Any, dtype: np.dtype, weak: bool) -> Any:
        base, exponent = self.cast(base, dtype, weak), plain(exponent)
        if exponent == 0.5:
            return self.scalar(self.own_node(base).call("sqrt"), dtype, weak)
        if exponent not in range(-_MOST_SQUARED if dtype.kind == "f" else 1, _MOST_SQUARED) or not exponent:
            return None
        if dtype.kind != "f":
            return functools.reduce(
                functools.partial(self.apply, np.multiply, python=operator.mul), [base] * exponent
            )
        raised = functions.power(self.own_node(base), abs(int(exponent)))
        return self.scalar(raised if exponent > 0 else 1 / raised, dtype, weak)

    def _on_integers(
        self, name: str, values: tuple[Any, ...], loop: np.dtype, dtype: np.dtype, weak: bool
    ) -> Any:
        given, function = [self.bounds(value) for value in values], ufuncs.ON_NODES[name]
        if dtype == BOOL:  # NumPy compares the true values, whatever their dtypes
            machine = next(
                (each for each in (narrowed(loop, *given), INT32, INT64, UINT64) if holds(each, *given)), None
            )
            if machine is not None:
                return self.scalar(function(*(self.node(value, machine) for value in values)), BOOL, weak)
            signs = [
                self.node(value, INT64) >> 63 if low < 0 else self.node(0, INT64)
                for value, (low, _) in zip(values, given, strict=True)
            ]
            by_bits = function(*(self.node(value, UINT64) for value in values))
            return self.scalar(signs[0].equals(signs[1]).where(by_bits, function(*signs)), BOOL, weak)
        for value, each in zip(values, given, strict=True):
            if is_known(value) and not holds(loop, each):
                raise OverflowError(f"Python integer {plain(value)} out of bounds for {loop}")
        bounds = ufuncs.bounds_of(name, given) if holds(loop, *given) else None
        bounds = bounds if bounds and holds(dtype, bounds) else None
        machine = narrowed(dtype, bounds, *given) if bounds else dtype
        if bounds and name in ("floor_divide", "remainder") and given[0][0] >= 0:
            function = operator.floordiv if name == "floor_divide" else operator.mod
        return self.scalar(function(*(self.node(value, machine) for value in values)), dtype, weak, bounds)

    def carried(self, value: Any, variable: Callable[[Node], Node], kind: tuple[np.dtype, bool]) -> Scalar:
        """A loop's variable that starts from a value, and may take any other of a kind."""
        return Scalar(variable(self.node(value, kind[0])), *kind)

    def kept(self, value: Any, keep: Callable[[Node], Node]) -> Scalar:
        """`keep` gives the value's node in some lanes, and zero in the others."""
        node, (dtype, weak) = self.own_node(value), self.kind(value)
        bounds = (
            (min(0, self.bounds(value)[0]), max(0, self.bounds(value)[1])) if dtype.kind in "iu" else None
        )
        return Scalar(keep(node), dtype, weak, bounds)
