"""NumPy's reductions of a lazy array. Each is one loop over its elements, with no temporary array."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT64, INT64, UINT64
from numcol.jit.graph import folds, selection
from numcol.jit.graph.bounds import Bounds, holds, narrowed
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.functions import float_for
from numcol.jit.graph.nodes import BOOL, INT32, UINT8, Node
from numcol.jit.tracing.tensors import Tensors
from numcol.jit.tracing.values import Tensor, plain

REDUCTIONS = (
    "sum", "prod", "mean", "var", "std", "any", "all", "min", "max", "argmin", "argmax", "ptp", "median",
    "count_nonzero", "nansum", "nanmean", "nanvar", "nanstd", "nanmin", "nanmax",
)  # fmt: skip


class Reductions(Tensors):
    def reduction(
        self, name: str, value: Any, axis: Any = None, *, keepdims: Any = False, **options: Any
    ) -> Any:
        tensor, whole = self.tensor(value), functools.partial(getattr(self, f"_{name}"), **options)
        axes = range(len(tensor.shape))
        gone = sorted(
            axes if axis is None else np.lib.array_utils.normalize_axis_tuple(plain(axis), len(axes))
        )
        kept = [at for at in axes if at not in gone]
        moved, shape = self.transposed(tensor, kept + gone), tuple(tensor.shape[at] for at in kept)

        def at(outer: Index) -> Any:
            return whole(Tensor(moved.shape[len(kept) :], lambda inner: self.strong(moved.at(outer + inner))))

        self.dtype_of(result := Tensor(shape, at))  # so that any error is this line's
        if plain(keepdims):
            return self.reshaped(result, [tensor.shape[at] if at in kept else 1 for at in axes])
        return result if kept else result.at(())

    def _combined(
        self, tensor: Tensor, dtype: np.dtype, combine: Callable[[Node, Node], Node], identity: Any
    ) -> Node:
        return folds.reduced(
            self.graph, tensor.shape, lambda index: [self.node(tensor.at(index), dtype)],
            lambda a, b: [combine(a[0], b[0])], [self.graph.constant(identity, dtype)],
        )[0]  # fmt: skip

    def _element_bounds(self, tensor: Tensor) -> Bounds:
        """For any index: one that is not known stands for all."""
        unknown = self.graph.node("leaf", INT32, detail=("any index", None))
        return self.bounds(tensor.at((unknown,) * len(tensor.shape)))

    def _as(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        return Tensor(tensor.shape, lambda index: self.cast(tensor.at(index), dtype))

    def _sum_dtype(self, tensor: Tensor) -> np.dtype:
        dtype = self.dtype_of(tensor)
        return dtype if dtype.kind == "f" else UINT64 if dtype.kind == "u" else INT64

    def _sum(self, tensor: Tensor, dtype: Any = None) -> Any:
        if dtype is not None:
            return self.cast(self._sum(self._as(tensor, np.dtype(dtype))), np.dtype(dtype))
        dtype = self._sum_dtype(tensor)
        if dtype.kind == "f":
            return self.scalar(self._combined(tensor, dtype, operator.add, 0), dtype)
        low, high = (math.prod(tensor.shape) * each for each in self._element_bounds(tensor))
        total = self._combined(tensor, narrowed(dtype, (low, high)), operator.add, 0)
        return self.scalar(total, dtype, False, (low, high) if holds(dtype, (low, high)) else None)

    def _prod(self, tensor: Tensor) -> Any:
        dtype = self._sum_dtype(tensor)
        return self.scalar(self._combined(tensor, dtype, operator.mul, 1), dtype)

    def _count_nonzero(self, tensor: Tensor) -> Any:
        return self._sum(self._as(tensor, BOOL))

    def _mean(self, tensor: Tensor, dtype: Any = None) -> Any:
        own = self.dtype_of(tensor)
        total = self._sum(tensor, FLOAT64 if dtype is None and own.itemsize == 8 else dtype)
        kind = float_for(self.kind(total)[0])
        mean = self.scalar(self.node(total, kind) / math.prod(tensor.shape), kind)
        return mean if dtype is None else self.cast(mean, np.dtype(dtype))

    def _squared_gaps(self, tensor: Tensor, mean: Any) -> Tensor:
        return Tensor(
            tensor.shape, lambda index: self.apply(np.square, self.apply(np.subtract, tensor.at(index), mean))
        )

    def _var(self, tensor: Tensor, ddof: Any = 0) -> Any:
        total = self.own_node(self._sum(self._squared_gaps(tensor, self._mean(tensor))))
        return self.scalar(total / max(math.prod(tensor.shape) - plain(ddof), 0), total.dtype)

    def _std(self, tensor: Tensor, ddof: Any = 0) -> Any:
        return self.apply(np.sqrt, self._var(tensor, ddof))

    def _any(self, tensor: Tensor) -> Any:
        return self.scalar(self._combined(tensor, BOOL, operator.or_, False), BOOL)

    def _all(self, tensor: Tensor) -> Any:
        return self.scalar(self._combined(tensor, BOOL, operator.and_, True), BOOL)

    def _both_extremes(self, tensor: Tensor, dtype: np.dtype) -> State:
        """In one loop, of which only what is used remains. A float's minimum drops NaN, so that comes with a
        sum of squares, which is NaN just where a term is."""
        ends = (-math.inf, math.inf) if dtype.kind == "f" else dtypes.integer_range(dtype)
        if tensor not in self._extremes:
            self._extremes[tensor] = folds.reduced(
                self.graph,
                tensor.shape,
                lambda index: [value := self.node(tensor.at(index), dtype), value, value * value],
                lambda a, b: [a[0].extreme("min", b[0]), a[1].extreme("max", b[1]), a[2] + b[2]],
                [self.graph.constant(start, dtype) for start in (ends[1], ends[0], 0)],
            )
        return self._extremes[tensor]

    @functools.cached_property
    def _extremes(self) -> dict[Tensor, State]:
        return {}

    def _extreme(self, tensor: Tensor, least: bool) -> Any:
        dtype = self.dtype_of(tensor)
        bounds = self._element_bounds(tensor) if dtype.kind in "iu" else None
        machine = narrowed(dtype, bounds) if bounds else dtype
        *ends, squares = self._both_extremes(tensor, UINT8 if dtype == BOOL else machine)
        found = squares.is_nan().where(squares, ends[not least])
        return self.scalar(found.astype(machine), dtype, False, bounds)

    _min, _max = functools.partialmethod(_extreme, least=True), functools.partialmethod(_extreme, least=False)

    def _ptp(self, tensor: Tensor) -> Any:
        return self.apply(np.subtract, self._max(tensor), self._min(tensor))

    def _without_nans(self, tensor: Tensor, values: Tensor, instead: float) -> Tensor:
        """The `values`, but `instead` where the tensor has a NaN."""

        def at(index: Index) -> Any:
            is_nan = self.own_node(tensor.at(index)).is_nan()
            return self.scalar(is_nan.where(instead, node := self.own_node(values.at(index))), node.dtype)

        return Tensor(tensor.shape, at) if self.dtype_of(tensor).kind == "f" else values

    def _number_count(self, tensor: Tensor) -> Node:
        count = self._sum(Tensor(tensor.shape, lambda index: self.apply(np.equal, *[tensor.at(index)] * 2)))
        return self.node(count, float_for(self.dtype_of(tensor)))

    def _nansum(self, tensor: Tensor) -> Any:
        return self._sum(self._without_nans(tensor, tensor, 0))

    def _nanmean(self, tensor: Tensor) -> Any:
        count = self._number_count(tensor)
        total = self.own_node(self._sum(self._without_nans(tensor, tensor, 0), count.dtype))
        return self.scalar(total / count, count.dtype)

    def _nanvar(self, tensor: Tensor, ddof: Any = 0) -> Any:
        squares = self._without_nans(tensor, self._squared_gaps(tensor, self._nanmean(tensor)), 0)
        count = self._number_count(tensor) - plain(ddof)
        return self.scalar(
            (count > 0).where(self.own_node(self._sum(squares)) / count, math.nan), count.dtype
        )

    def _nanstd(self, tensor: Tensor, ddof: Any = 0) -> Any:
        return self.apply(np.sqrt, self._nanvar(tensor, ddof))

    def _nan_extreme(self, tensor: Tensor, least: bool) -> Any:
        found = self._extreme(self._without_nans(tensor, tensor, math.inf if least else -math.inf), least)
        return (
            self.chosen(self._number_count(tensor) > 0, found, math.nan)
            if self.kind(found)[0].kind == "f"
            else found
        )

    _nanmin = functools.partialmethod(_nan_extreme, least=True)
    _nanmax = functools.partialmethod(_nan_extreme, least=False)

    def _place_of_extreme(self, tensor: Tensor, least: bool) -> Any:
        dtype = self.dtype_of(tensor)

        def step(state: State, index: Index) -> State:
            value, place = (
                self.node(tensor.at(index), dtype),
                folds.flat_index(self.graph, tensor.shape, index),
            )
            wins = selection.beats(value, state[0], least)
            return wins.where(value, state[0]), wins.where(place, state[1])

        first = self.node(tensor.at((self.zero,) * len(tensor.shape)), dtype)
        _, place = folds.scanned(self.graph, tensor.shape, (first, self.zero), step)
        return self.scalar(place, INT64, False, (0, math.prod(tensor.shape) - 1))

    _argmin = functools.partialmethod(_place_of_extreme, least=True)
    _argmax = functools.partialmethod(_place_of_extreme, least=False)

    def _median(self, tensor: Tensor) -> Any:
        size, own = math.prod(tensor.shape), self.dtype_of(tensor)
        dtype, kind = UINT8 if own == BOOL else own, float_for(own)

        def fold(start: State, step: Callable[..., Any]) -> Any:
            def visit(state: State, index: Index) -> State:
                return step(state, self.node(tensor.at(index), dtype), self.true)

            return folds.scanned(self.graph, tensor.shape, start, visit)

        if size <= folds.MOST_UNROLLED:
            keys = selection.in_order(fold([], lambda found, value, _: [*found, selection.to_key(value)]))
            low, high = (selection.from_key(keys[at], dtype) for at in ((size - 1) // 2, size // 2))
        else:
            low, high = selection.bisected(self.graph, fold, dtype, self.zero + (size - 1) // 2)
        middle = low.astype(kind) if size % 2 else (low.astype(kind) + high.astype(kind)) * 0.5
        (has_nan,) = fold([~self.true], lambda state, value, _: [state[0] | value.is_nan()])
        return self.scalar(has_nan.where(math.nan, middle), kind)
