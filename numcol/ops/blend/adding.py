"""Adds patches to a canvas, as plain loops. Each pixel gathers its windows in row-major order, so no two
threads write the same memory, and the result does not depend on their number."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import span
from numcol.core.patch_dim import PatchDim, depth, ended_before, start_of, started_before
from numcol.jit.arguments import View
from numcol.jit.arithmetic import working
from numcol.jit.primitives import inlined, rename
from numcol.ops.algorithm import Array, LoopNest
from numcol.ops.blend.plan import (
    CHOSEN,
    FACTORS,
    FIRST_NUMBER,
    PLAIN,
    SLOT,
    SLOTS,
    BlendPlan,
    Piece,
    Span,
    weight_dtype,
)
from numcol.ops.program import IMAGE, RESULT, WEIGHT

_MOST_LANES = 1 << 19  # enough to fill any GPU
_SECTOR_BYTES = 32  # that a GPU's memory moves at once


class Axis(NamedTuple):
    dim: PatchDim
    span: Span
    factors: View  # by window and tap


class Pixel(NamedTuple):
    """Along one axis, with the windows that span it."""

    at: int
    low: int
    high: int


class Channels(NamedTuple):
    groups: int
    channels: int
    parts: int
    ways: int  # so many threads share a pixel's channels


class Call(NamedTuple):
    piece: Piece
    slots: View
    plain: Channels
    overwrites: int


Axes = tuple[Axis, ...]
Pixels = tuple[Pixel, ...]


@inlined()
def count_pixels(axes: Axes) -> int:
    if len(axes) == 0:
        return 1
    return axes[0].span.pixels * count_pixels(axes[1:])


@inlined()
def locate(flat: int, axes: Axes) -> Pixels:
    if len(axes) == 0:
        return ()
    dim, box = axes[-1].dim, axes[-1].span
    rest = flat // box.pixels
    at = box.low + flat - rest * box.pixels
    return locate(rest, axes[:-1]) + (Pixel(at, ended_before(dim, at), started_before(dim, at + 1)),)  # noqa: RUF005


@register_jitable
def tap_on(pixel: int, dim: PatchDim, window: int) -> int:
    """Of a window that spans the pixel, or -1 if that lies between its taps."""
    offset = pixel - start_of(dim, window)
    if dim.dilation == 1:
        return offset
    return -1 if offset % dim.dilation else offset // dim.dilation


@inlined()
def share_of(pixel: Pixels, axes: Axes, chosen: View, weights: View, zero: Any) -> Any:
    """The sum of the weights on a pixel."""
    if len(axes) == 0:
        return weights[()] if chosen[()] == 0 else zero
    total = zero
    for window in range(pixel[0].low, pixel[0].high):
        tap = tap_on(pixel[0].at, axes[0].dim, window)
        if tap >= 0:
            inner = share_of(pixel[1:], axes[1:], chosen[window, ...], weights[tap, ...], zero)
            total += axes[0].factors[window, tap] * inner
    return total


@inlined()
def nearest_to(pixel: Pixels, axes: Axes, chosen: View, rank: int) -> tuple[int, int]:
    """The squared distance to the nearest centre, in half pixels, and that window's row-major rank; or -1."""
    if len(axes) == 0:
        return 0, rank if chosen[()] == 0 else -1
    dim, least, best = axes[0].dim, 0, -1
    for window in range(pixel[0].low, pixel[0].high):
        tap = tap_on(pixel[0].at, dim, window)
        if tap >= 0:
            distance, found = nearest_to(
                pixel[1:], axes[1:], chosen[window, ...], rank * dim.windows + window
            )
            distance += (2 * tap * dim.dilation - span(dim.kernel, dim.dilation) + 1) ** 2
            if found >= 0 and (best < 0 or distance < least):
                least, best = distance, found
    return least, best


@functools.cache
def combiner(reduce: str, number: np.dtype) -> Callable[[Any, Any, Any], Any]:
    """From what a pixel holds, a patch's value and its weight, to what it holds next."""
    kind, largest = number.type, np.finfo(number).max if reduce == "sum" else 0

    def total(old: Any, value: Any, weight: Any) -> Any:
        """Rounded weights may add up to more than one, which must not make an infinity of finite numbers."""
        new = old + weight * kind(value) if weight != 0 else old
        if abs(new) > largest and abs(old) <= largest and abs(kind(value)) <= largest:
            return largest if new > 0 else -largest
        return new

    def least(old: Any, value: Any, weight: Any) -> Any:
        return value if value < old or value != value else old

    def greatest(old: Any, value: Any, weight: Any) -> Any:
        return value if value > old or value != value else old

    def copy(old: Any, value: Any, weight: Any) -> Any:
        return value

    return inlined(reduce, number)({"sum": total, "min": least, "max": greatest}.get(reduce, copy))


