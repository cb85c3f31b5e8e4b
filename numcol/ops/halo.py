"""A halo: the region of an operation's input that a region of its result needs, one axis at a time."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.window import WindowDim

Axes = Sequence[Sequence[Hashable]]  # for each axis of an array, the labels that it merges, outermost first
Chunks = tuple[int, ...]  # the lengths into which an axis is cut


def ranges(chunks: Sequence[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(chunks)])))


def cut_at(cuts: Iterable[int], size: int, least: int = 1) -> Chunks:
    """Leaves out the cuts, which must not descend, that would make a chunk shorter than `least`."""
    kept = [0]
    for cut in cuts:
        if kept[-1] + least <= cut <= size - least:
            kept.append(cut)
    return tuple(stop - start for start, stop in itertools.pairwise([*kept, size]))


def without_empty(chunks: Chunks) -> Chunks:
    return tuple(filter(None, chunks)) or (0,)


def pixel_chunks(dim: WindowDim, cuts: Iterable[int]) -> Chunks:
    """None is shorter than the window, since its neighbours would repeat most of its work."""
    return cut_at(cuts, dim.size, indexmath.span(dim.kernel, dim.dilation))


def positions(dim: WindowDim, windows: range) -> range:
    """From the first tap of the first window to the last tap of the last."""
    start = windows.start * dim.stride - dim.before
    return range(start, start + indexmath.reach(len(windows), dim.kernel, dim.stride, dim.dilation))


def windows_over(dim: WindowDim, pixels: range) -> range:
    """All that touch the pixels. There is at least one, and the first starts no later than they do."""
    place, span = pixels.start + dim.before, indexmath.span(dim.kernel, dim.dilation)
    first = max(0, min(ceil_div(place - span + 1, dim.stride), place // dim.stride, dim.windows - 1))
    return range(first, max(first + 1, min(ceil_div(pixels.stop + dim.before, dim.stride), dim.windows)))


class Region(NamedTuple):
    """What a block reads along one axis, and what it makes of that."""

    runs: tuple[range, ...]  # of the input, joined end to end; what lies outside it is padding
    size: int  # of the block's result
    padding: tuple[int, int] = 0, 0  # that the block's call must be told of
    kept: slice | None = None  # the part of its result that was asked for, if not all


class FromPixels(NamedTuple):
    """An axis with pixels in the input and windows in the result. A block gets its padding as pixels."""

    dim: WindowDim
    border: int = CONSTANT
    pad_value: Any = 0

    def chunks(self, given: Chunks) -> Chunks:
        """The result's, from the input's. At stride 1 under "same" padding, they are the same."""
        return cut_at(
            (ceil_div(cut, self.dim.stride) for cut in itertools.accumulate(given)), self.dim.windows
        )

    def region(self, windows: range) -> Region:
        return Region((positions(self.dim, windows),), len(windows))


class FromWindows(NamedTuple):
    """An axis with windows in the input and pixels in the result. A block gets every tap of its pixels, so
    that it rounds once, as a call on the whole array does."""

    dim: WindowDim
    border: int = CONSTANT

    def chunks(self, given: Chunks) -> Chunks:
        return pixel_chunks(self.dim, (cut * self.dim.stride for cut in itertools.accumulate(given)))

    def region(self, pixels: range) -> Region:
        dim, border = self
        margin = max(dim.before, dim.after) + 1  # the padding shows no pixel farther from an end
        at_start, at_end = pixels.start < margin, pixels.stop > dim.size - margin
        if border == CONSTANT or margin == 1 or not (at_start or at_end):
            windows = windows_over(dim, pixels)
            reached = positions(dim, windows)
            kept = slice(pixels.start - reached.start, pixels.stop - reached.start)
            return Region((windows,), max(len(reached), kept.stop), (0, 0), kept)

        # Padded taps come back to these pixels, perhaps from the far end. So only the middle is dropped.
        head = range(max(margin, pixels.stop if at_start else 0))
        tail = range(min(dim.size - margin, pixels.start if at_end else dim.size), dim.size)
        stop = windows_over(dim, head).stop
        resume = max(stop, windows_over(dim, tail).start - 1)
        dropped = (resume - stop) * dim.stride
        shift = 0 if at_start else dropped
        return Region(
            tuple(filter(None, (range(stop), range(resume, dim.windows)))),
            dim.size - dropped,
            (dim.before, dim.after),
            slice(pixels.start - shift, pixels.stop - shift),
        )


class Halo(NamedTuple):
    """Axes have labels, as in `einsum`. One that the first input and the result share can be cut into blocks,
    which need nothing of each other unless it is `windowed`. Any other stays whole."""

    source: Axes  # of the first input
    result: Axes
    windowed: Mapping[Any, Any]  # each a `FromPixels`, a `FromWindows`, or the like
    spec: Any  # for a block, whose arrays have an axis for each label
    extents: Mapping[Any, int] = {}  # of the labels that are merged
    others: Sequence[Sequence[Hashable]] = ()  # a label for each axis of each other input, or none if whole
    alike: Sequence[Any] = ()  # the pad values of the next inputs, which are cut just like the first
    alike_windowed: Mapping[Any, Any] | None = None  # for those, if it differs from `windowed`
    positioned: bool = False  # whether `block_spec` must get the regions of `FromPixels` too
