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
from numcol.cpu.conv import fitting, marching, matrices, microkernel, scripts
from numcol.cpu.conv.ending import Ending
from numcol.cpu.conv.geometry import CHANNEL, FIRST_PIXEL, GROUP, Geometry
from numcol.cpu.conv.interpreter import SCRATCH
from numcol.cpu.conv.marching import Gait, Marches
from numcol.cpu.conv.microkernel import Bands, Region, Terms, offsets
from numcol.cpu.conv.packing import Panels
from numcol.cpu.conv.schemes import MARCHING, Scheme
from numcol.cpu.conv.scripts import Box, Job, Loop, Script, Strided, round_up
from numcol.cpu.conv.staging import Reading
from numcol.jit import host
from numcol.ops.conv.plan import PassDim

_MOST_REGIONS = 64  # beyond this, most would be too small to fill the microkernel


class Factors(NamedTuple):
    """Of a tile, for some of the channels."""

    reading: Reading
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


def _count_regions(view: Geometry) -> int:
    """At most. Only windows at the border lose taps, and no two stretches of them lose the same."""
    return math.prod(
        min(dim.windows - len(view.inside(axis)), 2 * dim.kernel) + 1 for axis, dim in enumerate(view.dims)
    )


def skips_padding(view: Geometry, scheme: Scheme) -> bool:
    return not scheme.joins_rows and view.has_zeros and _count_regions(view) <= _MOST_REGIONS


