"""How the gradient of a reduction is gathered along one axis.

At a stride of s, the image is cut into *cells* of s pixels, and a pixel's place in its cell is its *phase*.
The windows that reach a cell are those of the cell before, moved on by one. So the gradient is itself a
function of windows: they slide over `grad` at stride 1, and each gives a whole cell.
"""

from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.window import WindowDim

_UNFOLDING_COST = 4  # of an entry of the columns, in taps of a gather: it is stored, and read again
_BOX_GAIN = 8  # how many times as many taps a box sum may have, since its fast paths do not visit each


class Strip(NamedTuple):
    """Cells of one length, side by side."""

    dim: WindowDim
    start: int  # its first pixel
    cells: int
    phases: int
    windows: range  # that reach the first cell. There is at least one, and some may lie outside `grad`

    @property
    def offset(self) -> int:
        """Of its first pixel, in the first of those windows."""
        return self.start + self.dim.before - self.windows.start * self.dim.stride

    @property
    def is_covered(self) -> bool:
        """Whether it is one cell, that one window alone has a tap on each pixel of."""
        alone = self.cells == len(self.windows) == self.dim.dilation == 1
        return alone and 0 <= self.offset <= self.dim.kernel - self.phases


def pointwise(size: int) -> WindowDim:
    return WindowDim(size, 1, 1, 1, 0, 0, size)


def strip(dim: WindowDim, start: int, cells: int, phases: int) -> Strip:
    place, span = start + dim.before, indexmath.span(dim.kernel, dim.dilation)
    first, last, step = ceil_div(place - span + 1, dim.stride), (place + phases - 1) // dim.stride, 1
    if dim.dilation % dim.stride == 0 and phases <= dim.stride:  # the windows between have no tap in the cell
        step = dim.dilation // dim.stride
        first = last - (dim.kernel - 1) * step
    windows = range(first, last + 1, step)
    if cells == 1:
        windows = windows[slice(*indexmath.steps_within(first, step, 0, dim.windows, len(windows)))]
    return Strip(dim, start, cells, phases, windows or range(last, last + 1))


def each_pixel(size: int) -> Strip:
    return strip(pointwise(size), 0, size, 1)


class Gather(NamedTuple):
    """The axis that is gathered. If that is not the image's own, `fold` is the col2im that makes it so."""

    dim: WindowDim
    cell: int  # pixels
    fold: WindowDim | None = None

    @property
    def whole(self) -> Strip:
        """Its last cell may end past the last pixel."""
        return strip(self.dim, 0, ceil_div(self.dim.size, self.cell), self.cell)

    @property
    def strips(self) -> list[Strip]:
        cells, rest = divmod(self.dim.size, self.cell)
        last = [strip(self.dim, cells * self.cell, 1, rest)] if rest else []
        return [strip(self.dim, 0, cells, self.cell), *last]

    @property
    def is_box(self) -> bool:
        """Whether each pixel takes every tap of a window like the reduction's."""
        return self.cell == self.dim.stride == 1 and len(self.whole.windows) == self.dim.kernel


def cheapest(dim: WindowDim, border: int, box: bool) -> Gather:
    """`box` says whether a box sum could serve. The work stays in proportion to the reduction's own.

    Few windows, as in a global pooling, make the whole axis one cell. Where most windows miss most pixels, as
    with long steps, each tap gets an entry of its own, as in columns.
    """
    reach, entries = indexmath.reach(dim.windows, *dim[1:4]), dim.windows * dim.kernel
    own, fold = dim._replace(dilation=dim.dilation if dim.kernel > 1 else 1), None
    if border != CONSTANT and (dim.before or reach > dim.size):  # the padding is gathered too
        padded = dim.before + dim.size + dim.after
        own = own._replace(size=padded, before=0, after=0)
        fold = pointwise(dim.size)._replace(before=dim.before, after=dim.after, windows=padded)
    sliding, single = Gather(own, min(dim.stride, own.size), fold), Gather(own, own.size, fold)
    unfolded = Gather(WindowDim(entries, dim.kernel, dim.kernel, 1, 0, 0, dim.windows), dim.kernel, dim)
    costs = {
        single: own.size * len(single.whole.windows),
        sliding: own.size * len(sliding.whole.windows) / (_BOX_GAIN if box and dim.windows > 1 else 1),
        unfolded: (entries + dim.size) * max(_UNFOLDING_COST, entries / dim.size),  # memory costs too
    }
    return min((sliding, single, unfolded), key=costs.__getitem__)
