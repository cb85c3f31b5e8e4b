"""Arithmetic on a traced function's numbers, by NumPy's rules of promotion (NEP 50)."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core.dtypes import FLOAT64, INT64, UINT64
from numcol.jit.arithmetic import working
from numcol.jit.graph import functions
from numcol.jit.graph.bounds import all_shifted, bounds_of, holds, narrowed
from numcol.jit.graph.nodes import BOOL, INT32, UINT32, Node
from numcol.jit.tracing import ufuncs
from numcol.jit.tracing.numbers import Numbers, drift_of, mixed_of
from numcol.jit.tracing.values import Scalar, evaluated, is_known, plain

_MOST_SQUARED = 64  # a constant exponent below this is worked out by multiplying


class OutOfRange(OverflowError):
    """One of Python's integers meets a dtype that cannot hold it, which NumPy refuses too."""


class Arithmetic(Numbers):
    def apply(self, ufunc: np.ufunc, *values: Any, python: Callable[..., Any] | None = None) -> Any:
        """`python` is the operator that was written, if any: on Python's own numbers it gives one of them."""
        name, kinds = ufunc.__name__, [self.kind(value) for value in values]
        if is_known(values):
            with contextlib.suppress(ArithmeticError):  # a kernel cannot raise, and gives NumPy's answer
                return evaluated(python or ufunc, *values)
        if any(map(mixed_of, values)) and name not in ufuncs.COMPARISONS:
            return self._on_mixed(functools.partial(self.apply, ufunc, python=python), values)
        weak = python is not None and all(is_weak for _, is_weak in kinds)
        *inputs, dtype = self._python_loop(ufunc, values) if weak else self._numpy_loop(ufunc, kinds)
        if name == "power" and (raised := self._simple_power(values[0], values[1], dtype, weak)) is not None:
            return raised
        if all(each.kind != "f" for each in inputs) and any(each != BOOL for each in inputs):
            if dtype == BOOL:
                return self._compared(name, values, inputs[0], weak)
            return self._on_integers(name, values, dtype, weak)
        return self.scalar(ufuncs.ON_NODES[name](*map(self.node, values, inputs)), dtype, weak)

    def _on_mixed(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Computes both ways, unless the other number decides the dtype anyway."""
        at, value = next((at, value) for at, value in enumerate(values) if mixed_of(value))
        is_python, bounds, dtype = value.mixed

        def given(form: Any) -> Any:
            return function(*values[:at], form, *values[at + 1 :])

        other, is_weak = self.kind(values[at - 1])
        if not (is_weak or mixed_of(values[at - 1])) and np.result_type(dtype, other) == other:
            return given(Scalar(value.node, INT64, True, self.bounds(value)))
        node = value.node.astype(narrowed(INT64, bounds))
        in_python = Scalar(is_python.where(node, bounds[0]), INT64, True, bounds)
        in_numpy = self.cast(dataclasses.replace(value, mixed=None), dtype)
        return self.chosen(is_python, given(in_python), given(in_numpy))

    def _numpy_loop(self, ufunc: np.ufunc, kinds: list[tuple[np.dtype, bool]]) -> list[np.dtype]:
        given: list[Any] = [
            dtype if not weak or dtype == BOOL else float if dtype.kind == "f" else int
            for dtype, weak in kinds
        ]
        if all(weak for _, weak in kinds):
            given = list(map(np.dtype, given))
        return [working(dtype) for dtype in ufunc.resolve_dtypes((*given, None))]

    def _python_loop(self, ufunc: np.ufunc, values: Sequence[Any]) -> list[np.dtype]:
        given = [self.kind(value)[0] for value in values]
        floats = [dtype for dtype in given if dtype.kind == "f"]
        if floats or ufunc is np.divide:
            dtype = np.result_type(*floats or [self.float])
        elif ufunc is np.power and self.bounds(values[1])[0] < 0:
            dtype = FLOAT64  # the result may still be a large integer
        elif "bitwise" in ufunc.__name__ and set(given) == {BOOL}:
            dtype = BOOL
        else:
            dtype = UINT64 if UINT64 in given else INT64
        return list(ufunc.resolve_dtypes((*[dtype] * len(values), None)))

    def _simple_power(self, base: Any, exponent: Any, dtype: np.dtype, weak: bool) -> Any:
        """None for one that needs the general function."""
        on_integers = functools.partial(self._on_integers, dtype=dtype, weak=weak)
        if not is_known(exponent):
            is_shift = dtype.kind != "f" and is_known(base) and plain(base) == 2
            return on_integers("left_shift", (1, exponent)) if is_shift else None
        base, exponent = self.cast(base, dtype, weak), plain(exponent)
        if exponent == 0.5:
            return self.scalar(self.own_node(base).call("sqrt"), dtype, weak)
        if not exponent or exponent not in range(-_MOST_SQUARED * (dtype.kind == "f"), _MOST_SQUARED):
            return None
        if dtype.kind != "f":
            return functools.reduce(lambda a, b: on_integers("multiply", (a, b)), [base] * int(exponent))
        raised = functions.power(self.own_node(base), abs(int(exponent)))
        return self.scalar(raised if exponent > 0 else 1 / raised, dtype, weak)

    def _compared(self, name: str, values: Sequence[Any], loop: np.dtype, weak: bool) -> Any:
        """NumPy compares the true values of integers, whatever their dtypes."""
        given, function = [self.bounds(value) for value in values], ufuncs.ON_NODES[name]
        short = [self._low_half(value) for value in values]
        if loop == UINT64 and all(each is not None for each in short):
            return self.scalar(function(*short), BOOL, weak)
        for machine in narrowed(loop, *given), INT32, INT64, UINT64:
            if holds(machine, *given):
                return self.scalar(function(*(self.node(value, machine) for value in values)), BOOL, weak)
        first, second = (
            self.node(value if low < 0 else 0, INT64) >> 63
            for value, (low, _) in zip(values, given, strict=True)
        )
        by_bits = function(*(self.node(value, UINT64) for value in values))
        by_signs = function(first, second) if name in ufuncs.COMPARISONS else by_bits
        return self.scalar(first.equals(second).where(by_bits, by_signs), BOOL, weak)

    def _low_half(self, value: Any) -> Node | None:
        """A uint32 that compares as a uint64 does. `w.sum() - w[1, 1]` may wrap round, but only just."""
        low, high = self.bounds(value)
        if 0 <= low <= high < 2**31:
            return self.node(value, UINT32)
        node = value.node if isinstance(value, Scalar) else self.true
        is_extended = node.op == "cast" and node.dtype == UINT64 and node.args[0].dtype == INT32
        return node.args[0].astype(UINT32) if is_extended else None

    def _on_integers(self, name: str, values: Sequence[Any], dtype: np.dtype, weak: bool) -> Any:
        given, function = [self.bounds(value) for value in values], ufuncs.ON_NODES[name]
        for value, each in zip(values, given, strict=True):
            if is_known(value) and not holds(dtype, each):
                raise OutOfRange(f"Python integer {plain(value)} is out of bounds for {dtype}")
        bounds = bounds_of(name, given) if holds(dtype, *given) else None
        if bounds is None or not holds(dtype, bounds):
            machine = narrowed(dtype, bounds, *given) if bounds else dtype
            node = function(*(self.node(value, machine) for value in values))
            return self.scalar(node.astype(dtype), dtype, weak)
        if name in ("floor_divide", "remainder") and given[0][0] >= 0:
            function = operator.floordiv if name == "floor_divide" else operator.mod
        drift = {}
        if name == "add":
            drift = all_shifted(drift_of(values[1]), given[0]) | all_shifted(drift_of(values[0]), given[1])
        elif name == "subtract":
            drift = all_shifted(drift_of(values[0]), (-given[1][1], -given[1][0]))
        node = function(*(self.node(value, narrowed(dtype, bounds, *given)) for value in values))
        return self.scalar(node.astype(narrowed(dtype, bounds)), dtype, weak, bounds, drift)
