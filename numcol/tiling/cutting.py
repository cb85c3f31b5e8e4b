"""Divides an image's windows into boxes, and cuts the patches of a box out."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT, WRAP, ceil_div
from numcol.core.window import Shape, WindowDim
from numcol.ops.columns.operation import Im2col
from numcol.ops.columns.plan import Axis, Im2colPlan, Plan, plain_axes, plain_axis
from numcol.ops.operation import Compiler, Operation, Placed
from numcol.ops.program import Program
from numcol.runtime import dispatch
from numcol.runtime.arrays import Array
from numcol.tiling import views

PLAIN = 3  # arrays here have the axes N, G and C, and then the spatial ones


class Box(NamedTuple):
    """Some images, and some windows along each axis."""

    images: range
    windows: tuple[range, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        return len(self.images), *map(len, self.windows)


def on_image(dim: WindowDim) -> WindowDim:
    """Without the windows that lie wholly in the padding. `before` is negative if the rest start inside."""
    span = indexmath.span(dim.kernel, dim.dilation)
    first, stop = indexmath.steps_within(-dim.before, dim.stride, 1 - span, dim.size, dim.windows)
    if first == stop or not dim.size:
        return dim._replace(before=0, after=0, windows=0)
    before = dim.before - first * dim.stride
    reach = indexmath.reach(stop - first, dim.kernel, dim.stride, dim.dilation)
    return dim._replace(before=before, after=max(reach - before - dim.size, 0), windows=stop - first)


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
    """An im2col into (N, G, C, *windows, *taps). Its spec has the window dimensions and their borders."""

    arrays = ("image",)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        (image,), (dims, _) = self.inputs, self.spec
        return (
            *image.shape[:PLAIN],
            *(dim.windows for dim in dims),
            *(dim.kernel for dim in dims),
        ), image.dtype

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        dims, borders = self.spec
        source, target = (each.strides for each in placed)
        size = self.dtype.itemsize
        plain = plain_axes(map(plain_axis, self.shape[:PLAIN], source, target))
        spatial = tuple(
            Axis._make((*dim[:5], dim.windows, source[at], target[at + len(dims)], target[at], 0, 0, border))
            for at, (dim, border) in enumerate(zip(dims, borders, strict=True), PLAIN)
        )
        alignment = min(each.alignment for each in placed)
        return compile(Im2col, Im2colPlan(Plan(plain, spatial, size, size), bytes(size), alignment))


def _mirrored(array: Array, *axes: int) -> Array:
    strides = [-step if axis in axes else step for axis, step in enumerate(array.strides)]
    return views.restrided(
        array, array.shape, strides, sum((array.shape[a] - 1) * array.strides[a] for a in axes)
    )


def cut_out(
    image: Array,
    dims: Sequence[WindowDim],
    borders: tuple[int, ...],
    box: Box,
    patches: Array,
    backend: object,
) -> None:
    """`patches` is (N, G, C, *windows, *taps). Only the pixels that the box shows are touched."""
    image, parts = views.cut(image, 0, box.images.start, box.images.stop), []
    for axis, (dim, border, windows) in enumerate(zip(dims, borders, box.windows, strict=True), PLAIN):
        start = windows.start * dim.stride - dim.before
        stop = start + indexmath.reach(len(windows), dim.kernel, dim.stride, dim.dilation)
        if start > 0 and stop > dim.size:
            # The padding may show pixels before the first window. Seen from the other end, those come after.
            image, patches = _mirrored(image, axis), _mirrored(patches, axis, axis + len(dims))
            start, stop = dim.size - stop, dim.size - start
        if start < 0:
            stop = dim.size if border == WRAP else max(stop, 1 if border == CONSTANT else 1 - start)
        image = views.cut(image, axis, max(start, 0), min(stop, dim.size))
        parts.append(
            dim._replace(size=image.shape[axis], before=max(-start, 0), after=0, windows=len(windows))
        )
    if math.prod(patches.shape):
        dispatch.run(_Cut, (tuple(parts), borders), [image], None, patches, backend)
