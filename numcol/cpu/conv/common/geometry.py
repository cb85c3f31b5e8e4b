"""One pass of a plan, as the tiled paths see it. The batch is one more axis of pixels, with one tap."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath, tiles
from numcol.core.axes import LoopDim, coalesce, contiguous_strides
from numcol.cpu.conv.common.schedule import Split, Strided, split_axis, turns
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, PACKED, RESULT, WEIGHT

GROUP, CHANNEL, FIRST_PIXEL = range(3)  # the axes of an image; in an output, filters take the channels' place
_FEW_TAPS = 64  # each tap that is staged separately adds kinds of tile
_ROW_OVERHEAD = 32  # starting a row of a tile costs about as much as so many pixels


def windows_inside(dim: PassDim, size: int, tap: int = 0) -> tuple[int, int]:
    """The range of the windows that have this tap among `size` pixels, and not in the padding."""
    return indexmath.steps_within(tap * dim.dilation - dim.before, dim.stride, 0, size, dim.windows)


class PassView(NamedTuple):
    dims: tuple[PassDim, ...]  # the batch first, then as the axes lie in the image, outermost first
    sizes: tuple[int, ...]
    border: int
    image: Strided  # (groups, channels, *pixels)
    weight: Strided  # (groups, filters, channels, *taps)
    outputs: tuple[Strided, ...]  # the result, then the operands: (groups, filters, *windows)
    tap_places: tuple[range, ...]  # summed over the axes, they give a tap's flat index in the weight

    @property
    def tap_numbers(self) -> list[np.ndarray]:
        return [np.arange(each.start, each.stop, each.step) for each in self.tap_places]

    @property
    def windows(self) -> list[int]:
        return [dim.windows for dim in self.dims]

    @property
    def taps(self) -> int:
        return math.prod(dim.kernel for dim in self.dims)

    @property
    def has_zeros(self) -> bool:
        """Whether any tap falls in constant padding."""
        return self.border == indexmath.CONSTANT and self.is_padded

    @property
    def is_padded(self) -> bool:
        return any(map(PassDim.is_padded, self.dims, self.sizes))

    def inside(self, axis: int) -> range:
        """The windows that have no tap in the padding."""
        dim = self.dims[axis]
        return range(*windows_inside(dim, self.sizes[axis] - indexmath.span(dim.kernel, dim.dilation) + 1))

    @property
    def share_inside(self) -> float:
        """The fraction of all windows' taps that fall inside the image."""
        share = 1.0
        for dim, size in zip(self.dims, self.sizes, strict=True):
            inside = (range(*windows_inside(dim, size, tap)) for tap in range(dim.kernel))
            share *= sum(map(len, inside)) / (dim.kernel * dim.windows)
        return share

    def _alike(self, axis: int, extent: int) -> list[range]:
        """Ranges of windows within which tiles are of one kind. Taps more than two tiles apart are staged
        separately, so there it is enough that no tap crosses the image's edge."""
        dim = self.dims[axis]
        far_apart = dim.dilation >= 2 * extent * dim.stride and dim.kernel <= _FEW_TAPS
        if self.border != indexmath.CONSTANT or not far_apart:
            return [self.inside(axis)]
        edges = {0, dim.windows}.union(*(windows_inside(dim, self.sizes[axis], t) for t in range(dim.kernel)))
        return [range(*pair) for pair in itertools.pairwise(sorted(edges))]

    def pixels_read(self, extents: Sequence[int]) -> list[int]:
        """About how many pixels of each axis so many windows need."""
        return [
            min(count * dim.kernel, indexmath.reach(count, dim.kernel, dim.stride, dim.dilation))
            for dim, count in zip(self.dims, extents, strict=True)
        ]

    def tile_extents(self, most_windows: int, most_pixels: int, least_windows: int) -> list[int]:
        """A box with long rows and a small halo. If the limits conflict, `least_windows` wins."""
        most_pixels = max(most_pixels, 8 * self.taps)  # so that even a huge window leaves a tile several

        def fits(extents: Sequence[int]) -> bool:
            windows = math.prod(extents)
            fitting = windows <= most_windows and math.prod(self.pixels_read(extents)) <= most_pixels
            return fitting or windows < 2 * least_windows

        def cost(extents: Sequence[int]) -> float:
            *outer, row = self.pixels_read(extents)
            return math.prod(outer) * (row + _ROW_OVERHEAD) / math.prod(extents)

        return tiles.shrink(self.windows, fits, cost)

    def pixel_splits(self, extents: Sequence[int], stops: Sequence[int] = ()) -> list[Split]:
        """Any tile that reaches past one of the `stops` is a kind of its own."""
        splits = []
        for axis, (dim, extent) in enumerate(zip(self.dims, extents, strict=True)):
            steps = {output.buffer: output.steps[FIRST_PIXEL + axis] for output in self.outputs}
            steps[IMAGE] = dim.stride * self.image.steps[FIRST_PIXEL + axis]
            stop = stops[axis] if stops else dim.windows
            alike = (range(same.start, min(same.stop, stop)) for same in self._alike(axis, extent))
            splits.append(split_axis(dim.windows, extent, steps, *alike))
        return splits

    def count_tiles(self, extents: Sequence[int]) -> int:
        return math.prod(map(indexmath.ceil_div, self.windows, extents))


