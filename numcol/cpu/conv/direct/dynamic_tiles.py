"""Tiles that serve every image size, so that a new one takes next to no planning.

A *stencil* is the script of a tile that learns the image's size only when it runs, from a short list of its
axes: see `clipping` and `fitting`. The sums have the same bits as those of tiles that are fitted to the
image beforehand, which are somewhat faster.
"""

import array
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common.elementwise import Conversion
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView
from numcol.cpu.conv.common.schedule import Box, CommandList, Run, Split, Strided, TileGrid, round_up
from numcol.cpu.conv.common.staging import StagingBuffer
from numcol.cpu.conv.direct import dynamic_copies
from numcol.cpu.conv.direct.dynamic_copies import ARRAY_DIMS, AXES, TILE_INDEX, ArrayDim, TileDim
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import RESULT, Addresses

_EIGHTHS = 8, 7, 9, 6, 10, 5  # of the usual extent: the first that wastes little at an axis's end is taken
_LITTLE_WASTE = 1.06
_ROW_FACTOR = 3  # rows are longer than a square's, for the sake of planar images
_MOST_SLICES = 16
_MOST_KEPT = 32  # for a pass
_PLANNING_WORK = 48 << 20  # planning a stencil takes as long as so much work
_HALO = 0.5  # a tile's halo costs about so many more windows along each axis


def _extent(size: int, usual: int) -> int:
    choices = (ceil_div(usual * eighths, 8) for eighths in _EIGHTHS)
    return min(choices, key=lambda extent: max(round_up(size, extent), size * _LITTLE_WASTE))


