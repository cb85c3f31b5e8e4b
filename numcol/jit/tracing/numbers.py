"""A traced function's numbers: their kinds, their nodes, and what a choice between two of them gives."""

import dataclasses
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from numcol.jit.arithmetic import working
from numcol.jit.epilogue.captured import fits_float32
from numcol.jit.graph.bounds import Bounds, holds, hull, narrowed, range_of
from numcol.jit.graph.nodes import BOOL, INT32, Graph, Node, bits_dtype
from numcol.jit.tracing.values import (
    Captured,
    Mixed,
    Scalar,
    Untraceable,
    evaluated,
    is_array,
    is_known,
    plain,
)

_MOST_WORDS = 256  # of captured numbers in a kernel's table; any more go with the captured arrays


def drift_of(value: Any) -> Any:
    return value.drift if isinstance(value, Scalar) else {}


def mixed_of(value: Any) -> Mixed | None:
    return value.mixed if isinstance(value, Scalar) else None


class Numbers:
    """Where `single`, Python's floats are computed as float32, as in an epilogue."""

    def __init__(self, graph: Graph, single: bool) -> None:
        self.graph, self.float = graph, FLOAT32 if single else FLOAT64
        self.true = graph.constant(True, BOOL)
        self.words: list[int] = []  # the bits of captured numbers
        self.constants = bytearray()  # captured arrays
        self._offsets: dict[bytes, int] = {}

    def kind(self, value: Any) -> tuple[np.dtype, bool]:
        """A number's dtype, and whether it is weak."""
        if isinstance(value, Scalar):
            return value.dtype, value.weak
        number = value.value if isinstance(value, Captured) else value
        if isinstance(number, np.generic):
            if dtypes.is_integer(number.dtype) or dtypes.is_float(number.dtype):
                return working(number.dtype), False
        elif isinstance(number, float):
            return self.float if fits_float32(number) else FLOAT64, True
        elif isinstance(number, int) and -(2**63) <= number < 2**64:
            return BOOL if isinstance(number, bool) else INT64 if number < 2**63 else UINT64, True
        what = "an array" if is_array(value) else f"a value of type {type(number).__name__}"
        raise Untraceable(f"uses {what} where it needs one real number of up to 64 bits")

    def bounds(self, value: Any) -> Bounds:
        if not isinstance(value, Scalar):
            return int(plain(value)), int(plain(value))
        return value.bounds or range_of(value.node.dtype)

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
        return self.graph.node("leaf", working(values.dtype), offset, detail=("constant", values.dtype))

    def own_node(self, value: Any) -> Node:
        return value.node if isinstance(value, Scalar) else self.node(value, self.kind(value)[0])

    def truth(self, value: Any) -> Node:
        if isinstance(value, tuple | list) or is_known(value):
            return self.graph.constant(bool(value.value if isinstance(value, Captured) else value), BOOL)
        self.kind(value)
        return value.node.astype(BOOL)

    def is_python(self, value: Any) -> Node:
        mixed = mixed_of(value)
        return mixed.is_python if mixed else self.true.like(self.kind(value)[1])

    def scalar(self, node: Node, dtype: np.dtype, weak: bool = False, *more: Any) -> Any:
        """Takes the fields of a `Scalar`. A constant becomes a known number."""
        if node.known is None:
            return Scalar(node, dtype, weak, *more)
        return node.known.item() if weak else dtype.type(node.known)

    def cast(self, value: Any, dtype: np.dtype, weak: bool = False) -> Any:
        """As NumPy's `astype`. A float that an integer cannot hold saturates."""
        source = self.kind(value)[0]
        if dtype not in (FLOAT32, FLOAT64) and not dtypes.is_integer(dtype):
            raise Untraceable(f"makes a {dtype}")
        if is_known(value):
            known = evaluated(lambda number: np.array(number).astype(dtype)[()], value)
            return evaluated(np.generic.item, known) if weak else known
        if dtype.kind not in "iu":
            return self.scalar(value.node.astype(dtype), dtype, weak)
        if source.kind == "f":
            wide = dtype if dtype.itemsize > 2 else INT32
            return Scalar(value.node.call("trunc").encoded(wide).view(wide).astype(dtype), dtype, weak)
        if not holds(dtype, bounds := self.bounds(value)):
            return Scalar(value.node.astype(dtype), dtype, weak)
        return Scalar(value.node.astype(narrowed(dtype, bounds)), dtype, weak, bounds, value.drift)

    def strong(self, value: Any) -> Any:
        """As an array's element."""
        dtype, weak = self.kind(value)
        if mixed_of(value):
            return dataclasses.replace(value, mixed=None)
        return self.cast(value, FLOAT64 if dtype.kind == "f" else dtype) if weak else value

    def chosen(self, condition: Node, first: Any, second: Any) -> Any:
        """Of the one kind that holds either."""
        (a, a_weak), (b, b_weak) = self.kind(first), self.kind(second)
        if (
            "f" not in (a.kind, b.kind)
            and (found := self._chosen_integer(condition, first, second)) is not None
        ):
            return found
        dtype = (
            b if self._adapts(first, second) else a if self._adapts(second, first) else np.result_type(a, b)
        )
        node = condition.where(self.node(first, dtype), self.node(second, dtype))
        return self.scalar(node, dtype, a_weak and b_weak)

    def _adapts(self, value: Any, beside: Any) -> bool:
        """Whether it is Python's number, and takes the kind of a float that is wide enough."""
        (own, is_weak), (other, other_is_weak) = self.kind(value), self.kind(beside)
        if not is_weak or other.kind != "f" or own.kind != "f":
            return is_weak and other.kind == "f"
        return not other_is_weak and (not is_known(value) or fits_float32(plain(value)))

    def _chosen_integer(self, condition: Node, first: Any, second: Any) -> Any:
        """None if no integer holds both."""
        in_python: list[Bounds] = []
        in_numpy: list[np.dtype] = []
        for value in first, second:
            (dtype, weak), mixed = self.kind(value), mixed_of(value)
            in_python += [mixed.bounds] if mixed else [self.bounds(value)] * weak
            in_numpy += [mixed.dtype] if mixed else [dtype] * (not weak)
        bounds, both = (
            hull(self.bounds(first), self.bounds(second)),
            {self.kind(first)[0], self.kind(second)[0]},
        )
        own = np.result_type(*in_numpy or [BOOL])
        wanted = [BOOL] if both == {BOOL} else [own] * (own.kind in "iu") + [INT64, UINT64]
        if not (fitting := [each for each in wanted if holds(each, *in_python, bounds)]):
            return None
        dtype = fitting[0]
        machine, drifts = narrowed(dtype, bounds), (drift_of(first), drift_of(second))
        node = condition.where(self.node(first, machine), self.node(second, machine))
        if in_python and own.kind in "iu" and own != INT64:
            is_python = condition.where(self.is_python(first), self.is_python(second))
            return Scalar(node, dtype, False, bounds, {}, Mixed(is_python, hull(*in_python), own))
        drift = {
            origin: hull(each, drifts[1][origin]) for origin, each in drifts[0].items() if origin in drifts[1]
        }
        return self.scalar(node, dtype, not in_numpy, bounds, drift)
