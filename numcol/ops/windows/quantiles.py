"""A window's quantile as a graph: by a sorting network for few taps, and by bisection for many."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numcol.core import dtypes
from numcol.jit.graph import folds, selection
from numcol.jit.graph.folds import Index, State
from numcol.jit.graph.nodes import BOOL, INT32, Node
from numcol.ops.windows.plan import Window

MOST_IN_NETWORK = 128  # taps, on the CPU: a larger network takes seconds to compile
MOST_FULLY_SORTED = 49  # taps, where the rank differs between windows


def _has_nan(statistic: Any, window: Window, unrolled: bool) -> Node:
    false, footprint = window.graph.constant(False, BOOL), statistic.footprint

    def is_nan(index: Index) -> Node:
        (value,), counts = statistic.tap(window, index)
        return value.is_nan() & counts

    if statistic.skipna or statistic.number.kind != "f":
        return false
    if unrolled and statistic.taps > folds.MOST_UNROLLED:
        return functools.reduce(operator.or_, map(is_nan, footprint.indices(window)))
    return footprint.reduced(window, lambda index: [is_nan(index)], lambda a, b: [a[0] | b[0]], [false])[0]


def _keys(statistic: Any, window: Window) -> list[Node]:
    """Those of taps that do not count sort last. Vectors sort floats as they are: a NaN is seen to apart."""
    taps = [statistic.tap(window, index) for index in statistic.footprint.indices(window)]
    if window.graph.for_vectors and statistic.number.kind == "f":
        return [counts.where(value, math.inf) for (value,), counts in taps]
    kind = selection.key_dtype(statistic.number)
    last, kind = dtypes.integer_range(kind)[1], kind if kind.itemsize >= window.least_itemsize else INT32
    return [counts.where(selection.to_key(value).astype(kind), last) for (value,), counts in taps]


def _between(statistic: Any, window: Window, low: Node, high: Node) -> Node:
    low, high = (selection.from_key(key, statistic.number) for key in (low, high))
    return statistic.between(low, high, statistic.taps_counted(window), _has_nan(statistic, window, True))


def _by_shared_network(statistic: Any, windows: Sequence[Window]) -> list[Node]:
    keys = [_keys(statistic, window) for window in windows]
    rank, fraction = (each.known for each in statistic.rank(statistic.taps_counted(windows[0])))
    if len(set(keys[0])) < statistic.taps:  # some taps are one and the same
        found = [selection.in_order(each)[rank : rank + 2] for each in keys]
    else:
        found = selection.ranked(keys, range(rank, rank + 1 + bool(fraction)))
    return [
        _between(statistic, window, each[0], each[-1]) for window, each in zip(windows, found, strict=True)
    ]


def _by_sorting(statistic: Any, window: Window) -> Node:
    rank, keys = (
        statistic.rank(statistic.taps_counted(window))[0],
        selection.in_order(_keys(statistic, window)),
    )
    low = high = keys[0]
    for place, key in enumerate(keys[1:], 1):
        low, high = (rank >= place).where(key, low), (rank >= place - 1).where(key, high)
    return _between(statistic, window, low, high)


def _by_bisection(statistic: Any, window: Window) -> Node:
    def fold(start: State, step: Callable[..., State]) -> Any:
        def with_tap(state: State, index: Index) -> State:
            (value,), counts = statistic.tap(window, index)
            return step(state, value, counts)

        return statistic.footprint.scanned(window, start, with_tap)

    count = statistic.taps_counted(window)
    low, high = selection.bisected(window.graph, fold, statistic.number, statistic.rank(count)[0])
    return statistic.between(low, high, count, _has_nan(statistic, window, False))


def bits_of(statistic: Any, windows: Sequence[Window]) -> list[Node]:
    """Of a `Statistic`'s result in each of some windows in a row."""
    most = MOST_IN_NETWORK if windows[0].graph.for_vectors else folds.MOST_UNROLLED
    if not statistic.counted and 0 < statistic.taps <= most:
        return _by_shared_network(statistic, windows)
    way = _by_sorting if 0 < statistic.taps <= MOST_FULLY_SORTED else _by_bisection
    return [way(statistic, window) for window in windows]
