"""Every index formula, as plain functions that run in Python, njit, CUDA and the simulator.

Along one axis, tap t of window w reads the *place* ``w * stride + t * dilation``, counted from the start of
the padding. A *position* is a place less the padding before, so the image's own pixels are the positions
0 to size - 1. Divisors are always positive.
"""

from typing import NamedTuple

from numba.extending import register_jitable

CONSTANT, EDGE, REFLECT, SYMMETRIC, WRAP = range(5)
BORDERS = {"constant": CONSTANT, "edge": EDGE, "reflect": REFLECT, "symmetric": SYMMETRIC, "wrap": WRAP}


@register_jitable
def bezout(a: int, b: int) -> tuple[int, int, int]:
    """(g, p, q) with a*p + b*q == g == gcd(a, b), by Euclid's extended algorithm."""
    p, q, next_p, next_q = 1, 0, 0, 1
    while b != 0:
        times = a // b
        a, b = b, a - times * b
        p, next_p = next_p, p - times * next_p
        q, next_q = next_q, q - times * next_q
    return (a, p, q) if a >= 0 else (-a, -p, -q)


@register_jitable
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


@register_jitable
def place(window: int, tap: int, stride: int, dilation: int) -> int:
    return window * stride + tap * dilation


@register_jitable
def reach(windows: int, kernel: int, stride: int, dilation: int) -> int:
    """How many places lie from the first tap of the first window to the last tap of the last."""
    return place(windows - 1, kernel - 1, stride, dilation) + 1


@register_jitable
def span(kernel: int, dilation: int) -> int:
    return reach(1, kernel, 1, dilation)


@register_jitable
def window_count(padded_size: int, kernel: int, stride: int, dilation: int) -> int:
    return (padded_size - span(kernel, dilation)) // stride + 1


@register_jitable
def steps_within(start: int, step: int, low: int, high: int, count: int) -> tuple[int, int]:
    """The range of i, among the first `count`, for which low <= start + i * step < high."""
    first = min(count, max(0, ceil_div(low - start, step)))
    return first, max(first, min(count, ceil_div(high - start, step)))


class Lattice(NamedTuple):
    """How the taps that land on one place repeat: every `period` taps, `retreat` windows earlier."""

    stride: int
    dilation: int
    gcd: int
    inverse: int
    period: int
    retreat: int


def lattice(stride: int, dilation: int) -> Lattice:
    gcd, inverse, _ = bezout(dilation, stride)
    period = stride // gcd
    return Lattice(stride, dilation, gcd, inverse % period, period, dilation // gcd)


@register_jitable
def taps_at(at: int, steps: Lattice, kernel: int, low: int, high: int) -> tuple[int, int, int]:
    """The (tap, window) pairs at a place, among windows low to high - 1: the first pair, and their count.

    Tap t is there when t * dilation = at (mod stride). Bezout's identity solves that for t, so no tap is
    tried in vain.
    """
    tap = at // steps.gcd % steps.period * steps.inverse % steps.period
    window = (at - tap * steps.dilation) // steps.stride
    first, stop = steps_within(
        -window, steps.retreat, 1 - high, 1 - low, ceil_div(kernel - tap, steps.period)
    )
    count = stop - first if at % steps.gcd == 0 else 0
    return tap + first * steps.period, window - first * steps.retreat, count


@register_jitable
def next_place(at: int, windows: int, kernel: int, stride: int, dilation: int) -> int:
    """The first place from `at` on that a tap reads; past the last one, their reach."""
    nearest = reach(windows, kernel, stride, dilation)
    for tap in range(kernel):
        window = max(0, ceil_div(at - tap * dilation, stride))
        if window < windows:
            nearest = min(nearest, place(window, tap, stride, dilation))
    return nearest


@register_jitable
def cycle(position: int, period: int) -> int:
    """position mod period, without the division when the position is at most one period out."""
    position += period if position < 0 else -period if position >= period else 0
    return position if 0 <= position < period else position % period


@register_jitable
def border_period(size: int, border: int) -> int:
    """After how many positions a wrapped or mirrored axis repeats."""
    return size if border == WRAP else size * 2 if border == SYMMETRIC else max(size * 2 - 2, 1)


@register_jitable
def mirror_image(position: int, border: int) -> int:
    """The position across the start of the axis that shows the same pixel."""
    return position if border == WRAP else -1 - position if border == SYMMETRIC else -position


@register_jitable
def source_pixel(position: int, size: int, border: int) -> int:
    """The pixel that a position shows, or -1 for the pad value."""
    if 0 <= position < size:
        return position
    if border == CONSTANT:
        return -1
    if border == EDGE:
        return size - 1 if position > 0 else 0
    period = border_period(size, border)
    position = cycle(position, period)
    return position if position < size else mirror_image(position, border) + period


@register_jitable
def next_showing(pixel: int, start: int, stop: int, size: int, border: int) -> int:
    """The first position from `start` on that shows a pixel; `stop` or more if there is none before it."""
    if border > EDGE:
        period = border_period(size, border)
        return start + min(cycle(pixel - start, period), cycle(mirror_image(pixel, border) - start, period))
    if border == EDGE and min(max(start, 0), size - 1) == pixel:
        return start
    return pixel if start <= pixel else stop


def most_taps(kernel: int, stride: int, dilation: int) -> int:
    """That land on one place of an axis."""
    return ceil_div(kernel, lattice(stride, dilation).period)
