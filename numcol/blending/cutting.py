"""Divides an image's windows into boxes, and cuts the patches of a box out."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol import indexmath
from numcol.arrays import Array
from numcol.backend import Backend
from numcol.blending import views
from numcol.frontend import dispatch
from numcol.frontend.operations import Operation, Strides
from numcol.indexmath import CONSTANT, WRAP, ceil_div
from numcol.plan import Axis, Kernel, Plan, coalesce, plain_axis
from numcol.window import Slide

PLAIN = 3  # arrays here have the axes N, G and C, and then the spatial ones


class Box(NamedTuple):
    """Some images, and some windows along each axis."""

    images: range
    windows: tuple[range, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        return len(self.images), *map(len, self.windows)


def on_image(slide: Slide) -> Slide:
    """Without the windows that lie wholly in the padding. `before` is negative if the rest start inside."""
    span = indexmath.span(slide.kernel, slide.dilation)
    first, stop = indexmath.steps_within(-slide.before, slide.stride, 1 - span, slide.size, slide.windows)
    if first == stop or not slide.size:
        return slide._replace(before=0, after=0, windows=0)
    before = slide.before - first * slide.stride
    reach = indexmath.reach(stop - first, slide.kernel, slide.stride, slide.dilation)
    return slide._replace(before=before, after=max(reach - before - slide.size, 0), windows=stop - first)


def box_extents(counts: Sequence[int], most: int) -> list[int]:
    """Of boxes with at most so many windows, as even as can be. Later axes are taken whole first."""
    extents = []
    for count in reversed(counts):
        extents.append(ceil_div(count, ceil_div(count, most)) if count else 1)
        most = most // count if 0 < count <= most else 1
    return extents[::-1]


def boxes(counts: Sequence[int], extents: Sequence[int]) -> Iterator[Box]:
    """Row-major."""
    starts = (range(0, count, extent) for count, extent in zip(counts, extents, strict=True))
    for corner in itertools.product(*starts):
        images, *windows = (
            range(at, min(at + step, count)) for at, step, count in zip(corner, extents, counts, strict=True)
        )
        yield Box(images, tuple(windows))


class _Cut(Operation):
    """An im2col into (N, G, C, *windows, *taps), of as many windows as its slides say."""

    def __init__(
        self, plain: tuple[int, ...], slides: tuple[Slide, ...], border: int, dtype: np.dtype
    ) -> None:
        super().__init__()
        self.slides, self.border, self.dtype = slides, border, dtype
        self.shape = *plain, *(slide.windows for slide in slides), *(slide.kernel for slide in slides)

    def build(
        self, backend: Backend, source: Strides, target: Strides, alignment: int, device: int
    ) -> Kernel:
        plain, size = coalesce(map(plain_axis, self.shape[:PLAIN], source, target)), self.dtype.itemsize
        spatial = tuple(
            Axis(*slide[:5], slide.windows, source[axis], target[axis + len(self.slides)], target[axis])
            for axis, slide in enumerate(self.slides, PLAIN)
        )
        return backend.im2col(Plan(plain, spatial, self.border, size, size), bytes(size), alignment, device)


_cut = functools.lru_cache(maxsize=64)(_Cut)


def _mirrored(array: Array, *axes: int) -> Array:
    strides = [-step if axis in axes else step for axis, step in enumerate(array.strides)]
    return views.restrided(
        array, array.shape, strides, sum((array.shape[a] - 1) * array.strides[a] for a in axes)
    )


def cut_out(
    image: Array, slides: Sequence[Slide], border: int, box: Box, patches: Array, backend: object
) -> None:
    """`patches` is (N, G, C, *windows, *taps). Only the pixels that the box shows are touched."""
    image, parts = views.cut(image, 0, box.images.start, box.images.stop), []
    for axis, (slide, windows) in enumerate(zip(slides, box.windows, strict=True), PLAIN):
        start = windows.start * slide.stride - slide.before
        stop = start + indexmath.reach(len(windows), slide.kernel, slide.stride, slide.dilation)
        if start > 0 and stop > slide.size:
            # The padding may show pixels before the first window. Seen from the other end, those come after.
            image, patches = _mirrored(image, axis), _mirrored(patches, axis, axis + len(slides))
            start, stop = slide.size - stop, slide.size - start
        if start < 0:
            stop = slide.size if border == WRAP else max(stop, 1 if border == CONSTANT else 1 - start)
        image = views.cut(image, axis, max(start, 0), min(stop, slide.size))
        parts.append(
            slide._replace(size=image.shape[axis], before=max(-start, 0), after=0, windows=len(windows))
        )
    if math.prod(patches.shape):
        dispatch.run(
            _cut(patches.shape[:PLAIN], tuple(parts), border, image.dtype), image, patches, patches, backend
        )
