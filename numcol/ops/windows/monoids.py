"""The reductions that can be put together from parts of a window, in any grouping.

A *state* sums up some taps: their count, and then the monoid's fields. No float is ever subtracted from one,
so a NaN or a huge value leaves no trace outside its own windows.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.jit.graph import selection
from numcol.jit.graph.folds import State
from numcol.jit.graph.nodes import BOOL, INT32, Graph, Node, bits_dtype

_EXACT_QUOTIENTS = 2**22  # a float32 quotient of integers under this still rounds to the right integer


def _narrowest(low: int, high: int, least_itemsize: int) -> np.dtype:
    kinds = map(np.dtype, ("u2", "i2", "i4", "i8"))
    ranges = {kind: dtypes.integer_range(kind) for kind in kinds if kind.itemsize >= least_itemsize}
    fitting = (kind for kind, (least, most) in ranges.items() if least <= low and high <= most)
    return next(fitting, dtypes.INT64 if low else dtypes.UINT64)


class Monoid:
    fields: Sequence[np.dtype]
    neutral: Any = 0
    idempotent = False  # whether a tap may be taken twice
    is_exact_sum = False  # so that subtracting a tap again leaves no trace of it

    def identity(self, graph: Graph) -> State:
        return graph.constant(0, INT32), *(graph.constant(self.neutral, dtype) for dtype in self.fields)

    def lift(self, parts: Sequence[Node], counts: Node) -> State:
        """The state of one tap, from its real and any imaginary part."""
        own = parts[0].graph.constant(1, INT32), *self._fields_of(parts)
        return [counts.where(*pair) for pair in zip(own, self.identity(counts.graph), strict=True)]

    def _fields_of(self, parts: Sequence[Node]) -> State:
        raise NotImplementedError

    def combine(self, first: State, second: State) -> State:
        return [a + b for a, b in zip(first, second, strict=True)]

    def bits(self, state: State, result: np.dtype) -> Node:
        raise NotImplementedError


class Sum(Monoid):
    """Or a mean. Integers are summed exactly, in as few bits as will do."""

    def __init__(self, statistic: Any, floats: np.dtype, least_itemsize: int) -> None:
        self.statistic, source = statistic, statistic.source
        self.largest = 0  # of an exact sum
        if dtypes.is_float(source):
            self.fields = [floats]
        elif source.itemsize == 8 and (statistic.name == "mean" or dtypes.is_float(statistic.result)):
            self.fields = [FLOAT64]
        else:
            low, high = (statistic.taps * each for each in dtypes.integer_range(source))
            self.fields, self.largest = [_narrowest(low, high, least_itemsize)], max(-low, high)
            self.is_exact_sum = True

    def _fields_of(self, parts: Sequence[Node]) -> State:
        return [parts[self.statistic.part].astype(self.fields[0])]

    def bits(self, state: State, result: np.dtype) -> Node:
        (count, total), statistic = state, self.statistic
        if statistic.name == "sum":
            return total.encoded(result)
        if total.is_float:
            return (total / count.astype(total.dtype)).encoded(result)
        kind: Any = FLOAT32 if self.largest < _EXACT_QUOTIENTS and result != FLOAT64 else FLOAT64
        total, count = total.astype(kind), count.astype(kind)
        is_narrower = result.kind in "iu" and result.itemsize < kind.itemsize  # than the float's mantissa
        if not is_narrower or not np.can_cast(statistic.source, result):
            return (total / count).encoded(result)
        # A mean cannot leave the image's range, and with an odd count it is never halfway between integers.
        mean = total * (1 / count) if statistic.taps % 2 and not statistic.counted else total / count
        return (mean + 1.5 * 2.0 ** np.finfo(kind).nmant).view(bits_dtype(kind)).astype(bits_dtype(result))


class Extreme(Monoid):
    idempotent = True

    def __init__(self, statistic: Any, least_itemsize: int) -> None:
        self.least, self.number = statistic.name == "min", statistic.number
        keys = selection.key_dtype(self.number)
        self.fields = [keys if keys.itemsize >= least_itemsize else INT32]
        self.neutral = dtypes.integer_range(keys)[self.least]

    def _fields_of(self, parts: Sequence[Node]) -> State:
        return [selection.to_key(parts[0], self.least).astype(self.fields[0])]

    def combine(self, first: State, second: State) -> State:
        return first[0] + second[0], (Node.minimum if self.least else Node.maximum)(first[1], second[1])

    def bits(self, state: State, result: np.dtype) -> Node:
        return selection.from_key(state[1], self.number, self.least).encoded(result)


class FloatExtreme(Monoid):
    """For a vector's registers, where a flag for NaN costs less than keys do."""

    def __init__(self, statistic: Any) -> None:
        self.least, self.fields = statistic.name == "min", [statistic.number, BOOL]

    def identity(self, graph: Graph) -> State:
        return [*map(graph.constant, (0, np.inf if self.least else -np.inf, False), (INT32, *self.fields))]

    def _fields_of(self, parts: Sequence[Node]) -> State:
        return parts[0], parts[0].is_nan()

    def combine(self, first: State, second: State) -> State:
        best = (Node.minimum if self.least else Node.maximum)(first[1], second[1])
        return first[0] + second[0], best, first[2] | second[2]

    def bits(self, state: State, result: np.dtype) -> Node:
        return state[2].where(np.nan, state[1]).encoded(result)


