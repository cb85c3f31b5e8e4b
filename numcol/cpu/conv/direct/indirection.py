"""A direct convolution's products: from a tile's pixels and weights, the tables and the calls of a kernel.

Where the kernel's rows are windows, those that see the same taps go together, so constant padding is neither
copied nor multiplied. Where its vectors run along pixels, short rows go end to end, and the sums that fall
between them are dropped.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import igemm, schedule
from numcol.cpu.conv.common.configs import DEPTHWISE, Config
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView
from numcol.cpu.conv.common.igemm import KLoop, Region, RowBlocks, offsets
from numcol.cpu.conv.common.interpreter import SCRATCH
from numcol.cpu.conv.common.packing import Panels
from numcol.cpu.conv.common.register_epilogue import RegisterEpilogue
from numcol.cpu.conv.common.schedule import Box, CommandList, Loop, Strided, TileGrid, round_up
from numcol.cpu.conv.common.staging import PixelAccess
from numcol.cpu.conv.direct import amx, depthwise, dynamic_indirection
from numcol.cpu.conv.direct.depthwise import Rows, WindowShape
from numcol.jit import host
from numcol.ops.conv.plan import PassDim

_MOST_REGIONS = 64  # beyond this, most would be too small to fill the microkernel


class Factors(NamedTuple):
    """Of a tile, for some of the channels."""

    access: PixelAccess
    panels: Panels  # in which the weights lie
    weights: Strided
    channels: int


def _tap_ranges(dim: PassDim, size: int, windows: range) -> Iterator[tuple[slice, slice]]:
    """Stretches of the windows, each with the taps that it has inside the image."""
    positions = np.arange(windows.start, windows.stop) * dim.stride - dim.before
    ends = np.minimum(
        np.maximum((np.array([[0], [size]]) - positions - 1) // dim.dilation + 1, 0), dim.kernel
    )
    edges = [0, *((ends[:, 1:] != ends[:, :-1]).any(0).nonzero()[0] + 1).tolist(), len(windows)]
    for start, stop in itertools.pairwise(edges):
        yield slice(start, stop), slice(*ends[:, start].tolist())


def _count_regions(view: PassView) -> int:
    """At most. Only windows at the border lose taps, and no two stretches of them lose the same."""
    return math.prod(
        min(dim.windows - len(view.inside(axis)), 2 * dim.kernel) + 1 for axis, dim in enumerate(view.dims)
    )


def skips_padding(view: PassView, config: Config) -> bool:
    return not config.joins_rows and view.has_zeros and _count_regions(view) <= _MOST_REGIONS


def _joined_rows(windows: Sequence[int], steps: Sequence[int], width: int) -> tuple[int, int]:
    """From which axis on the windows go as one run, in pieces of `width` bytes, and the run's length.

    Joining rows wastes the halo between them, and parting them wastes the end of each one's last piece.
    """
    spans = [(count - 1) * step for count, step in zip(windows, steps, strict=True)]
    runs = [
        (first_joined, round_up(sum(spans[first_joined:]) + 1, width)) for first_joined in range(len(windows))
    ]
    return min(runs, key=lambda each: math.prod(windows[: each[0]]) * each[1])


def _outer_loops(
    windows: Sequence[int], groups: int, arrays: Sequence[Strided], weights: Strided
) -> list[Loop]:
    """Through the rows that are not joined, and through the groups."""
    loops = [
        (count, *(0 if array is weights else array.steps[axis] for array in arrays))
        for axis, count in enumerate(windows, FIRST_PIXEL)
    ]
    return [*reversed(loops), (groups, *(array.steps[GROUP] for array in arrays))]


class Multiplier:
    """For the tiles of one job. A box has their groups, filters and windows."""

    def __init__(self, view: PassView, panels: Panels, chunk: int, skips: bool) -> None:
        """Each call of the kernel sums a `chunk` of the channels. Padding is skipped only with `skips`."""
        config = panels.config
        self.shape = config.shape.for_sums_of(view.taps * chunk, ceil_div(panels.channels, chunk))
        self.view, self.config, self.skips = view, config, skips and skips_padding(view, config)
        self.window = (
            depthwise.window_shape(config.shape.dtype, view.dims) if config.kernel == DEPTHWISE else None
        )
        self.is_dynamic = False  # whether the tile is a stencil
        self._row_blocks: dict[object, RowBlocks] = {}

    def _terms(self, factors: Factors) -> KLoop:
        """The innermost loop takes the channels; where there is one, runs of taps take its place."""
        access, panels = factors[:2]
        if panels.channels > 1:
            return KLoop(factors.channels, access.first.steps[CHANNEL], panels.channel_step)
        for pixels, numbers in zip(access.taps[::-1], self.view.tap_numbers[::-1], strict=True):
            if len(pixels) > 1:
                return KLoop(1, int(pixels[1] - pixels[0]), int(numbers[1] - numbers[0]) * panels.tap_step)
        return KLoop(1, 0, 0)

    def _row(self, factors: Factors) -> int:
        """The terms in a row of taps."""
        return factors.channels * self.view.dims[-1].kernel

    def _regions(self, factors: Factors, windows: Box, sums: Strided) -> Iterator[Region]:
        view, access, axes = self.view, factors.access, []
        for axis, span in enumerate(windows):
            dim, inside, rows = view.dims[axis], view.inside(axis), np.arange(len(span))
            whole = (
                self.is_dynamic or not self.skips or (inside.start <= span.start and span.stop <= inside.stop)
            )
            stretches = [(slice(None), slice(None))] if whole else _tap_ranges(dim, view.sizes[axis], span)
            steps = access.first.steps[FIRST_PIXEL + axis], sums.steps[FIRST_PIXEL + axis]
            terms = access.taps[axis], view.tap_numbers[axis] * factors.panels.tap_step
            axes.append([
                (*(rows[some] * step for step in steps), *(term[taps] for term in terms))
                for some, taps in stretches
            ])  # fmt: skip
        for chosen in itertools.product(*axes):
            yield Region._make(map(offsets, zip(*chosen, strict=True)))

    def _depthwise_rows(
        self, grid: TileGrid, window: WindowShape, factors: Factors, windows: Box, sums: Strided
    ) -> Rows:
        (*outer, span), dim = windows, self.view.dims[-1]
        low, high = 0, (len(span) - 1) * window.advance + window.width
        if self.skips and not self.is_dynamic:
            start = span.start * dim.stride - dim.before
            low, high = indexmath.steps_within(start, dim.dilation, 0, self.view.sizes[-1], high)
        first_tap = self.view.tap_numbers[-1][0] * factors.panels.tap_step
        regions = (
            region._replace(right_terms=region.right_terms + first_tap)
            for region in self._regions(factors, outer, sums)
        )
        row = depthwise.Row(len(span), low, high - low, *self._terms(factors)[1:], sums.steps[-1])
        return depthwise.plan_rows(grid, window, regions, row)

    def by_windows(
        self,
        commands: CommandList,
        factors: Factors,
        box: Box,
        sums: Strided,
        fused: RegisterEpilogue,
        adds: bool,
    ) -> None:
        (groups, filters, *windows), pixels = box, factors.access.first
        operands = pixels, factors.weights, sums
        loops = self.config.loops((len(groups), len(filters)), *operands, fused.bias or schedule.zeros(2))
        inner, *outer = sorted(loops, key=lambda loop: loop[0] == 1)
        terms, window = self._terms(factors), self.window
        call: Callable[..., None] = commands.call
        if self.is_dynamic:
            traversal = (
                (0, window.advance, window.pending, window.steps) if window else (self.shape.rows, 0, 0, 0)
            )
            call = dynamic_indirection.TableWriter(
                commands, self.view, [*map(len, windows)], factors.access, terms, factors.panels.tap_step,
                self.skips, traversal,
            ).call  # fmt: skip
        if window:
            rows = self._depthwise_rows(commands.grid, window, factors, windows, sums)
            rows.multiply(commands, operands, inner, outer, fused, call)
            return
        places = windows if self.skips else map(len, windows)
        key = *places, terms, factors.panels.tap_step, pixels.steps, sums.steps
        if key not in self._row_blocks:
            regions = self._regions(factors, windows, sums)
            self._row_blocks[key] = igemm.row_blocks(
                commands.grid, self.shape, regions, terms, self._row(factors)
            )
        self._row_blocks[key].multiply(commands, operands, inner, outer, fused, adds, call)

    def by_filters(self, commands: CommandList, factors: Factors, box: Box) -> Strided:
        """Tells where the sums are."""
        (access, panels, weights, _), shape = factors, self.config.shape
        groups, filters, *windows = map(len, box)
        width, steps = shape.vectors * host.VECTOR_BYTES, access.first.steps[FIRST_PIXEL:]
        first_joined, run = _joined_rows(windows, steps, width)
        outer_steps, plane = schedule.dense_steps(windows[:first_joined], reversed(range(first_joined)), run)
        sums_steps = filters * plane, plane, *outer_steps, *steps[first_joined:]
        sums = Strided(SCRATCH, commands.allocate(groups * filters * plane), sums_steps)
        key = *windows, filters
        if key not in self._row_blocks:
            length, pixel_step, weight_step = self._terms(factors)
            taps = offsets(self.view.tap_numbers) * panels.tap_step, offsets(access.taps)
            regions = [
                Region(
                    start * weights.steps[CHANNEL] + rows * shape.dtype.itemsize,
                    (start + rows) * plane,
                    *taps,
                )
                for start in range(0, filters, shape.rows)
                for rows in [np.arange(min(shape.rows, filters - start))]
            ]
            terms = KLoop(length, weight_step, pixel_step)
            self._row_blocks[key] = igemm.row_blocks(
                commands.grid, self.shape, regions, terms, self._row(factors)
            )
        operands = weights, access.first, sums
        outer = _outer_loops(windows[:first_joined], groups, operands, weights)
        self._row_blocks[key].multiply(commands, operands, (run // width, 0, width, width), outer)
        return sums

    def by_amx(self, commands: CommandList, factors: Factors, box: Box) -> Strided:
        """Tells where the sums are."""
        (access, panels, weights, channels), shape, pixels = (
            factors,
            self.config.shape,
            factors.access.first,
        )
        assert shape.dot
        groups, filters, *windows = map(len, box)
        steps, count = pixels.steps[FIRST_PIXEL:], ceil_div(filters, self.config.filters)
        first_joined, run = _joined_rows(windows, steps, amx.ROWS * steps[-1])
        rows, width = run // steps[-1], count * panels.channel_step
        (*outer_steps, plane), size = schedule.dense_steps(
            [*windows[:first_joined], groups], [*reversed(range(first_joined)), first_joined], rows * width
        )
        joined = (step // steps[-1] * width for step in steps[first_joined:])
        sums = Strided(SCRATCH, commands.allocate(size), (plane, shape.dtype.itemsize, *outer_steps, *joined))
        commands.allocate(max(amx.ROWS * steps[-1] - size, 0))  # the last block reads past the pixels
        starts = np.arange(0, channels, amx.SIDE)
        lefts = offsets([*access.taps, starts * pixels.steps[CHANNEL]])
        rights = offsets([offsets(self.view.tap_numbers) * panels.tap_step, starts * panels.channel_step])
        operands = pixels, weights, sums
        outer = _outer_loops(windows[:first_joined], groups, operands, weights)
        amx.multiply(
            commands,
            shape.dot,
            operands,
            np.column_stack([lefts, rights]),
            rows // amx.ROWS,
            (count, panels.panel_bytes),
            outer,
        )
        return sums