def _joined_rows(windows: Sequence[int], steps: Sequence[int], width: int) -> tuple[int, int]:
    """From which axis on the windows go as one run, in pieces of `width` bytes, and the run's length.

    Joining rows wastes the halo between them, and parting them wastes the end of each one's last piece.
    """
    spans = [(count - 1) * step for count, step in zip(windows, steps, strict=True)]
    runs = [(split, round_up(sum(spans[split:]) + 1, width)) for split in range(len(windows))]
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

    def __init__(self, view: Geometry, panels: Panels, chunk: int, skips: bool) -> None:
        """Each call of the kernel sums a `chunk` of the channels. Padding is skipped only with `skips`."""
        scheme = panels.scheme
        self.shape = scheme.shape.for_sums_of(view.taps * chunk, ceil_div(panels.channels, chunk))
        self.view, self.scheme, self.skips = view, scheme, skips and skips_padding(view, scheme)
        self.gait = marching.gait(scheme.shape.dtype, view.dims) if scheme.kernel == MARCHING else None
        self.fits_later = False  # whether the tile is a stencil
        self._bands: dict[object, Bands] = {}

    def _terms(self, factors: Factors) -> Terms:
        """The innermost loop takes the channels; where there is one, runs of taps take its place."""
        reading, panels = factors[:2]
        if panels.channels > 1:
            return Terms(factors.channels, reading.first.steps[CHANNEL], panels.channel_step)
        for pixels, numbers in zip(reading.taps[::-1], self.view.tap_numbers[::-1], strict=True):
            if len(pixels) > 1:
                return Terms(1, int(pixels[1] - pixels[0]), int(numbers[1] - numbers[0]) * panels.tap_step)
        return Terms(1, 0, 0)

    def _row(self, factors: Factors) -> int:
        """The terms in a row of taps."""
        return factors.channels * self.view.dims[-1].kernel

    def _regions(self, factors: Factors, windows: Box, sums: Strided) -> Iterator[Region]:
        view, reading, axes = self.view, factors.reading, []
        for axis, span in enumerate(windows):
            dim, inside, rows = view.dims[axis], view.inside(axis), np.arange(len(span))
            whole = (
                self.fits_later or not self.skips or (inside.start <= span.start and span.stop <= inside.stop)
            )
            stretches = [(slice(None), slice(None))] if whole else _tap_ranges(dim, view.sizes[axis], span)
            steps = reading.first.steps[FIRST_PIXEL + axis], sums.steps[FIRST_PIXEL + axis]
            terms = reading.taps[axis], view.tap_numbers[axis] * factors.panels.tap_step
            axes.append([
                (*(rows[some] * step for step in steps), *(term[taps] for term in terms))
                for some, taps in stretches
            ])  # fmt: skip
        for chosen in itertools.product(*axes):
            yield Region._make(map(offsets, zip(*chosen, strict=True)))

    def _marches(self, job: Job, gait: Gait, factors: Factors, windows: Box, sums: Strided) -> Marches:
        (*outer, span), dim = windows, self.view.dims[-1]
        low, high = 0, (len(span) - 1) * gait.advance + gait.span
        if self.skips and not self.fits_later:
            start = span.start * dim.stride - dim.before
            low, high = indexmath.steps_within(start, dim.dilation, 0, self.view.sizes[-1], high)
        first_tap = self.view.tap_numbers[-1][0] * factors.panels.tap_step
        regions = (
            region._replace(right_terms=region.right_terms + first_tap)
            for region in self._regions(factors, outer, sums)
        )
        row = marching.Row(len(span), low, high - low, *self._terms(factors)[1:], sums.steps[-1])
        return marching.marches(job, gait, regions, row)

    def by_windows(
        self, script: Script, factors: Factors, box: Box, sums: Strided, end: Ending, adds: bool
    ) -> None:
        (groups, filters, *windows), pixels = box, factors.reading.first
        operands = pixels, factors.weights, sums
        loops = self.scheme.loops((len(groups), len(filters)), *operands, end.bias or scripts.zeros(2))
        inner, *outer = sorted(loops, key=lambda loop: loop[0] == 1)
        terms, gait = self._terms(factors), self.gait
        call: Callable[..., None] = script.call
        if self.fits_later:
            walk = (0, gait.advance, gait.pending, gait.steps) if gait else (self.shape.rows, 0, 0, 0)
            call = fitting.Fitter(
                script, self.view, [*map(len, windows)], factors.reading, terms, factors.panels.tap_step,
                self.skips, walk,
            ).call  # fmt: skip
        if gait:
            marches = self._marches(script.job, gait, factors, windows, sums)
            marches.multiply(script, operands, inner, outer, end, call)
            return
        places = windows if self.skips else map(len, windows)
        key = *places, terms, factors.panels.tap_step, pixels.steps, sums.steps
        if key not in self._bands:
            regions = self._regions(factors, windows, sums)
            self._bands[key] = microkernel.bands(script.job, self.shape, regions, terms, self._row(factors))
        self._bands[key].multiply(script, operands, inner, outer, end, adds, call)

    def by_filters(self, script: Script, factors: Factors, box: Box) -> Strided:
        """Tells where the sums are."""
        (reading, panels, weights, _), shape = factors, self.scheme.shape
        groups, filters, *windows = map(len, box)
        width, steps = shape.vectors * host.VECTOR_BYTES, reading.first.steps[FIRST_PIXEL:]
        split, run = _joined_rows(windows, steps, width)
        outer_steps, plane = scripts.dense_steps(windows[:split], reversed(range(split)), run)
        sums_steps = filters * plane, plane, *outer_steps, *steps[split:]
        sums = Strided(SCRATCH, script.allocate(groups * filters * plane), sums_steps)
        key = *windows, filters
        if key not in self._bands:
            length, pixel_step, weight_step = self._terms(factors)
            taps = offsets(self.view.tap_numbers) * panels.tap_step, offsets(reading.taps)
            regions = [
                Region(
                    start * weights.steps[CHANNEL] + rows * shape.dtype.itemsize,
                    (start + rows) * plane,
                    *taps,
                )
                for start in range(0, filters, shape.rows)
                for rows in [np.arange(min(shape.rows, filters - start))]
            ]
            terms = Terms(length, weight_step, pixel_step)
            self._bands[key] = microkernel.bands(script.job, self.shape, regions, terms, self._row(factors))
        operands = weights, reading.first, sums
        outer = _outer_loops(windows[:split], groups, operands, weights)
        self._bands[key].multiply(script, operands, (run // width, 0, width, width), outer)
        return sums

    def by_matrices(self, script: Script, factors: Factors, box: Box) -> Strided:
        """Tells where the sums are."""
        (reading, panels, weights, channels), shape, pixels = (
            factors,
            self.scheme.shape,
            factors.reading.first,
        )
        assert shape.dot
        groups, filters, *windows = map(len, box)
        steps, count = pixels.steps[FIRST_PIXEL:], ceil_div(filters, self.scheme.filters)
        split, run = _joined_rows(windows, steps, matrices.ROWS * steps[-1])
        rows, width = run // steps[-1], count * panels.channel_step
        (*outer_steps, plane), size = scripts.dense_steps(
            [*windows[:split], groups], [*reversed(range(split)), split], rows * width
        )
        joined = (step // steps[-1] * width for step in steps[split:])
        sums = Strided(SCRATCH, script.allocate(size), (plane, shape.dtype.itemsize, *outer_steps, *joined))
        script.allocate(max(matrices.ROWS * steps[-1] - size, 0))  # the last block reads past the pixels
        starts = np.arange(0, channels, matrices.SIDE)
        lefts = offsets([*reading.taps, starts * pixels.steps[CHANNEL]])
        rights = offsets([offsets(self.view.tap_numbers) * panels.tap_step, starts * panels.channel_step])
        operands = pixels, weights, sums
        outer = _outer_loops(windows[:split], groups, operands, weights)
        matrices.multiply(
            script,
            shape.dot,
            operands,
            np.column_stack([lefts, rights]),
            rows // matrices.ROWS,
            (count, panels.panel_bytes),
            outer,
        )
        return sums
