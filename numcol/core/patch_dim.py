"""Where `map_patches` puts its windows along one axis. Kernels compile these formulas too."""

import functools
from typing import NamedTuple

from numba.extending import register_jitable

from numcol.core.indexmath import ceil_div, span


class PatchDim(NamedTuple):
    """Windows start `stride` apart from `first` on, but none after `last`: that one may have moved inward."""

    size: int
    kernel: int
    stride: int
    dilation: int
    first: int  # negative in the padding
    last: int
    windows: int


def one_each(count: int) -> PatchDim:
    """A window on each pixel: that is how the images of a batch count as one more axis."""
    return PatchDim(count, 1, 1, 1, 0, count - 1, count)


@register_jitable
def start_of(dim: PatchDim, window: int) -> int:
    return min(dim.first + window * dim.stride, dim.last)


@register_jitable
def end_of(dim: PatchDim, window: int) -> int:
    return start_of(dim, window) + (dim.kernel - 1) * dim.dilation + 1


@register_jitable
def started_before(dim: PatchDim, pixel: int) -> int:
    """How many windows start before a pixel."""
    return dim.windows if pixel > dim.last else max(ceil_div(pixel - dim.first, dim.stride), 0)


@register_jitable
def ended_before(dim: PatchDim, pixel: int) -> int:
    """How many windows have all their taps before a pixel."""
    return started_before(dim, pixel - (dim.kernel - 1) * dim.dilation)


@register_jitable
def _nearest_from(dim: PatchDim, window: int) -> int:
    """The first pixel that is nearer to a window's centre than to that of the one before."""
    return (start_of(dim, window - 1) + end_of(dim, window) + 1) // 2


@register_jitable
def served(dim: PatchDim, window: int, low: int, high: int, nearest: bool) -> tuple[int, int, int]:
    """Of those pixels, the ones that a window gives a value: the first, the first that no earlier window
    reaches, and the end."""
    low, high = max(low, start_of(dim, window)), min(high, end_of(dim, window))
    if nearest and window > 0:
        low = min(max(low, _nearest_from(dim, window)), high)
    if nearest and window + 1 < dim.windows:
        high = min(high, _nearest_from(dim, window + 1))
    high = max(low, high)
    return low, min(max(end_of(dim, window - 1), low), high) if window > 0 else low, high


@functools.lru_cache(maxsize=1024)
def pixels_under(dim: PatchDim, windows: range) -> range:
    """From the first tap to the last, without the padding."""
    low = min(max(start_of(dim, windows[0]), 0), dim.size)
    return range(low, max(min(end_of(dim, windows[-1]), dim.size), low))


def depth(dim: PatchDim) -> int:
    """The most windows that span one pixel."""
    is_shifted = dim.last < dim.first + (dim.windows - 1) * dim.stride
    return min(dim.windows, ceil_div(span(dim.kernel, dim.dilation), dim.stride) + is_shifted)


def covers(dim: PatchDim) -> bool:
    """Whether every pixel is under a window, and windows have no holes."""
    return (
        dim.windows > 0
        and span(dim.kernel, dim.dilation) == dim.kernel
        and (dim.windows == 1 or dim.stride <= dim.kernel)
        and dim.first <= 0
        and dim.last + dim.kernel >= dim.size
    )