def _usual_extents(windows: Sequence[int], most: int) -> tuple[int, ...]:
    """Of a tile of about `most` windows. There are few answers for all image sizes."""
    found: tuple[int, ...] = ()
    for axis in range(len(windows) - 1, -1, -1):
        usual = most if axis <= 1 else min(round(_ROW_FACTOR * most ** (1 / axis)), most)
        usual >>= max(usual // windows[axis], 1).bit_length() - 1
        found, most = (usual, *found), max(most // usual, 1)
    return found


def invariant_steps(array: Strided) -> tuple[int, ...]:
    """Those of the groups, the channels and a row, if the channels are last: then every size has the same."""
    group, channel, *_, row = array.steps
    return (group, channel, row) if max(abs(group), abs(channel)) <= abs(row) else ()


def copy_in(
    commands: CommandList,
    view: PassView,
    how: Conversion,
    sizes: Sequence[int],
    copy: StagingBuffer,
    zeros: bool,
) -> None:
    steps, slices = copy.array.steps, copy.slices
    if math.prod(len(own.starts) for own in slices) > _MOST_SLICES:
        raise Unsuitable
    for chosen in itertools.product(*(enumerate(own.starts) for own in slices)):
        dims = [TileDim(axis, copy.shape[axis], steps[axis], sizes[axis]) for axis in range(FIRST_PIXEL)]
        for axis, (own, dim, (_, start)) in enumerate(
            zip(slices, view.dims, chosen, strict=True), FIRST_PIXEL
        ):
            dims.append(TileDim(axis, own.length, steps[axis], sizes[axis] * dim.stride, start, own.step))
        target = copy.array.at([*[0] * len(dims), *(which for which, _ in chosen)])
        dynamic_copies.copy(commands, how, target, view.image, dims, inward=True, clears=zeros)


def copy_out(
    commands: CommandList,
    view: PassView,
    dtype: np.dtype,
    sizes: Sequence[int],
    shape: Sequence[int],
    own: Strided,
) -> None:
    dims = [
        TileDim(AXES + axis, *side) for axis, side in enumerate(zip(shape, own.steps, sizes, strict=True))
    ]
    dynamic_copies.copy(commands, Conversion(dtype, dtype), own, view.outputs[0], dims, inward=False)


class DynamicTile:
    """`sizes` are a tile's groups, filters and windows, and `cuts` are of the first two. The clipped copies
    find their own place in the buffers that are `copied`."""

    def __init__(
        self, plan: ConvPlan, splits: Sequence[Split], sizes: Sequence[int],
        write: Callable[[CommandList, Box], None], copied: Sequence[int],
    ) -> None:  # fmt: skip
        self._windows, windows = sizes[FIRST_PIXEL:], [*map(range, sizes[FIRST_PIXEL:])]
        grid = TileGrid(
            plan, splits, lambda commands, box: write(commands, [*box, *windows]), prefetches_arrays=False
        )
        grid.shifts[:, copied], grid.shifts[:, TILE_INDEX] = 0, np.arange(len(grid))
        (groups, filters, channels), filter_tiles = plan.weight.shape[:3], sum(splits[-1].counts)
        self._runner = grid.repeater(np.arange(len(grid)) // filter_tiles, TILE_INDEX)
        self._tiles, by_groups = len(grid), (filter_tiles, len(grid) // filter_tiles, 0, groups)
        self._plain = by_groups, (1, 1, 0, channels), (1, filter_tiles, 0, filters)

    def runner(self, view: PassView, work: int, shrinks: bool) -> Run:
        """If it `shrinks`, the tiles cut each axis evenly."""
        image, result, (groups, channels, filters) = view.image, view.outputs[0], self._plain
        pixels = [*groups, image.steps[GROUP], 0, *channels, image.steps[CHANNEL], 0]
        outputs = [*groups, result.steps[GROUP], 0, *filters, result.steps[CHANNEL], 0]
        counts = [-(-dim.windows // most) for dim, most in zip(view.dims, self._windows, strict=True)]
        period = total = self._tiles * math.prod(counts)
        for axis, (dim, most, tiles) in enumerate(zip(view.dims, self._windows, counts, strict=True)):
            period, slack = period // tiles, most + -dim.windows // tiles if shrinks else 0
            at = FIRST_PIXEL + axis
            pixels += period, tiles, dim.before, view.sizes[axis], image.steps[at], slack * dim.stride
            outputs += period, tiles, 0, dim.windows, result.steps[at], slack
        unused = ArrayDim() * (AXES - FIRST_PIXEL - len(counts))
        words = array.array("q", [*pixels, *unused, *outputs, *unused, *ArrayDim()])
        runner = self._runner(total, work)

        def run(addresses: Addresses, stream: int) -> None:
            own = list(addresses)
            own[TILE_INDEX], own[ARRAY_DIMS], own[RESULT] = (
                0,
                words.buffer_info()[0],
                own[RESULT] + result.offset,
            )
            runner(own, stream)

        return run


class DynamicPass:
    """The stencils of one pass, which `make` plans for tiles of about `most` windows. Where they cannot
    shrink, the best of them serves until what they waste has paid for a better one."""

    def __init__(
        self, make: Callable[[Sequence[int]], DynamicTile], most: int, shrinks: bool, skips: bool
    ) -> None:
        self._make, self._most, self._shrinks, self._wasted = make, most, shrinks, 0.0
        self._kept: dict[tuple[int, ...], DynamicTile] = {}
        self.skips = skips  # the padding

    def _choose(self, windows: Sequence[int], work: int) -> DynamicTile:
        def cost(extents: Sequence[int]) -> float:
            return math.prod(
                ceil_div(size, own) * (own + _HALO) for size, own in zip(windows, extents, strict=True)
            )

        wanted, kept = _usual_extents(windows, self._most), self._kept
        if not self._shrinks:
            wanted = tuple(map(_extent, windows, wanted))
        if wanted in kept:
            return kept[wanted]
        if kept and not self._shrinks:
            best = min(kept, key=cost)
            self._wasted += max(cost(best) / cost(wanted) - 1, 0) * work
            if self._wasted < _PLANNING_WORK:
                return kept[best]
        tile = self._make(wanted)
        self._kept, self._wasted = dict([*kept.items(), (wanted, tile)][-_MOST_KEPT:]), 0.0
        return tile

    def runner(self, view: PassView, work: int) -> Run:
        return self._choose(view.windows, work).runner(view, work, self._shrinks)
