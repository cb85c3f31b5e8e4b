"""Along one axis: the windows and the pixels that fall to each block, and what else it needs."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT, ceil_div
from numcol.core.window import WindowDim

Chunks = tuple[int, ...]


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


def window_chunks(dim: WindowDim, pixel_chunks: Chunks) -> Chunks:
    """At stride 1 under "same" padding, these are the image's own chunks."""
    return cut_at((ceil_div(cut, dim.stride) for cut in itertools.accumulate(pixel_chunks)), dim.windows)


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


class Share(NamedTuple):
    """A short axis on which some windows give some pixels exactly what they get on the whole one."""

    windows: tuple[range, ...]
    size: int
    padding: tuple[int, int]
    kept: slice  # where those pixels are on it


def share(dim: WindowDim, border: int, pixels: range) -> Share:
    margin = max(dim.before, dim.after) + 1  # the padding shows no pixel farther from an end
    at_start, at_end = pixels.start < margin, pixels.stop > dim.size - margin
    if border == CONSTANT or margin == 1 or not (at_start or at_end):
        windows = windows_over(dim, pixels)
        reached = positions(dim, windows)
        kept = slice(pixels.start - reached.start, pixels.stop - reached.start)
        return Share((windows,), max(len(reached), kept.stop), (0, 0), kept)

    # Padded taps come back to these pixels, perhaps from the far end. So keep both ends, and drop the middle.
    head = range(max(margin, pixels.stop if at_start else 0))
    tail = range(min(dim.size - margin, pixels.start if at_end else dim.size), dim.size)
    stop = windows_over(dim, head).stop
    resume = max(stop, windows_over(dim, tail).start - 1)
    dropped = (resume - stop) * dim.stride
    shift = 0 if at_start else dropped
    return Share(
        tuple(filter(None, (range(stop), range(resume, dim.windows)))),
        dim.size - dropped,
        (dim.before, dim.after),
        slice(pixels.start - shift, pixels.stop - shift),
    )
