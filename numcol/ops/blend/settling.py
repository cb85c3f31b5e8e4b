"""From a canvas's sums to the result's elements, as plain loops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import register_jitable

from numcol.core import dtypes
from numcol.core.axes import LoopDim
from numcol.jit.arguments import View
from numcol.jit.arithmetic import working
from numcol.jit.primitives import inlined, rename
from numcol.jit.scalars import Conversion
from numcol.ops.algorithm import Array, LoopNest, in_threes
from numcol.ops.blend.plan import SettlePlan
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT

_ENOUGH_THREADS = 1 << 17


def _mean_of_floats(dtype: np.dtype) -> Callable[..., Any]:
    largest = np.finfo(dtype).max

    def mean(total: Any, share: Any, low: Any, terms: int) -> Any:
        """Rounding must not carry the mean of the largest numbers past them."""
        return min(max(total / share, -largest), largest) if abs(total) <= largest else total / share

    return mean


@register_jitable
def _nearest(number: float) -> float:
    """`numpy.rint`, which a GPU's compiler lacks. Large floats are whole already."""
    return float(round(number)) if abs(number) < 2.0**52 else number


def _mean_of_long_integers(dtype: np.dtype) -> Callable[..., Any]:
    """float64 lacks their last digits. Those come from `low`, the sum of their low 32 bits.

    The two means agree modulo 2**32 unless the terms are far apart. So the second corrects the first, but by
    no more than that can have erred.
    """
    kind, start, stop = dtype.type, float(np.iinfo(dtype).min), float(np.iinfo(dtype).max + 1)
    last = float(np.nextafter(stop, 0))

    def whole(total: Any, share: Any, low: Any, terms: int) -> Any:
        mean = _nearest(total / share)
        near = min(max(mean, start), last)
        apart = np.int64(_nearest(low / share)) - (np.int64(kind(near)) & 0xFFFFFFFF)
        gap = np.float64(((apart + 0x80000000) & 0xFFFFFFFF) - 0x80000000)
        gap = gap if abs(gap) <= (2 * terms + 8) * 2.0**-52 * abs(near) else mean - near
        return kind(near) + kind(np.int64(min(max(gap, start - near), stop - near - 1)))

    return whole


def _as_it_is(total: Any, share: Any, low: Any, terms: int) -> Any:
    return total


@functools.cache
def _body(number: np.dtype, divides: bool, has_shares: bool, is_long: bool, size: int) -> Callable[..., None]:
    """`number` is the dtype of what is rounded to the result, whose elements have `size` bytes."""
    constants = number, divides, has_shares, is_long, size
    made = _mean_of_long_integers(number) if is_long else _mean_of_floats(number) if divides else _as_it_is
    mean = inlined(*constants)(made) if divides else inlined()(made)

    def settle(
        index: tuple[int, ...], turns: int, source: View, result: View, bits: View, outer: View, inner: View,
        lows: View, fill: Any, terms: int,
    ) -> None:  # fmt: skip
        for turn in range(turns):
            share = outer[index, turn] * inner[index, turn] if has_shares else 1
            if share == 0:
                bits[index, turn] = fill
            else:
                low = lows[index, turn] if is_long else 0
                result[index, turn] = mean(source[index, turn], share, low, terms)

    return rename(settle, *constants)


def algorithm(plan: SettlePlan) -> list[LoopNest]:
    """A thread finds its place once, and then runs the outermost loop, if that leaves enough threads."""
    unit, loops = LoopDim(1, (0, 0, 0, 0)), list(plan.loops[::-1])
    own = loops.pop(0) if math.prod(loop.extent for loop in loops[1:]) >= _ENOUGH_THREADS else unit
    shape, steps = zip(*in_threes(loops, unit), own, strict=True)
    strides = list(zip(*steps, strict=True))
    number = (dtypes.INT64 if plan.signed else dtypes.UINT64) if plan.long_terms else working(plan.source)
    source = Array(IMAGE, shape, strides[0], plan.source)
    result = Array(RESULT, shape, strides[1], plan.result, conversion=Conversion(plan.result, number))
    bits = Array(RESULT, shape, strides[1], np.dtype(f"u{plan.result.itemsize}"))
    outer = inner = lows = source
    if plan.shares is not None:
        outer, inner = (
            Array(slot, shape, strides[at], plan.shares) for at, slot in ((2, WEIGHT), (3, FIRST_OPERAND))
        )
    if plan.long_terms:
        lows = source._replace(slot=FIRST_OPERAND + 1)
    fill = np.frombuffer(plan.fill or bytes(bits.dtype.itemsize), bits.dtype)[0]
    body = _body(number, plan.divides, plan.shares is not None, bool(plan.long_terms), plan.result.itemsize)
    arguments = own.extent, source, result, bits, outer, inner, lows, fill, plan.long_terms
    return [LoopNest(body, shape[:-1], arguments, math.prod(shape))]
