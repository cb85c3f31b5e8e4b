"""Tiles of dynamic shape: their commands serve every image size, so a new one takes next to no planning.

They learn the size at run time: see `dynamic_copies` and `dynamic_indirection`. They give the same bits as
the static tiles that are planned for one size, which are somewhat faster.
"""

import array
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Split, Strided, TileGrid
from numcol.cpu.conv.direct.dynamic_copies import ARRAY_DIMS, AXES, TILE_INDEX, ArrayDim
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import RESULT, Addresses

# A tile that cannot shrink tries these eighths of the usual extent, until an axis's end wastes little.
_EIGHTHS, _LITTLE_WASTE = (8, 7, 9, 6, 10, 5), 1.06
_ROW_FACTOR = 3  # times a square tile's row: channels-first images copy faster in long rows
_MOST_KEPT = 32  # tiles cached per pass
_PLANNING_WORK = 48 << 20  # planning a tile takes as long as so much work
_HALO = 0.5  # a tile's halo costs about so many more windows along each axis


def _extent(size: int, usual: int) -> int:
    choices = (ceil_div(usual * eighths, 8) for eighths in _EIGHTHS)
    return min(choices, key=lambda extent: max(round_up(size, extent), size * _LITTLE_WASTE))


def _usual_extents(windows: Sequence[int], most: int) -> tuple[int, ...]:
    """Extents of about `most` windows in all, from a small set so that image sizes share them."""
    found: tuple[int, ...] = ()
    for axis in range(len(windows) - 1, -1, -1):
        usual = most if axis <= 1 else min(round(_ROW_FACTOR * most ** (1 / axis)), most)
        usual >>= max(usual // windows[axis], 1).bit_length() - 1
        found, most = (usual, *found), max(most // usual, 1)
    return found


def invariant_steps(array: Strided) -> tuple[int, ...]:
    """The steps of a group, a channel and a pixel, if the channels are last: no size changes them."""
    group, channel, *_, row = array.steps
    return (group, channel, row) if max(abs(group), abs(channel)) <= abs(row) else ()


class DynamicTile:
    """`sizes` are a tile's groups, filters and windows; `splits` are of the first two. The buffers that are
    `copied` are not shifted, since the copies find their own place."""

    def __init__(
        self, plan: ConvPlan, splits: Sequence[Split], sizes: Sequence[int],
        write: Callable[[Commands, Box], None], copied: Sequence[int],
    ) -> None:  # fmt: skip
        self._windows, windows = sizes[FIRST_PIXEL:], [*map(range, sizes[FIRST_PIXEL:])]
        grid = TileGrid(plan, splits, lambda commands, box: write(commands, [*box, *windows]), False)
        grid.shifts[:, copied], grid.shifts[:, TILE_INDEX] = 0, np.arange(len(grid))
        (groups, filters, channels), filter_tiles = plan.weight.shape[:3], sum(splits[-1].counts)
        self._runner = grid.repeater(np.arange(len(grid)) // filter_tiles, TILE_INDEX)
        self._tiles, by_groups = len(grid), (filter_tiles, len(grid) // filter_tiles, 0, groups)
        self._plain = by_groups, (1, 1, 0, channels), (1, filter_tiles, 0, filters)

    def runner(self, view: PassView, work: int, shrinks: bool) -> Run:
        """Fills in the `ArrayDim`s for one size. With `shrinks`, tiles split each axis evenly."""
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
            moved = list(addresses)
            moved[TILE_INDEX], moved[ARRAY_DIMS] = 0, words.buffer_info()[0]
            moved[RESULT] += result.offset
            runner(moved, stream)

        return run


class DynamicPass:
    """Caches one pass's tiles of about `most` windows, which `make` plans. Where tiles cannot shrink, the
    best cached one serves until its wasted work would have paid for planning a better one."""

    def __init__(
        self, make: Callable[[Sequence[int]], DynamicTile], most: int, shrinks: bool, skips: bool
    ) -> None:
        self._make, self._most, self._shrinks, self._wasted = make, most, shrinks, 0.0
        self._kept: dict[tuple[int, ...], DynamicTile] = {}
        self.skips = skips  # the padding

    def _choose(self, windows: Sequence[int], work: int) -> DynamicTile:
        def cost(extents: Sequence[int]) -> float:
            return math.prod(map(ceil_div, windows, extents)) * math.prod(own + _HALO for own in extents)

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
