"""Order statistics without branches: sorting networks for few values, and bisection for many."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.jit.graph.functions import signed_bits
from numcol.jit.graph.nodes import BOOL, INT32, UINT8, Graph, Node

# fold(start, step) sets `state = step(state, value, counts)` for each value, and returns the last state.
Fold = Callable[[Sequence[Node], Callable[[list[Node], Node, Node], Sequence[Node]]], list[Node]]


def key_dtype(dtype: np.dtype) -> np.dtype:
    return signed_bits(dtype) if dtype.kind == "f" else UINT8 if dtype == BOOL else dtype


def _turn(dtype: np.dtype, nan_first: bool) -> int:
    """Adding this wraps the NaNs of one sign round to those of the other."""
    return (2 ** int(np.finfo(dtype).nmant) - 1) * (1 if nan_first else -1)


def _flipped(bits: Node) -> Node:
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & np.iinfo(bits.dtype).max)


def to_key(number: Node, nan_first: bool = False) -> Node:
    """An integer that sorts like the number, with NaNs at one end. A float's own minimum would drop them."""
    if not number.is_float:
        return number.astype(key_dtype(number.dtype))
    return _flipped(number.view(key_dtype(number.dtype))) + _turn(number.dtype, nan_first)


def from_key(key: Node, dtype: np.dtype, nan_first: bool = False) -> Node:
    if key.is_float:
        return key
    key = key.astype(key_dtype(dtype))
    return _flipped(key - _turn(dtype, nan_first)).view(dtype) if dtype.kind == "f" else key


def merged(first: list[Node], second: list[Node]) -> list[Node]:
    """Batcher's odd-even merge of two sorted lists, of any lengths."""
    if not (first and second):
        return first + second
    if len(first) == len(second) == 1:
        return [first[0].minimum(second[0]), first[0].maximum(second[0])]
    (least, *evens), odds = merged(first[::2], second[::2]), merged(first[1::2], second[1::2])
    result = [least]
    for odd, even in zip(odds, evens, strict=False):
        result += odd.minimum(even), odd.maximum(even)
    return result + evens[len(odds) :] + odds[len(evens) :]


def _merged_all(lists: list[list[Node]]) -> list[Node]:
    half = len(lists) // 2
    return merged(_merged_all(lists[:half]), _merged_all(lists[half:])) if half else lists[0] if lists else []


def in_order(keys: Sequence[Node]) -> list[Node]:
    return _merged_all([[key] for key in keys])


def ranked(windows: Sequence[Sequence[Node]], ranks: range) -> list[list[Node]]:
    """The keys of those ranks in each of some windows, which are of one size and lie in a row.

    What neighbours have in common is sorted once, and cut down to the keys that may still have such a rank.
    Each half of them then merges in what it has in common besides (Adams, 2021).
    """
    owners: dict[Node, list[int]] = {}
    for index, keys in enumerate(windows):
        for key in keys:
            owners.setdefault(key, []).append(index)
    classes: dict[tuple[int, ...], list[Node]] = {}
    for key, indices in owners.items():
        classes.setdefault(tuple(indices), []).append(key)

    def narrow(group: range, kept: list[Node], below: int, unseen: int, rest: list[Any]) -> list[list[Node]]:
        common = [each for each in rest if set(group) <= set(each)]
        kept = merged(kept, _merged_all([in_order(classes[each]) for each in common]))
        unseen -= sum(len(classes[each]) for each in common)
        start = max(0, ranks.start - below - unseen)
        kept = kept[start : ranks.stop - below]
        if len(group) == 1:
            return [kept]
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        rest = [each for each in rest if each not in common]
        return [found for half in halves for found in narrow(half, kept, below + start, unseen, rest)]

    return narrow(range(len(windows)), [], 0, len(windows[0]), list(classes))


def bisected(graph: Graph, fold: Fold, dtype: np.dtype, rank: Node) -> tuple[Node, Node]:
    """The values of a rank and of the next, among those that count and are not NaN. `dtype` is no bool.

    It settles one bit of the key in each pass over the values.
    """
    keys, zero = key_dtype(dtype), graph.constant(0, INT32)
    least, most = dtypes.integer_range(keys)
    top = to_key(graph.constant(math.inf if dtype.kind == "f" else most, dtype))

    def settle(turn: Node, state: list[Node]) -> list[Node]:
        key = state[0] + (top.like(1) << (8 * keys.itemsize - 1 - turn).astype(keys))
        guess = from_key(key, dtype)
        (below,) = fold(
            [zero], lambda total, value, counts: [total[0] + ((value < guess) & counts).astype(INT32)]
        )
        return [((below <= rank) & (key <= top)).where(key, state[0])]

    low = from_key(graph.fold(zero + 8 * keys.itemsize, [top.like(least)], settle)[0], dtype)

    def above(state: list[Node], value: Node, counts: Node) -> list[Node]:
        nearer = ((value > low) & counts).where(value.minimum(state[1]), state[1])
        return [state[0] + ((value <= low) & counts).astype(INT32), nearer]

    up_to, following = fold([zero, from_key(top, dtype)], above)
    return low, (up_to > rank + 1).where(low, following)


def interpolated(low: Node, high: Node, fraction: Node, is_median: bool) -> Node:
    """NumPy's value between two ranks. Integers give a float64, or for 8 and 16 bits a median of float32."""
    narrow = low.dtype.itemsize <= 2 and is_median
    kind = low.dtype if low.is_float else dtypes.FLOAT32 if narrow else dtypes.FLOAT64
    low, high, share = low.astype(kind), high.astype(kind), fraction.astype(kind)
    if is_median:
        between = (low + high) * 0.5
    else:
        gap, rest = high - low, (1 - fraction).astype(kind)
        between = (fraction < 0.5).where(low + gap * share, high - gap * rest)
        between = (abs(gap) < math.inf).where(between, low * rest + high * share)
    return (fraction.equals(0) | low.equals(high)).where(low, between)


def beats(value: Node, best: Node, least: bool) -> Node:
    """As in `argmin` and `argmax`: of equals the first stays, and so does the first NaN."""
    return ~(value >= best if least else value <= best) & ~best.is_nan()