class Winner(Monoid):
    """Where a minimum or maximum lies: the largest key, and its tap's number. Numbers may wrap round, since
    only their differences tell. A tap's parts are its value and that number."""

    idempotent = True

    def __init__(self, statistic: Any) -> None:
        keys = selection.key_dtype(statistic.number)
        self.statistic, self.fields = statistic, [keys if keys.itemsize >= 4 else INT32, INT32]
        self.nan = dtypes.integer_range(self.fields[0])[1]

    def _fields_of(self, parts: Sequence[Node]) -> State:
        value, number = parts
        if self.statistic.name == "min":
            value = 0.0 - value if value.is_float else ~value
        key = selection.to_key(value + 0.0 if value.is_float else value)  # so that -0.0 equals 0.0
        return value.is_nan().where(self.nan, key.astype(self.fields[0])), number

    def combine(self, first: State, second: State) -> State:
        backwards = first[1].equals(self.nan) & (
            self.statistic.last_nan and self.statistic.number.kind == "f"
        )
        ties = first[1].equals(second[1]) & ((second[2] - first[2] < 0) ^ backwards)
        wins = (second[0] > 0) & (first[0].equals(0) | (second[1] > first[1]) | ties)
        return first[0] + second[0], wins.where(second[1], first[1]), wins.where(second[2], first[2])


class _Spread(Monoid):
    def __init__(self, statistic: Any) -> None:
        self.statistic = statistic

    def _bits_of(self, squares: Node, divisor: Node, count: Node, result: np.dtype) -> Node:
        """`squares / divisor` is the sum of the squared deviations."""
        freedom = count.astype(squares.dtype) - self.statistic.ddof
        if self.statistic.ddof:  # NumPy's `var` divides by zero here, and its `nanvar` gives NaN
            freedom = (freedom > 0).where(freedom, np.nan if self.statistic.skipna else 0)
        variance = squares * (1 / (divisor * freedom))
        return (variance.call("sqrt") if self.statistic.name == "std" else variance).encoded(result)


class PowerSums(_Spread):
    """The variance of integers of up to 16 bits, from exact sums of them and of their squares."""

    MOST_TAPS, is_exact_sum = 2**20, True

    def __init__(self, statistic: Any) -> None:
        super().__init__(statistic)
        self.largest = max(map(abs, dtypes.integer_range(statistic.source))) * statistic.taps
        self.fields = [INT32 if self.largest**2 // max(statistic.taps, 1) < 2**31 else FLOAT64] * 2

    def _fields_of(self, parts: Sequence[Node]) -> State:
        number = parts[0].astype(self.fields[0])
        return number, number * number

    def bits(self, state: State, result: np.dtype) -> Node:
        narrow = self.largest**2 < 2**31
        count, total, squares = state if narrow else (each.astype(FLOAT64) for each in state)
        if self.largest**2 >= 2**53:  # the products would round, but not once a whole number is taken off
            middle = (total / count).call("rint")
            total, squares = total - count * middle, squares - middle * (total + (total - count * middle))
        kind = FLOAT32 if narrow and result == FLOAT32 else FLOAT64
        return self._bits_of(
            (count * squares - total * total).astype(kind), count.astype(kind), count, result
        )


class Moments(_Spread):
    """The variance by Chan's pairwise update, which is never negative.

    For each part it keeps one tap as an *anchor*, and the mean less that: so a huge offset costs no digits.
    """

    def __init__(self, statistic: Any, floats: np.dtype) -> None:
        super().__init__(statistic)
        self.fields = [floats] * (1 + 2 * statistic.parts)

    def _fields_of(self, parts: Sequence[Node]) -> State:
        zero = parts[0].graph.constant(0, self.fields[0])
        return zero, *(field for part in parts for field in (part.astype(zero.dtype), zero))

    def combine(self, first: State, second: State) -> State:
        has_first, has_both = first[0] > 0, (first[0] > 0) & (second[0] > 0)
        count, squares, fields = first[0] + second[0], first[1] + second[1], list[Node]()
        share = second[0].astype(squares.dtype) / count.maximum(1).astype(squares.dtype)
        for (anchor, mean), (other, its_mean) in zip(_pairs(first), _pairs(second), strict=True):
            gap = has_both.where((other - anchor) + (its_mean - mean), 0)
            squares += gap * gap * (share * first[0].astype(squares.dtype))
            fields += has_first.where(anchor, other), has_first.where(mean + gap * share, its_mean)
        return count, squares, *fields

    def bits(self, state: State, result: np.dtype) -> Node:
        squares = state[1]
        for anchor, mean in _pairs(state):
            squares += (anchor + mean) * 0  # NaN where a tap is infinite, as in NumPy
        return self._bits_of(squares, squares.like(1), state[0], result)


def _pairs(state: State) -> Any:
    return zip(state[2::2], state[3::2], strict=True)
