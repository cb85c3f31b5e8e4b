"""NumPy's expressions on a whole window. They are fused: a reduction is one loop, with no temporary array."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import INT64, UINT64
from numcol.jit.graph import folds, selection
from numcol.jit.graph.folds import Index
from numcol.jit.graph.functions import float_for
from numcol.jit.graph.nodes import BOOL, INT32, Graph, Node, number_dtype
from numcol.jit.tracing.scalars import Arithmetic, holds, narrowed
from numcol.jit.tracing.values import Items, Scalar, Tensor, Untraceable, evaluated, is_known, plain


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor | tuple | list) or isinstance(getattr(value, "value", value), np.ndarray)


class Tensors(Arithmetic):
    def __init__(self, graph: Graph, single: bool, fault: Callable[[Node, str], None]) -> None:
        """`fault(condition, message)` is told of an index that may be out of range."""
        super().__init__(graph, single)
        self._fault = fault

    def tensor(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not is_array(value):
            return Tensor((), lambda index: value)
        if not is_known(value):
            rows = [self.tensor(row) for row in value]
            if len({row.shape for row in rows}) > 1:
                raise Untraceable("makes an array of rows of different lengths")
            return Tensor((len(rows), *rows[0].shape), functools.partial(self._of_rows, rows))
        array = np.asarray(plain(value))
        if not array.size or not (dtypes.is_integer(array.dtype) or dtypes.is_float(array.dtype)):
            raise Untraceable(f"computes with a {array.dtype} array of shape {array.shape}")
        known = evaluated(np.asarray, value)

        def at(index: Index) -> Any:
            if all(each.known is not None for each in index):
                return evaluated(operator.getitem, known, tuple(each.known for each in index))
            node = self.looked_up(
                array.astype(dtypes.native(array.dtype)), folds.flat_index(self.graph, array.shape, index)
            )
            bounds = (int(array.min()), int(array.max())) if array.dtype.kind in "iu" else None
            return self.cast(Scalar(node, node.dtype, False, bounds), node.dtype)

        return Tensor(array.shape, at)

    def _of_rows(self, rows: list[Tensor], index: Index) -> Any:
        first, *others = (row.at(index[1:]) for row in rows)
        for place, other in enumerate(others, 1):
            first = self.chosen(index[0].equals(place), other, first)
        return self.strong(first)

    def strong(self, value: Any) -> Any:
        """As an array's element."""
        dtype, weak = self.kind(value)
        return self.cast(value, dtypes.FLOAT64 if dtype.kind == "f" else dtype) if weak else value

    def dtype_of(self, tensor: Tensor) -> np.dtype:
        return self.kind(tensor.at((self.graph.constant(0, INT32),) * len(tensor.shape)))[0]

    def elementwise(self, function: Callable[..., Any], *values: Any) -> Any:
        if not any(map(is_array, values)):
            return function(*values)
        tensors, zero = [self.tensor(value) for value in values], self.graph.constant(0, INT32)

        def element(tensor: Tensor, index: Index) -> Any:
            own = index[len(index) - len(tensor.shape) :]
            return tensor.at(
                tuple(zero if size == 1 else at for size, at in zip(tensor.shape, own, strict=True))
            )

        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        result = Tensor(shape, lambda index: function(*(element(tensor, index) for tensor in tensors)))
        self.dtype_of(result)  # so that any error is this line's
        return result if shape else result.at(())

    def checked_index(self, value: Any, length: int) -> Node:
        """As in Python, a negative one counts from the end. One out of range is a fault, and reads the first."""
        if self.kind(value)[0].kind not in "iu":
            raise Untraceable("indexes with something other than integers and slices")
        low, high = self.bounds(value)
        if not isinstance(value, Scalar):
            value = low if -length <= low < length else length
        node = self.node(value, INT32 if holds(INT32, (low, high)) else INT64 if low < 0 else UINT64)
        node = (node < 0).where(node + length, node) if low < 0 else node
        if -length <= low and high < length:
            return node.astype(INT32)
        index = f"index {low} is" if low == high else "an index is"
        self._fault(~node.is_below(length), f"{index} out of bounds for an axis of size {length}")
        return node.is_below(length).where(node, 0).astype(INT32)

    def indexed(self, tensor: Tensor, key: Any) -> Any:
        keys, rank = list(key) if isinstance(key, tuple) else [key], len(tensor.shape)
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

    def reshaped(self, tensor: Tensor, *shape: Any) -> Tensor:
        new = np.broadcast_to(0, tensor.shape).reshape(*plain(shape)).shape
        return Tensor(
            new,
            lambda index: tensor.at(folds.unravelled(tensor.shape, folds.flat_index(self.graph, new, index))),
        )

    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(tensor.shape[axis] for axis in order)
        return Tensor(
            shape, lambda index: tensor.at(tuple(index[order.index(axis)] for axis in range(len(order))))
        )

    def rows(self, tensor: Tensor) -> Items:
        return Items(tensor.shape[0], functools.partial(self.indexed, tensor))

    def reduction(
        self, name: str, value: Any, axis: Any = None, *, keepdims: Any = False, **options: Any
    ) -> Any:
        tensor, whole = self.tensor(value), functools.partial(getattr(self, f"_{name}"), **options)
        rank = len(tensor.shape)
        gone = sorted(range(rank) if axis is None else (range(rank)[at] for at in np.atleast_1d(plain(axis))))
        kept = [at for at in range(rank) if at not in gone]
        moved, shape = self.transposed(tensor, kept + gone), tuple(tensor.shape[at] for at in kept)

        def at(outer: Index) -> Any:
            return whole(Tensor(moved.shape[len(kept) :], lambda inner: self.strong(moved.at(outer + inner))))

        if plain(keepdims):
            return self.reshaped(
                Tensor(shape, at), [size if at in kept else 1 for at, size in enumerate(tensor.shape)]
            )
        return Tensor(shape, at) if kept else at(())

    def _combined(self, tensor: Tensor, dtype: np.dtype, combine: Callable[..., Node], identity: Any) -> Node:
        return folds.reduced(
            self.graph, tensor.shape, lambda index: [self.node(tensor.at(index), dtype)],
            lambda a, b: [combine(a[0], b[0])], [self.graph.constant(identity, dtype)],
        )[0]  # fmt: skip

    def _element_bounds(self, tensor: Tensor) -> tuple[int, int]:
        """For any index: one that is not known stands for all."""
        unknown = self.graph.node("leaf", INT32, detail=("any index", None))
        return self.bounds(tensor.at((unknown,) * len(tensor.shape)))

    def _sum_dtype(self, tensor: Tensor) -> np.dtype:
        dtype = self.dtype_of(tensor)
        return dtype if dtype.kind == "f" else UINT64 if dtype.kind == "u" else INT64

    def _sum(self, tensor: Tensor, dtype: Any = None) -> Any:
        if dtype is not None:
            dtype = np.dtype(dtype)
            return self.cast(
                self._sum(self.elementwise(lambda value: self.cast(value, dtype), tensor)), dtype
            )
        dtype = machine = self._sum_dtype(tensor)
        bounds = None
        if dtype.kind != "f":
            low, high = (math.prod(tensor.shape) * each for each in self._element_bounds(tensor))
            bounds = (low, high) if holds(dtype, (low, high)) else None
            machine = narrowed(dtype, (low, high))
        return self.scalar(self._combined(tensor, machine, operator.add, 0), dtype, False, bounds)

    def _prod(self, tensor: Tensor) -> Any:
        return self.scalar(self._combined(tensor, dtype := self._sum_dtype(tensor), operator.mul, 1), dtype)

    def _count_nonzero(self, tensor: Tensor) -> Any:
        return self._sum(self.elementwise(lambda value: self.cast(value, BOOL), tensor))

    def _mean(self, tensor: Tensor) -> Any:
        dtype = float_for(own := self.dtype_of(tensor))
        total = self._sum(tensor, dtype if own.itemsize == 8 else None)
        return self.scalar(self.node(total, dtype) / math.prod(tensor.shape), dtype)

    def _var(self, tensor: Tensor, ddof: Any = 0) -> Any:
        gaps = self.elementwise(functools.partial(self.apply, np.subtract), tensor, self._mean(tensor))
        squares = self.own_node(self._sum(self.elementwise(functools.partial(self.apply, np.square), gaps)))
        return self.scalar(squares / max(math.prod(tensor.shape) - plain(ddof), 0), squares.dtype)

    def _std(self, tensor: Tensor, ddof: Any = 0) -> Any:
        return self.apply(np.sqrt, self._var(tensor, ddof))

    def _any(self, tensor: Tensor) -> Any:
        return self.scalar(self._combined(tensor, BOOL, operator.or_, False), BOOL)

    def _all(self, tensor: Tensor) -> Any:
        return self.scalar(self._combined(tensor, BOOL, operator.and_, True), BOOL)

    def _extreme(self, tensor: Tensor, least: bool) -> Any:
        dtype = self.dtype_of(tensor)
        keys = Tensor(
            tensor.shape,
            lambda index: Scalar(
                key := selection.to_key(self.node(tensor.at(index), dtype), least), key.dtype
            ),
        )
        kind = selection.key_dtype(dtype)
        found = self._combined(
            keys, kind, Node.minimum if least else Node.maximum, dtypes.integer_range(kind)[least]
        )
        bounds = self._element_bounds(tensor) if dtype.kind in "iu" else None
        return self.scalar(selection.from_key(found, dtype, least).astype(dtype), dtype, False, bounds)

    _min, _max = functools.partialmethod(_extreme, least=True), functools.partialmethod(_extreme, least=False)

    def _ptp(self, tensor: Tensor) -> Any:
        return self.apply(np.subtract, self._max(tensor), self._min(tensor))

    def _place_of_extreme(self, tensor: Tensor, least: bool) -> Any:
        dtype, zero = self.dtype_of(tensor), self.graph.constant(0, INT32)

        def step(state: folds.State, index: Index) -> folds.State:
            value = self.node(tensor.at(index), dtype)
            wins = selection.beats(value, state[0], least)
            return wins.where(value, state[0]), wins.where(
                folds.flat_index(self.graph, tensor.shape, index), state[1]
            )

        first = self.node(tensor.at((zero,) * len(tensor.shape)), dtype)
        _, place = folds.scanned(self.graph, tensor.shape, (first, zero), step)
        return self.scalar(place, INT64, False, (0, math.prod(tensor.shape) - 1))

    _argmin = functools.partialmethod(_place_of_extreme, least=True)
    _argmax = functools.partialmethod(_place_of_extreme, least=False)

    def _median(self, tensor: Tensor) -> Any:
        graph, size, own = self.graph, math.prod(tensor.shape), self.dtype_of(tensor)
        dtype, counts = (
            number_dtype(selection.key_dtype(own) if own == BOOL else own),
            graph.constant(True, BOOL),
        )

        def fold(start: folds.State, step: Callable[..., Any]) -> Any:
            return folds.scanned(
                graph,
                tensor.shape,
                start,
                lambda state, index: step(state, self.node(tensor.at(index), dtype), counts),
            )

        if size <= folds.MOST_UNROLLED:
            keys = fold([], lambda found, value, counts: [*found, selection.to_key(value)])
            low, high = (
                selection.from_key(selection.in_order(keys)[at], dtype) for at in ((size - 1) // 2, size // 2)
            )
        else:
            low, high = selection.bisected(graph, fold, dtype, graph.constant((size - 1) // 2, INT32))
        middle = (
            low if size % 2 else selection.interpolated(low, high, graph.constant(0.5, dtypes.FLOAT64), True)
        ).astype(float_for(own))
        (has_nan,) = fold([~counts], lambda state, value, counts: [state[0] | value.is_nan()])
        return self.scalar(has_nan.where(math.nan, middle), middle.dtype)


REDUCTIONS = (
    "sum", "prod", "mean", "var", "std", "any", "all", "min", "max", "argmin", "argmax", "ptp", "median",
    "count_nonzero",
)  # fmt: skip
