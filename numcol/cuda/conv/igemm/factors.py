"""The images that an implicit GEMM multiplies, and how its kernels find their windows.

Tensor cores want whole chunks of channels, in their own dtype. Any other image is *staged*, copied into that
form, or else the kernel gathers its elements.
"""

import math
from typing import Any, NamedTuple

from numcol.core.axes import LoopDim, contiguous_strides
from numcol.core.indexmath import CONSTANT, ceil_div, reach
from numcol.core.tiles import Unsuitable
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.packing import Job, Strided, dimensions, spatial_axes
from numcol.cuda.conv.records import (
    LINE,
    SLICE,
    WINDOWS,
    Feed,
    GemmConfig,
    Loading,
    Matrix,
    Side,
    Source,
    SpatialDim,
)
from numcol.cuda.runtime.launch import CHUNK, check_short
from numcol.jit.scalars import Conversion
from numcol.jit.tables import divisor
from numcol.ops.conv.plan import Pass, PassDim, View
from numcol.ops.program import WORKSPACE


class Loaded(NamedTuple):
    loading: Loading | Feed
    records: list[Any]
    tensor_map: TensorMap | None = None

    @property
    def gathers(self) -> int:
        return self.loading.gathers if isinstance(self.loading, Loading) else 0


def gathers(matrix: Strided, conversion: Conversion) -> int:
    """How many neighbours in a row one load can take; 0 if whole chunks can be copied as they are."""
    most = CHUNK // conversion.target.itemsize
    count = math.gcd(matrix.columns[0].extent, most)
    while count > 1 and not matrix.in_vectors(conversion.source.itemsize, count):
        count //= 2
    return 0 if count == most and conversion.copies else count