def _coalesced(view: PassView, axis: int) -> PassView:
    """Merges an axis into the next, if both are pointwise and they continue each other in every array."""
    at, arrays, pair = FIRST_PIXEL + axis, (view.image, *view.outputs), []
    for index in axis + 1, axis:
        dim = view.dims[index]
        if (dim.kernel, dim.stride, dim.before, dim.windows) != (1, 1, 0, view.sizes[index]):
            return view
        pair.append(LoopDim(dim.windows, tuple(array.steps[FIRST_PIXEL + index] for array in arrays)))
    windows, tap = turns(pair), view.tap_places[axis][0] + view.tap_places[axis + 1][0]
    if coalesce(pair) != coalesce([LoopDim(windows, pair[0].steps)]):
        return view
    image, *outputs = (array.with_steps(*array.steps[:at], *array.steps[at + 1 :]) for array in arrays)
    weight = view.weight.with_steps(*view.weight.steps[: at + 1], *view.weight.steps[at + 2 :])
    dims = *view.dims[:axis], view.dims[axis + 1]._replace(windows=windows), *view.dims[axis + 2 :]
    sizes = *view.sizes[:axis], windows, *view.sizes[axis + 2 :]
    places = *view.tap_places[:axis], range(tap, tap + 1), *view.tap_places[axis + 2 :]
    return PassView(dims, sizes, view.border, image, weight, tuple(outputs), places)


class Phases(NamedTuple):
    """Passes that differ only in their first tap and first output: the phases of a transpose's stride."""

    view: PassView  # of the first
    passes: list[Pass]

    def shifts(self, plan: ConvPlan, tap_step: int) -> dict[int, np.ndarray]:
        """For each buffer, every pass's offset from the first pass's."""
        firsts = np.array([[(c.first_tap, c.first_output) for c in dims] for dims in self.passes])
        taps, outputs = (firsts - firsts[0]).transpose(2, 0, 1)
        views = {RESULT: plan.result, **dict(enumerate(plan.operands, FIRST_OPERAND))}
        shifts = {buffer: outputs @ view.strides[3:] for buffer, view in views.items()}
        return shifts | {PACKED: taps @ contiguous_strides(plan.weight.shape[3:], tap_step)}


def phases(plan: ConvPlan) -> list[Phases]:
    found = collections.defaultdict(list)
    for dims in plan.passes:
        found[tuple((*dim[:5], dim.tap_stride, dim.output_stride) for dim in dims)].append(dims)
    return [Phases(view_of(plan, passes[0]), passes) for passes in found.values()]


def with_rising_taps(plan: ConvPlan) -> tuple[ConvPlan, int]:
    """The same convolution, with its weight reversed along the axes where the taps run backwards; and how
    far that moves the weight's address. Packed, such taps then continue each other as their pixels do."""
    shape, strides, passes, shift = plan.weight.shape, [*plan.weight.strides], [*map(list, plan.passes)], 0
    for axis, size in enumerate(shape[3:]):
        if passes[-1][axis].tap_stride < 0:
            shift, strides[3 + axis] = shift + (size - 1) * strides[3 + axis], -strides[3 + axis]
            for dims in passes:
                dim = dims[axis]
                dims[axis] = dim._replace(first_tap=size - 1 - dim.first_tap, tap_stride=-dim.tap_stride)
    weight = plan.weight._replace(strides=tuple(strides))
    return plan._replace(weight=weight, passes=tuple(map(tuple, passes))), shift


def view_of(plan: ConvPlan, dims: Pass, *, coalesces: bool = True) -> PassView:
    image, weight = plan.image, plan.weight
    order = sorted(range(3, 3 + len(dims)), key=lambda axis: -abs(image.strides[axis]) or -math.inf)
    along = [(axis, dims[axis - 3]) for axis in order]

    def output(buffer: int, view: View) -> Strided:
        start, steps = 0, [*view.strides[1:3], view.strides[0]]
        for axis, dim in along:
            start += dim.first_output * view.strides[axis]
            steps.append(dim.output_stride * view.strides[axis])
        return Strided(buffer, start, tuple(steps))

    first_tap, tap_steps, numbers = 0, [*weight.strides[:3], 0], [range(1)]
    for axis, dim in along:
        first_tap += dim.first_tap * weight.strides[axis]
        tap_steps.append(dim.tap_stride * weight.strides[axis])
        step = math.prod(weight.shape[axis + 1 :])
        first, stride = dim.first_tap * step, dim.tap_stride * step
        numbers.append(range(first, first + dim.kernel * stride, stride))
    view = PassView(
        (PassDim(1, 1, 1, 0, image.shape[0]), *[dim for _, dim in along]),
        operator.itemgetter(0, *order)(image.shape),
        plan.border,
        Strided(IMAGE, 0, operator.itemgetter(1, 2, 0, *order)(image.strides)),
        Strided(WEIGHT, first_tap, tuple(tap_steps)),
        (output(RESULT, plan.result), *map(output, itertools.count(FIRST_OPERAND), plan.operands)),
        tuple(numbers),
    )
    return functools.reduce(_coalesced, reversed(range(len(dims) * coalesces)), view)