@functools.cache
def _body(reduce: str, number: np.dtype, normalises: bool) -> Callable[..., None]:
    combine, zero, one = combiner(reduce, number), number.type(0), weight_dtype(reduce, number).type(1)
    sums, picks, copies = reduce == "sum", reduce == "nearest", reduce in ("copy", "nearest")
    constants = reduce, number, normalises

    @inlined(*constants)
    def held(canvas: View, channel: int, value: Any, fresh: bool) -> Any:
        if copies or fresh:
            return zero if sums else value
        return canvas[channel]

    @inlined(*constants)
    def add_channels(patch: View, canvas: View, plain: Channels, way: int, weight: Any, fresh: bool) -> None:
        """Four at a time, so that a GPU has their loads in flight together."""
        a, step = way, plain.ways
        while a + 3 * step < plain.channels:
            b, c, d = a + step, a + 2 * step, a + 3 * step
            p, q, r, s = patch[a], patch[b], patch[c], patch[d]
            w, x = held(canvas, a, p, fresh), held(canvas, b, q, fresh)
            y, z = held(canvas, c, r, fresh), held(canvas, d, s, fresh)
            canvas[a], canvas[b] = combine(w, p, weight), combine(x, q, weight)
            canvas[c], canvas[d] = combine(y, r, weight), combine(z, s, weight)
            a = d + step
        while a < plain.channels:
            p = patch[a]
            canvas[a] = combine(held(canvas, a, p, fresh), p, weight)
            a += step

    @inlined(*constants)
    def add_windows(
        pixel: Pixels, axes: Axes, patches: View, weights: View, canvas: View, call: Call,
        state: tuple[int, int, bool, Any], wanted: tuple[int, int, Any],
    ) -> None:  # fmt: skip
        slot, rank, fresh, factor = state
        way, best, share = wanted
        if len(axes) == 0:
            slot = call.slots[slot] if call.piece.masked else slot
            if call.piece.first <= slot < call.piece.stop and (not picks or rank == best):
                weight = factor * weights[()] if sums else one
                weight = weight / share if normalises else weight
                for group in range(call.plain.groups):
                    for part in range(call.plain.parts):
                        patch = patches[slot - call.piece.origin, group, part, ...]
                        add_channels(patch, canvas[group, part, ...], call.plain, way, weight, fresh)
            return
        dim, box, (at, low, high) = axes[0].dim, axes[0].span, pixel[0]
        for window in range(max(low, box.window), min(high, box.window + box.windows)):
            tap = tap_on(at, dim, window)
            if tap >= 0:
                inner = (
                    slot * box.windows + window - box.window,
                    rank * dim.windows + window,
                    fresh and window == low,
                    factor * axes[0].factors[window, tap] if sums else one,
                )
                views = patches[tap, ...], weights[tap, ...], canvas[at - box.corner, ...]
                add_windows(pixel[1:], axes[1:], views[0], views[1], views[2], call, inner, wanted)

    def blend(
        index: tuple[int], lanes: int, axes: Axes, patches: View, weights: View, canvas: View, chosen: View,
        call: Call,
    ) -> None:  # fmt: skip
        ways = call.plain.ways
        for task in range(index[0], count_pixels(axes) * ways, lanes):
            flat = task if ways == 1 else task // ways
            pixel = locate(flat, axes)
            best = nearest_to(pixel, axes, chosen, 0)[1] if picks else 0
            share = share_of(pixel, axes, chosen, weights, one - one) if normalises else one
            wanted = task - flat * ways, best, share if share != 0 else one
            add_windows(
                pixel, axes, patches, weights, canvas, call, (0, 0, call.overwrites != 0, one), wanted
            )

    return rename(blend, *constants)


def _arranged(slot: int, array: Any, order: list[int]) -> Array:
    return Array(slot, [array.shape[at] for at in order], [array.strides[at] for at in order], array.dtype)


def algorithm(plan: BlendPlan) -> list[LoopNest]:
    dims, real, rank = plan.dims, weight_dtype(plan.reduce, plan.canvas.dtype), len(plan.dims)
    numbers = (Array(slot, (), (), dtypes.INT64, literal=True) for slot in itertools.count(FIRST_NUMBER))
    piece = Piece._make(itertools.islice(numbers, len(Piece._fields)))
    axes = tuple(
        Axis(
            dim,
            Span._make(itertools.islice(numbers, len(Span._fields))),
            Array(FACTORS, (dim.windows, dim.kernel), factor[1:], real, factor.start),  # type: ignore[arg-type]
        )
        for dim, factor in zip(dims, plan.factors, strict=True)
    )
    # The loops over the windows take their axes off first. A patch has one tap along N.
    taps = _arranged(IMAGE, plan.patches, [*range(PLAIN + 1, PLAIN + rank), PLAIN, 0, 2, 1])
    patches = taps._replace(shape=(1, *taps.shape), strides=(0, *taps.strides))
    canvas = _arranged(RESULT, plan.canvas, [*range(PLAIN, PLAIN + rank), 0, 2, 1])
    weights = Array(WEIGHT, [dim.kernel for dim in dims], (0, *(plan.weights or [0] * (rank - 1))), real)
    counts = [dim.windows for dim in dims]
    steps = contiguous_strides(counts[1:], SLOT.itemsize * plan.has_chosen)
    chosen, slots = Array(CHOSEN, counts, (0, *steps), SLOT), Array(SLOTS, [math.prod(counts)], [4], SLOT)

    groups, channels, parts = plan.canvas.shape[:PLAIN]
    near = abs(plan.canvas.strides[1]) < abs(plan.canvas.strides[-1])
    ways = max(1, min(channels, _SECTOR_BYTES // plan.canvas.dtype.itemsize)) if near and channels > 4 else 1
    call = Call(piece, slots, Channels(groups, channels, parts, ways), int(plan.overwrites))  # type: ignore[arg-type]
    entries = math.prod(plan.patches.shape[PLAIN:])
    lanes = min(ways * min(entries, math.prod(plan.canvas.shape[PLAIN:])), _MOST_LANES)
    arguments = lanes, axes, patches, weights, canvas, chosen, call
    work = entries * (groups * channels * parts + math.prod(map(depth, dims)))
    body = _body(plan.reduce, working(plan.canvas.dtype), plan.normalises)
    return [LoopNest(body, (lanes,), arguments, work)]