def plain_side(*dims: LoopDim) -> Side:
    """Of one or two dimensions, the inner first."""
    (inner, (inner_step, *_)), (outer, (outer_step, *_)) = (LoopDim(1, (0,)), *dims)[-2:]
    check_short(inner * outer, inner_step // 2)
    return Side(inner * outer, divisor(inner), inner_step, outer_step)


def over_rows(dims: Pass, taps: int, length: int) -> Pass:
    """Row reuse: the windows of padded rows, each of which stands for so many `taps` of the last axis."""
    *others, last = dims
    return *others, last._replace(
        kernel=ceil_div(last.kernel, taps), dilation=last.dilation * taps, windows=length
    )


def is_pointwise(view: View, dims: Pass) -> bool:
    return all(
        dim[:5] == PassDim(1, 1, dim.dilation, 0, size)[:5]
        for dim, size in zip(dims, view.shape[3:], strict=True)
    )


def box_widths(channels: int, itemsize: int) -> list[int]:
    """The widest box for each length to which TMA could fill the channels up with zeros."""
    padded = {ceil_div(channels * itemsize, width) * width: width for width in (SLICE, LINE // 2, LINE)}
    return list(padded.values())


def panel_width(size: int) -> int:
    """Of a transposed factor with so many bytes across."""
    return min(max(1 << (size - 1).bit_length(), SLICE), LINE)


def whole_boxes(count: int, each: int) -> float:
    """The share of the boxes, of `each` elements, that `count` fill."""
    return count // each / ceil_div(count, each)


def inside_share(view: View, dims: Pass) -> float:
    """About the share of the taps that are not in the padding."""
    pairs = zip(dims, view.shape[3:], strict=True)
    outside = (
        max(reach(c.windows, c.kernel, c.stride, c.dilation) - size, 0) / (c.windows * c.stride)
        for c, size in pairs
    )
    return math.prod(
        max(1 - share / (1 + (c.kernel > 1) * 2), 0.0) for share, c in zip(outside, dims, strict=True)
    )


class Factor(NamedTuple):
    """An image, or the gradient of a result: (batch, groups, channels, *pixels)."""

    view: View
    source: Source
    conversion: Conversion

    def _matrix(self) -> Strided:
        rows, columns = dimensions(self.view, *spatial_axes(self.view), 0), dimensions(self.view, 2, 1)
        return Strided(self.source, self.view.alignment, rows, columns)

    @property
    def gathers(self) -> int:
        return gathers(self._matrix(), self.conversion)

    @property
    def grain(self) -> int:
        """Of `costs.Lines`, whichever axis is innermost."""
        view = self.view
        first = view.strides[2] != view.dtype.itemsize
        return math.gcd(LINE, *(view.strides[:3] if first else (*view.strides[:2], *view.strides[3:])))

    def zeros(self, whole: bool) -> int:
        """The channels that staging adds: to fill `whole` chunks, or else a half or a quarter of one."""
        channels, most = self.view.shape[2], CHUNK // self.conversion.target.itemsize
        return -channels % (most if whole else min(most, 1 << (channels - 1).bit_length()))

    def some_images(self, first: int, count: int) -> "Factor":
        view, source = self.view, self.source
        view = view._replace(shape=(min(count, view.shape[0] - first), *view.shape[1:]))
        return Factor(view, source._replace(start=source.start + first * view.strides[0]), self.conversion)

    def staged(self, start: int, whole: bool) -> "Factor":
        """Its copy in the workspace."""
        (batch, groups, channels, *sizes), dtype = self.view.shape, self.conversion.target
        channels += self.zeros(whole)
        step, *pixel_steps, group_step, channel_step = contiguous_strides(
            (batch, *sizes, groups, channels), dtype.itemsize
        )
        view = View((batch, groups, channels, *sizes), (step, group_step, channel_step, *pixel_steps), dtype)
        return Factor(view, Source(WORKSPACE, start), Conversion(dtype, dtype))

    def staging(self, copy: "Factor") -> Job:
        (_, groups, channels, *_), itemsize = copy.view.shape, copy.view.dtype.itemsize
        matrix = self._matrix().with_zeros(channels - self.view.shape[2])
        # A row must be whole chunks: of a few pixels, or else of all.
        if (count := CHUNK // math.gcd(groups * channels * itemsize, CHUNK)) > 1:
            (pixels, steps), *others = matrix.coalesced()[0]
            inner, outer = [LoopDim(count, steps)], [LoopDim(pixels // count, (steps[0] * count, 0)), *others]
            if pixels % count:
                inner, outer = matrix.rows, [LoopDim(1, (0, 0))]
            matrix = matrix._replace(rows=outer, columns=matrix.columns + inner)
        return Job(matrix, copy.source, itemsize, matrix.shape[0])

    def _sides(self, dims: Pass, channels: int, steps: tuple[int, ...], transposed: bool) -> list[Any]:
        """Of the windows, and of the taps and channels. `steps` are the batch's and a channel's."""
        batch, _, _, *sizes = self.view.shape
        windows, taps, rows, depth = [], [], batch, channels
        for dim, size, step in zip(dims[::-1], sizes[::-1], self.view.strides[:2:-1], strict=True):
            check_short(size, dim.before, reach(dim.windows, dim.kernel, dim.stride, dim.dilation), step // 2)
            windows.append(SpatialDim(divisor(dim.windows), dim.stride, -dim.before, size, step))
            taps.append(SpatialDim(divisor(dim.kernel), dim.dilation, 0, size, step))
            rows, depth = rows * dim.windows, depth * dim.kernel
        check_short(rows, depth, steps[1] // 2)
        sides = (
            [Side(rows, divisor(1), 0, steps[0]), windows],
            [Side(depth, divisor(channels), steps[1], 0), taps],
        )
        return list(sides[::-1] if transposed else sides)

    def header(self) -> Matrix:
        (_, _, channels, *sizes), steps = self.view.shape, self.view.strides
        # Neighbouring threads take windows where those are nearer in memory than a line's chunks.
        nearer = (size > 1 and abs(step) < abs(steps[2]) for size, step in zip(sizes, steps[3:], strict=True))
        return Matrix(
            self.source, steps[1], channels * self.conversion.target.itemsize < CHUNK or any(nearer)
        )

    def by_threads(self, gemm: GemmConfig, dims: Pass, border: int) -> Loaded:
        sides = self._sides(dims, self.view.shape[2], self.view.strides[:3:2], gemm.transposed[0])
        return Loaded(Loading(self.conversion, len(dims), border, self.gathers), [self.header(), sides])

    def check_windows(self, dims: Pass, border: int) -> None:
        """That TMA can load them."""
        if (
            self.gathers
            or border != CONSTANT
            or not tensor_maps.windows(self.view, self.source, dims, LINE, 1)
        ):
            raise Unsuitable

    def by_windows(self, gemm: GemmConfig, factor: int, dims: Pass, channels: int) -> Loaded:
        """TMA wants coordinates, not bytes. A tap counts `channels`, which may be more than a group has."""
        boxes, header = gemm.boxes(factor), Matrix(self.source, self.view.shape[2], False)
        records = [header, self._sides(dims, channels, (1, 1), gemm.transposed[factor])]
        described = tensor_maps.windows(self.view, self.source, dims, boxes.width, boxes.lines)
        return Loaded(Feed(WINDOWS, len(dims)), records, described)
