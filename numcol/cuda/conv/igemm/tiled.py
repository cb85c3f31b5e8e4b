"""A factor that TMA loads in plain boxes: weights, gradients, and a pointwise layer's image."""

import math
from typing import NamedTuple

from numcol.core.axes import coalesce
from numcol.cuda.conv.igemm import tensor_maps
from numcol.cuda.conv.igemm.factors import Factor, Loaded
from numcol.cuda.conv.igemm.tensor_maps import TensorMap
from numcol.cuda.conv.packing import dimensions, spatial_axes
from numcol.cuda.conv.records import (
    FILTER_BLOCK,
    INTERLEAVED,
    LINE,
    TILED,
    Feed,
    GemmConfig,
    Matrix,
    Side,
    Source,
    SpatialDim,
)
from numcol.cuda.runtime.launch import CHUNK, INDEX_LIMIT
from numcol.jit.tables import divisor

_MOST_BOX = 256  # lines


class Count(NamedTuple):
    """Number i of `extent` adds ``i * scale + shift`` to a coordinate."""

    extent: int = 1
    scale: int = 0
    shift: int = 0
    slot_scale: int = 0  # what each tap adds that shares a load of the image


class Middle(NamedTuple):
    size: int
    step: int
    near: Count = Count()
    far: Count = Count()


class End(NamedTuple):
    """The first or the last coordinate. A side counts `extent` of it, the middle ones, and then `outer`."""

    size: int
    step: int
    extent: int
    group_step: int = 0
    outer: Count = Count()


class Tiled(NamedTuple):
    """See `producer_device` for the sides. TMA loads zeros past each size."""

    source: Source
    alignment: int
    near: End
    far: End
    middle: tuple[Middle, ...] = ()

    def if_possible(self, itemsize: int) -> "Tiled | None":
        aligned = math.gcd(self.alignment, self.source.start, self.near.group_step * itemsize) % CHUNK == 0
        sides = (
            (self.near, [each.near for each in self.middle]),
            (self.far, [each.far for each in self.middle]),
        )
        longest = max(
            max(end.size, end.extent * math.prod(c.extent for c in counts)) for end, counts in sides
        )
        possible = aligned and self.near.step == itemsize and len(self.middle) <= 3 and longest < INDEX_LIMIT
        return self if possible and self._tensor_map(1, CHUNK).if_possible() else None

    @property
    def _outer_axes(self) -> list[Middle | End]:
        return [*self.middle, self.far]

    @property
    def grain(self) -> int:
        """Of `costs.Lines`."""
        runs = self.near.extent * self.near.step * (self.near.outer != Count())
        return math.gcd(LINE, runs, *(axis.step for axis in self._outer_axes))

    @property
    def can_interleave(self) -> bool:
        return not self.middle and self.far.size % FILTER_BLOCK == self.far.group_step % FILTER_BLOCK == 0

    def _tensor_map(self, lines: int, width: int) -> TensorMap:
        itemsize, axes = self.near.step, self._outer_axes
        shape, strides = (self.near.size, *(axis.size for axis in axes)), tuple(axis.step for axis in axes)
        box = width // itemsize, *[1] * len(self.middle), lines
        return TensorMap(self.source, itemsize, shape, strides, box, (1,) * len(box), width)

    def loaded(self, gemm: GemmConfig, factor: int) -> Loaded:
        boxes, sides = gemm.boxes(factor), []
        assert boxes.lines <= _MOST_BOX
        for end, counts in (
            (self.near, [m.near for m in self.middle]),
            (self.far, [m.far for m in self.middle]),
        ):
            length = end.extent * math.prod(count.extent for count in (*counts, end.outer))
            dims = [SpatialDim(divisor(c.extent), c.scale, c.shift, 0, c.slot_scale) for c in counts]
            sides.append([Side(length, divisor(end.extent), 1, end.outer.scale), dims])
        header = Matrix(self.source, self.near.group_step, False, self.far.group_step)
        records = [header, sides if gemm.transposed[factor] else sides[::-1]]
        described = self._tensor_map(boxes.lines, boxes.width)
        if factor and gemm.interleaved:
            return Loaded(Feed(INTERLEAVED, 0), records, tensor_maps.interleaved(described))
        return Loaded(Feed(TILED, len(self.middle)), records, described)


def _channels(factor: Factor) -> End | None:
    (_, groups, channels, *_), (_, group_step, step, *_) = factor.view.shape, factor.view.strides
    step = step if channels > 1 else group_step
    if not factor.conversion.copies or (groups > 1 and group_step != channels * step):
        return None
    return End(groups * channels, step, channels, channels * (groups > 1))


def channels_last(factor: Factor) -> Tiled | None:
    """Its far side counts the pixels of all the images."""
    view, channels = factor.view, _channels(factor)
    pixels = coalesce(dimensions(view, *spatial_axes(view), 0)) or dimensions(view, 0)
    if not channels or len(pixels) > 1:
        return None
    ((count, (step, _)),) = pixels
    return Tiled(factor.source, view.alignment, channels, End(count, step, count)).if_possible(
        view.dtype.itemsize
    )


def channels_first(factor: Factor, axes: int, length: int) -> Tiled | None:
    """Its near side counts the pixels of the last `axes`, with zeros up to `length`, and then the others."""
    view, channels, every = factor.view, _channels(factor), list(spatial_axes(factor.view))
    row = coalesce(dimensions(view, *every[:axes]))
    others = [*coalesce(dimensions(view, *every[axes:])), *dimensions(view, 0)]
    if not channels or len(row) != 1:
        return None
    middle = tuple(Middle(size, step, Count(size, 1)) for size, (step, _) in others)
    near = End(row[0].extent, row[0].steps[0], length)
    return Tiled(factor.source, view.alignment, near, channels, middle).if_possible(view.dtype.itemsize)
