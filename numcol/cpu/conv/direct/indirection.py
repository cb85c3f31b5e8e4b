"""Writes the indirection tables of a direct convolution's tile, and the commands that multiply.

Where the kernel's rows are windows, those that see the same taps form a *region*, so constant padding is
neither copied nor multiplied. Where its vectors run along pixels, short rows of pixels go end to end.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.cpu.conv.common.configs import Config
from numcol.cpu.conv.common.epilogue import Fused
from numcol.cpu.conv.common.geometry import CHANNEL, FIRST_PIXEL, GROUP, PassView
from numcol.cpu.conv.common.igemm import KLoop, Region, RowBlocks, row_blocks
from numcol.cpu.conv.common.interpreter import SCRATCH
from numcol.cpu.conv.common.packing import Panels
from numcol.cpu.conv.common.schedule import ONCE, Box, Commands, Strided, TileGrid, dense_steps, zeros
from numcol.cpu.conv.common.staging import PixelAccess
from numcol.cpu.offsets import outer_sum
from numcol.jit import host
from numcol.ops.conv.plan import PassDim

_MOST_REGIONS = 64  # beyond this, most would be too small to fill the microkernel
_COPY_TERMS = 12  # copying a sum to the result takes as long as adding so many terms


class Chunk(NamedTuple):
    """What one command multiplies: a tile, for some of its channels."""

    box: Box  # groups, filters and windows
    channels: int
    access: PixelAccess
    panels: Panels  # in which the weights lie
    weights: Strided
    sums: Strided
    fused: Fused
    adds: bool  # to the sums of earlier chunks
    takes_turns: bool = True  # whether all its panels meet one row block before the next


def _tap_ranges(dim: PassDim, size: int, windows: range) -> Iterator[tuple[slice, slice]]:
    """Splits the windows into ranges that have the same taps inside the image: (windows, taps) for each."""
    positions = np.arange(windows.start, windows.stop) * dim.stride - dim.before
    first_taps = (np.array([[0], [size]]) - positions - 1) // dim.dilation + 1  # at or past each edge
    ends = np.minimum(np.maximum(first_taps, 0), dim.kernel)
    edges = [0, *((ends[:, 1:] != ends[:, :-1]).any(0).nonzero()[0] + 1).tolist(), len(windows)]
    for start, stop in itertools.pairwise(edges):
        yield slice(start, stop), slice(*ends[:, start].tolist())


def clipped_axes(view: PassView, config: Config) -> int:
    """Along how many of the first axes constant padding is skipped: all, all but the last, or none."""
    if config.joins_rows or not view.has_zeros:
        return 0
    # Only windows at the border lose taps, and no two ranges of them lose the same.
    regions = [min(d.windows - len(view.inside(axis)), 2 * d.kernel) + 1 for axis, d in enumerate(view.dims)]
    if math.prod(regions) <= _MOST_REGIONS:
        return len(regions)
    return len(regions) - 1 if 1 < math.prod(regions[:-1]) <= _MOST_REGIONS else 0


def joined_rows(windows: Sequence[int], steps: Sequence[int], width: int) -> tuple[int, int]:
    """From which axis on the windows go as one run, in pieces of `width` bytes; and the run's length.

    Joining rows wastes the halo between them, and parting them wastes the end of each one's last piece.
    """
    spans = [(count - 1) * step for count, step in zip(windows, steps, strict=True)]
    runs = [(axis, round_up(sum(spans[axis:]) + 1, width)) for axis in range(len(windows))]
    return min(runs, key=lambda each: math.prod(windows[: each[0]]) * each[1])


def outer_loops(
    rows: Sequence[int], groups: int, arrays: Sequence[Strided], weights: Strided
) -> list[LoopDim]:
    """Through the rows that are not joined, and through the groups."""
    loops = [
        LoopDim(count, tuple(0 if array is weights else array.steps[axis] for array in arrays))
        for axis, count in enumerate(rows, FIRST_PIXEL)
    ]
    return [*reversed(loops), LoopDim(groups, tuple(array.steps[GROUP] for array in arrays))]


class Multiplier:
    """For the tiles of one pass, on the indirect GEMM with a window in each row."""

    row_unit = 1  # windows: a tile's rows are best made of such

    def __init__(self, view: PassView, panels: Panels, channels: int, skips: bool) -> None:
        """A chunk has so many `channels`. Constant padding is skipped only with `skips`."""
        self.view, self.config = view, panels.config
        self.clipped = clipped_axes(view, self.config) if skips else 0
        self.skips = self.clipped == len(view.dims)  # all of it, so that it need not be staged
        self.shape = self.config.shape.for_sums_of(view.taps * channels, ceil_div(panels.channels, channels))
        self.last = self.config.last_panel(panels.filters)
        self.may_write = False  # whether a kernel that joins rows may store its sums in the result
        self.overlaps = False  # whether a ragged last vector or panel is moved back, to end with its array
        self.is_dynamic = False  # then `dynamic_indirection` finds the regions at run time

    @property
    def skipping(self) -> set[bool]:
        """Holds True if any constant padding is skipped, and False if any is multiplied."""
        return {self.skips, self.clipped > 0} if self.view.has_zeros else set()

    def k_loop(self, chunk: Chunk) -> KLoop:
        """Through the channels; where there is only one, runs of taps take their place."""
        access, panels = chunk.access, chunk.panels
        if panels.channels > 1:
            return KLoop(chunk.channels, access.first.steps[CHANNEL], panels.channel_step)
        for pixels, numbers in zip(access.taps[::-1], self.view.tap_numbers[::-1], strict=True):
            if len(pixels) > 1:
                return KLoop(1, int(pixels[1] - pixels[0]), int(numbers[1] - numbers[0]) * panels.tap_step)
        return KLoop(1, 0, 0)

    def _regions(self, chunk: Chunk, windows: Box) -> Iterator[Region]:
        view, access, clipped, axes = self.view, chunk.access, 0 if self.is_dynamic else self.clipped, []
        for axis, (span, numbers) in enumerate(zip(windows, view.tap_numbers, strict=False)):
            dim, inside, rows = view.dims[axis], view.inside(axis), np.arange(len(span))
            whole = axis >= clipped or (inside.start <= span.start and span.stop <= inside.stop)
            ranges = [(slice(None), slice(None))] if whole else _tap_ranges(dim, view.sizes[axis], span)
            left, sums = (rows * array.steps[FIRST_PIXEL + axis] for array in (access.first, chunk.sums))
            pixels, weights = access.taps[axis], numbers * chunk.panels.tap_step
            axes.append([(left[some], sums[some], pixels[taps], weights[taps]) for some, taps in ranges])
        for chosen in itertools.product(*axes):
            yield Region._make(map(outer_sum, zip(*chosen, strict=True)))

    def _row_blocks(self, grid: TileGrid, chunk: Chunk, regions: Iterable[Region], terms: KLoop) -> RowBlocks:
        return row_blocks(grid, self.shape, regions, terms, chunk.channels * self.view.dims[-1].kernel)

    def _pieces(self, chunk: Chunk) -> list[Chunk]:
        """The ragged end, if it needs a call of its own, and the rest. With `overlaps` it is moved back, so
        that its vectors end with the arrays. Its first lanes then get the wrong weights, and the rest
        overwrites their sums."""
        config, axis = self.config, self.config.along
        span = chunk.box[axis]
        rest = len(span) % (config.groups if axis == GROUP else config.filters)
        if self.is_dynamic or not (rest and (self.overlaps or self.last != config)):
            return [chunk]
        whole, back = (
            len(span) - rest,
            ((config.groups if axis == GROUP else self.last.filters) - rest) * self.overlaps,
        )

        def moved(array: Strided) -> Strided:
            return array.shifted(whole * array.steps[axis] - back * self.shape.dtype.itemsize)

        def with_span(piece: Chunk, own: range) -> Chunk:
            return piece._replace(box=[own if at == axis else each for at, each in enumerate(chunk.box)])

        access, bias = chunk.access, chunk.fused.bias
        end = chunk._replace(
            access=access._replace(first=moved(access.first)) if axis == GROUP else access,
            weights=moved(chunk.weights),
            sums=moved(chunk.sums),
            fused=chunk.fused._replace(bias=bias and moved(bias), non_temporal=False),
        )
        return [with_span(end, span[whole:]), *[with_span(chunk, span[:whole])] * (whole > 0)]

    def _loops(self, chunk: Chunk) -> list[LoopDim]:
        arrays = chunk.access.first, chunk.weights, chunk.sums, chunk.fused.bias or zeros(2)
        loops = sorted(self.config.loops([*map(len, chunk.box)], *arrays), key=lambda loop: loop.extent == 1)
        return loops if chunk.takes_turns else [ONCE, *loops]

    def multiply(self, commands: Commands, chunk: Chunk, call: Callable[..., None]) -> Strided:
        """Returns the sums, which a kernel that joins rows allocates itself. `call` adds the command."""
        windows, terms, pixels = chunk.box[FIRST_PIXEL:], self.k_loop(chunk), chunk.access.first
        places = windows if self.clipped else map(len, windows)
        key = self, *places, terms, chunk.panels.tap_step, pixels.steps, chunk.sums.steps
        if key not in (kept := commands.grid.row_blocks):
            kept[key] = self._row_blocks(commands.grid, chunk, self._regions(chunk, windows), terms)
        for piece in self._pieces(chunk):
            blocks, operands = kept[key], (piece.access.first, piece.weights, piece.sums)
            if len(piece.box[CHANNEL]) < self.config.filters and not self.is_dynamic:
                blocks = blocks.narrowed(self.last.shape.vectors)
            blocks.multiply(commands, operands, self._loops(piece), piece.fused, piece.adds, call)
        return chunk.sums


class PixelMultiplier(Multiplier):
    """With a filter in each row of the indirect GEMM, and vectors along the pixels."""

    def _writes_in_place(self, chunk: Chunk, joined: int) -> bool:
        """Whether going row by row wastes less than a copy of the `joined` rows' bytes would take."""
        *outer, row = map(len, chunk.box[FIRST_PIXEL:])
        size, terms = self.shape.dtype.itemsize, chunk.channels * self.view.taps
        apart = math.prod(outer) * round_up(row, self.config.windows) * size
        fits = self.may_write and chunk.sums.steps[-1] == size and row >= self.config.windows
        return fits and apart * terms <= joined * (terms + _COPY_TERMS)

    def multiply(self, commands: Commands, chunk: Chunk, call: Callable[..., None]) -> Strided:
        access, weights, shape = chunk.access, chunk.weights, self.shape
        groups, filters, *windows = map(len, chunk.box)
        width, steps = shape.vectors * host.VECTOR_BYTES, access.first.steps[FIRST_PIXEL:]
        axis, run = joined_rows(windows, steps, width)
        row_steps, plane = dense_steps(windows[:axis], reversed(range(axis)), run)
        if self._writes_in_place(chunk, plane):
            axis, run, sums = len(windows) - 1, windows[-1] * shape.dtype.itemsize, chunk.sums
            plane = sums.steps[CHANNEL]
        else:
            own_steps = filters * plane, plane, *row_steps, *steps[axis:]
            sums = (
                chunk.sums
                if chunk.sums.buffer == SCRATCH
                else commands.allocate(groups * filters * plane, own_steps)
            )
        key = *windows, filters, chunk.channels
        if key not in (kept := commands.grid.row_blocks):
            length, pixel_step, weight_step = self.k_loop(chunk)
            taps = outer_sum(self.view.tap_numbers) * chunk.panels.tap_step, outer_sum(access.taps)
            regions = []
            for start in range(0, filters, shape.rows):
                rows = np.arange(min(shape.rows, filters - start))
                lefts = start * weights.steps[CHANNEL] + rows * shape.dtype.itemsize
                regions.append(Region(lefts, (start + rows) * plane, *taps))
            terms = KLoop(length, weight_step, pixel_step)
            kept[key] = self._row_blocks(commands.grid, chunk, regions, terms)
        operands = weights, access.first, sums
        outer = outer_loops(windows[:axis], groups, operands, weights)
        kept[key].multiply(
            commands, operands, [LoopDim(run // width, (0, width, width)), *outer], adds=chunk.adds
        )
        if run % width:  # the last piece overlaps the one before
            last = weights, access.first.shifted(run - width), sums.shifted(run - width)
            kept[key].multiply(commands, last, outer)
        return sums
