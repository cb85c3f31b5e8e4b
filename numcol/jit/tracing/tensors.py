"""Lazy arrays: indexing, reshaping and elementwise functions, none of which stores anything."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import INT64, UINT64
from numcol.jit.graph import folds
from numcol.jit.graph.bounds import holds
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import INT32, Graph, Node
from numcol.jit.tracing.arithmetic import Arithmetic
from numcol.jit.tracing.values import (
    UNSET,
    Scalar,
    Tensor,
    Untraceable,
    each_part,
    evaluated,
    is_array,
    is_known,
    is_same,
    plain,
)

Report = Callable[[Node, Exception], None]  # is told what Python would raise, in the lanes where it would


def _unravelled(shape: Sequence[int], flat: Node) -> Index:
    """Undoes `row * length + column` without dividing, where a loop over a flattened array has made that."""
    start, column = flat.args if flat.op == "add" else (flat, flat.like(0))
    if len(shape) > 1 and start.op == "mul" and start.args[1].known == shape[-1]:
        row = start.args[0]  # a loop's index is never negative
        if row.op == "variable" and column.known is not None and 0 <= column.known < shape[-1]:
            return *folds.unravelled(shape[:-1], row), column
    return folds.unravelled(shape, flat)


class Tensors(Arithmetic):
    def __init__(self, graph: Graph, single: bool, report: Report) -> None:
        super().__init__(graph, single)
        self.report, self.zero = report, graph.constant(0, INT32)

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not is_array(value):
            return Tensor((), lambda index: value)
        return self._of_known(value) if is_known(value) else self._stacked([*map(self.tensor, value)])

    def _of_known(self, value: Any) -> Tensor:
        array = plain(known := evaluated(np.asarray, value))
        if not array.size or not (dtypes.is_integer(array.dtype) or dtypes.is_float(array.dtype)):
            raise Untraceable(f"computes with a {array.dtype} array of shape {array.shape}")

        def at(index: Index) -> Any:
            if all(each.known is not None for each in index):
                return evaluated(operator.getitem, known, tuple(each.known for each in index))
            node = self.looked_up(array, folds.flat_index(self.graph, array.shape, index))
            bounds = (int(array.min()), int(array.max())) if array.dtype.kind in "iu" else None
            return self.cast(Scalar(node, node.dtype, False, bounds), node.dtype)

        return Tensor(array.shape, at)

    def _stacked(self, rows: list[Tensor]) -> Tensor:
        if len({row.shape for row in rows}) > 1:
            raise Untraceable("makes an array of rows of different lengths")
        dtype = np.result_type(*{self.dtype_of(row) for row in rows})

        def at(index: Index) -> Any:
            taken = rows if index[0].known is None else [rows[index[0].known]]
            return self.picked([self.cast(row.at(index[1:]), dtype) for row in taken], index[0])

        return Tensor((len(rows), *rows[0].shape), at)

    def picked(self, values: Sequence[Any], index: Node) -> Any:
        found = values[0]
        for place, value in enumerate(values[1:], 1):
            found = self.either(index.equals(place), value, found)
        return found

    def either(self, condition: Node, first: Any, second: Any) -> Any:
        """As `chosen`, for values of any sort."""

        def one(a: Any, b: Any) -> Any:
            if a is UNSET or b is UNSET or is_same(a, b):
                return b if a is UNSET else a
            if not (is_array(a) or is_array(b)):
                return self.chosen(condition, a, b)
            if self.tensor(a).shape != self.tensor(b).shape:
                raise Untraceable("has a variable whose shape depends on a branch or a loop")
            return self.elementwise(functools.partial(self.chosen, condition), a, b)

        return first if first is second else each_part(one, first, second)

    def dtype_of(self, tensor: Tensor) -> np.dtype:
        return self.kind(self.strong(tensor.at((self.zero,) * len(tensor.shape))))[0]

    def elementwise(self, function: Callable[..., Any], *values: Any) -> Any:
        if not any(map(is_array, values)):
            return function(*values)
        tensors = [self.tensor(value) for value in values]

        def element(tensor: Tensor, index: Index) -> Any:
            own = zip(tensor.shape, index[len(index) - len(tensor.shape) :], strict=True)
            return tensor.at(tuple(self.zero if size == 1 else at for size, at in own))

        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        period = max(tensor.period for tensor in tensors if tensor.shape == shape or tensor is tensors[0])
        result = Tensor(shape, lambda index: function(*(element(each, index) for each in tensors)), period)
        self.dtype_of(result)  # so that any error is this line's
        return result if shape else result.at(())

    def checked_index(self, value: Any, length: int) -> Node:
        """As in Python, a negative one counts from the end. One out of range is reported, and becomes 0."""
        if is_array(value) or self.kind(value)[0].kind not in "iu":
            raise Untraceable("indexes with something other than integers, slices and constant arrays")
        low, high = self.bounds(value)
        if not isinstance(value, Scalar):
            value = low if -length <= low < length else length
        node = self.node(value, INT32 if holds(INT32, (low, high)) else INT64 if low < 0 else UINT64)
        node = (node < 0).where(node + length, node) if low < 0 else node
        if -length <= low and high < length:
            return node.astype(INT32)
        index = f"index {low}" if low == high else "an index"
        self.report(~node.is_below(length), IndexError(f"{index} is outside an axis of size {length}"))
        return node.is_below(length).where(node, 0).astype(INT32)

    def indexed(self, tensor: Tensor, key: Any) -> Any:
        keys, rank = list(key) if isinstance(key, tuple) else [key], len(tensor.shape)
        if is_known(key) and any(map(is_array, keys)):
            return self._gathered(tensor, plain(key))
        used = sum(each is not None and each is not ... for each in keys)
        if used > rank:
            raise IndexError(f"{used} indices are too many for an array of shape {tensor.shape}")
        place = next((at for at, each in enumerate(keys) if each is ...), len(keys))
        keys[place : place + 1] = [slice(None)] * (rank - used)
        shape: list[int] = []
        axes: list[Any] = []  # a fixed index; or the result's axis, and the range that it runs through
        for each in keys:
            if each is None:
                shape.append(1)
            elif isinstance(each, slice):
                axes.append((len(shape), taken := range(tensor.shape[len(axes)])[plain(each)]))
                shape.append(len(taken))
            else:
                axes.append(self.checked_index(each, tensor.shape[len(axes)]))
        if 0 in shape:
            raise Untraceable("takes an empty slice")

        def at(index: Index) -> Any:
            return tensor.at(
                tuple(a if isinstance(a, Node) else index[a[0]] * a[1].step + a[1].start for a in axes)
            )

        return Tensor(tuple(shape), at) if shape else at(())

    def _gathered(self, tensor: Tensor, key: Any) -> Tensor:
        """By a constant mask, or constant arrays of indices."""
        places = [self.tensor(each[key]) for each in np.indices(tensor.shape, INT32)]
        return Tensor(
            places[0].shape, lambda index: tensor.at(tuple(self.own_node(each.at(index)) for each in places))
        )

    def reshaped(self, tensor: Tensor, *shape: Any) -> Tensor:
        new = np.broadcast_to(0, tensor.shape).reshape(*plain(shape)).shape
        if new == tensor.shape:
            return tensor
        return Tensor(
            new,
            lambda index: tensor.at(_unravelled(tensor.shape, folds.flat_index(self.graph, new, index))),
            tensor.shape[-1] if tensor.shape and new == (math.prod(new),) else 1,
        )

    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        back = [order.index(axis) for axis in range(len(order))]
        shape = tuple(tensor.shape[axis] for axis in order)
        return Tensor(shape, lambda index: tensor.at(tuple(index[at] for at in back)))
