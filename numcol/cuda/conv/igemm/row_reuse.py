"""Row reuse: TMA loads whole padded rows, and some taps of the last axis read the same lines, shifted.

TMA takes about four cycles a window, which would hold up the tensor cores wherever there are few filters.
"""

from numcol.core.indexmath import ceil_div, round_up
from numcol.ops.conv.plan import Pass, PassDim

_LONGEST_SHIFT = 64  # lines
_LEAST_SHARE = 0.6  # of the windows in a padded row must be outputs
_MOST_ZERO_TAPS = 0.2  # for each true one


def row_length(dim: PassDim, taps: int, multiple: int = 1) -> int:
    """The windows of a padded row, if so many taps share a load."""
    return round_up(dim.windows + (taps - 1) * dim.dilation, multiple)


def shared_taps(dim: PassDim, most: int) -> list[int]:
    """How many of an axis' taps might share a load: all, or even shares of them."""
    if dim.stride > 1:
        return []
    fewest = ceil_div(dim.kernel, most)
    counts = {ceil_div(dim.kernel, shares) for shares in range(fewest, 2 * fewest + 2)}
    found = [
        taps
        for taps in sorted(counts, reverse=True)
        if 0 < (taps - 1) * dim.dilation <= _LONGEST_SHIFT
        and dim.windows >= _LEAST_SHARE * row_length(dim, taps)
        and -dim.kernel % taps <= _MOST_ZERO_TAPS * dim.kernel
    ]
    return found[:1] + found[1:][-2:]


def best_axis(dims: Pass, any_axis: bool, most: int) -> tuple[int, list[int]]:
    """The one that saves the most loads, and its `shared_taps`."""

    def gain(axis: int) -> float:
        dim = dims[axis]
        return max((taps * dim.windows / row_length(dim, taps) for taps in shared_taps(dim, most)), default=0)

    last = len(dims) - 1
    axis = max(
        range(last, -1 if any_axis else last - 1, -1), key=lambda axis: gain(axis) * (1 + (axis == last) / 8)
    )
    return axis, shared_taps(dims[axis], most)
