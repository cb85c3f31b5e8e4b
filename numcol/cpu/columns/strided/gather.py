"""col2im by gathering, where neighbouring pixels have neighbouring taps: no scratch memory, and one pass.

Along each axis a tile's pixels fall into *groups* that have the same taps, and each combination of groups is
one move. Along the runs, masks take the place of groups, so that a run is never cut short.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core import indexmath
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, steps_within
from numcol.core.tiles import Unsuitable, contiguous_bytes
from numcol.cpu.columns import budget, geometry, pixel_tiles
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.strided import gather_microkernel as taps
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided import interpreter, staging
from numcol.cpu.columns.strided.gather_microkernel import Tap
from numcol.cpu.columns.strided.instructions import Loop, Program
from numcol.cpu.columns.strided.staging import Segment
from numcol.cpu.runtime import threads
from numcol.jit import host, tables
from numcol.ops.columns.plan import Axis, Plan, image_order

_MOST_TAPS = 64  # on one pixel
# How many streams a core reads at once at full speed, as measured on Xeons with AVX-512 and on Zen 3.
_MOST_STREAMS = 64 if host.VECTOR_BYTES == 64 else 18
# A stride's phases take turns, so each reads scattered runs of channels. Zen 3 is slow at that.
_SKIPS_WELL = host.VECTOR_BYTES == 64
_SHORT_ROW = 24  # pixels; with shorter rows the groups skip about in memory, and scattering does not
_SHORT_RUN = 256  # bytes; memory serves such pieces poorly unless they are asked for in order
_MOST_MOVES = 256  # in one tile
_LONGEST_MASK = 1024  # pixels, so that the masks of a row stay in the first-level cache
_SMALL_PLANE = 256  # pixels; a plane needs a mask for every tap
_TILE_BYTES = 512 << 10  # the moves of one tile share cache lines, which must last from one to the next
_ORIGIN = np.array([Tap(0, 0, 0, 0)], np.int64)


class _Stretch(NamedTuple):
    """One tap of neighbouring windows, and the pixel on which the first of them lands."""

    pixel: int
    tap: int
    window: int
    windows: int


class _Kind(NamedTuple):
    """A tile along one axis."""

    pixels: int
    stretches: tuple[_Stretch, ...]


class _Group(NamedTuple):
    """Pixels a stride apart that have the same taps, and those of the first."""

    pixel: int
    pixels: int
    taps: list[Tap]


class _Run(NamedTuple):
    """Neighbouring pixels. A phase maps the (source, weight) offsets of its first pixel's taps to masks."""

    pixel: int
    length: int  # of a phase
    phases: list[dict[tuple[int, int], np.ndarray]]


def _kind(axis: Axis, low: int, high: int, padding: Sequence[Segment]) -> tuple[_Kind, int]:
    if sum(segment.length for segment in padding) > _MOST_TAPS:
        raise Unsuitable
    found = []
    shown = [pixel_tiles.showing(segment, low, high) for segment in padding]
    for tap in range(axis.kernel):
        start = indexmath.place(0, tap, axis.stride, axis.dilation) - axis.before
        first, stop = steps_within(start, axis.stride, low, high, axis.windows)
        if first < stop:
            found.append(_Stretch(start + first * axis.stride - low, tap, first, stop - first))
        for part in shown:
            ends = part.position, part.position + part.length
            for window in range(*steps_within(start, axis.stride, *ends, axis.windows)):
                pixel = part.pixel + part.slope * (start + window * axis.stride - part.position)
                found.append(_Stretch(pixel - low, tap, window, 1))
    budget.spend(2 * axis.kernel * (1 + len(shown)) + 3 * len(found))
    base = min((stretch.window for stretch in found), default=0)
    return _Kind(high - low, tuple(stretch._replace(window=stretch.window - base) for stretch in found)), base


def _offsets(axis: Axis, stretch: _Stretch, pixel: int) -> tuple[int, int]:
    """Where a pixel's tap and its weight would lie if the stretch went on that far."""
    window = stretch.window + (pixel - stretch.pixel) // axis.stride
    return stretch.tap * axis.tap_step + window * axis.window_step, stretch.tap * axis.tap_weight_step


def _taps(axis: Axis, stretches: Sequence[_Stretch], pixel: int, short: bool) -> list[Tap]:
    """With `short` runs, each tap prefetches its like in the newest window: memory then sees one stream."""
    offsets = [_offsets(axis, stretch, pixel) for stretch in stretches]
    within = [stretch.tap * axis.tap_step for stretch in stretches]
    newest = max((source - tap for (source, _), tap in zip(offsets, within, strict=True)), default=0)
    return [
        Tap(source, 0, weight, newest + tap if short and not staging.taps_outside(axis) else source)
        for (source, weight), tap in zip(offsets, within, strict=True)
    ]


def _summed(first: np.ndarray, second: Sequence[Tap]) -> np.ndarray:
    """Every sum of one tap from each, as rows."""
    width = len(Tap._fields)
    listed = np.fromiter(itertools.chain(*second), np.int64).reshape(-1, width)
    return (first[:, None] + listed).reshape(-1, width)


def _groups(axis: Axis, kind: _Kind, short: bool) -> Iterator[_Group]:
    stride = axis.stride
    budget.spend(min(stride, kind.pixels) * (3 + 0.1 * len(kind.stretches)))
    for phase in range(min(stride, kind.pixels)):
        ends = {
            each: each.pixel + each.windows * stride
            for each in kind.stretches
            if each.pixel % stride == phase
        }
        end = phase + ceil_div(kind.pixels - phase, stride) * stride
        for low, high in itertools.pairwise(
            sorted({phase, end, *(each.pixel for each in ends), *ends.values()})
        ):
            found = [each for each in ends if each.pixel <= low < ends[each]]
            budget.spend(5 + 0.1 * len(ends) + 1.5 * len(found))
            yield _Group(low, (high - low) // stride, _taps(axis, found, low, short))


def _run(axis: Axis, kind: _Kind, pixel: int, length: int) -> _Run:
    budget.spend(10 + 12 * len(kind.stretches))
    run = _Run(pixel, length, [{} for _ in range(axis.stride)])
    for stretch in kind.stretches:
        index, phase = divmod(stretch.pixel - pixel, axis.stride)
        if index < length and index + stretch.windows > 0:
            mask = run.phases[phase].setdefault(
                _offsets(axis, stretch, pixel + phase), np.zeros(length, bool)
            )
            mask[max(index, 0) : index + stretch.windows] = True
    return run


def _stacked(rows: _Run, row: _Run) -> _Run:
    """The run that covers a whole plane."""
    masks = {
        (above + source, outer + weight): np.outer(first, second).ravel()
        for (above, outer), first in rows.phases[0].items()
        for (source, weight), second in row.phases[0].items()
    }
    if len(masks) < len(rows.phases[0]) * len(row.phases[0]):  # two taps fell on one offset
        raise Unsuitable
    return _Run(0, rows.length * row.length, [masks])


def _reads_inside(axis: Axis) -> bool:
    """Whether the entries that masks discard lie between real ones, so that a dense array holds them."""
    kind, window = _kind(axis, 0, axis.size, [])
    last_tap = (axis.kernel - 1) * axis.tap_step
    low, high = min(last_tap, 0), max(last_tap, 0) + (axis.windows - 1) * axis.window_step
    return all(
        low <= _offsets(axis, stretch, pixel)[0] + window * axis.window_step <= high
        for stretch in kind.stretches
        for pixel in (
            stretch.pixel % axis.stride,
            axis.size - 1 - (axis.size - 1 - stretch.pixel) % axis.stride,
        )
    )


def _run_axes(plan: Plan) -> list[int]:
    """The axes that a run covers, innermost first."""
    axes = plan.axes
    inner, *others = image_order(axes)
    row = axes[inner]
    if (row.pixel_step, row.window_step) != (plan.pixel_bytes, plan.cols_bytes) or row.stride > 2:
        raise Unsuitable
    if inner < len(plan.plain):
        return [inner]

    def maskable(axis: Axis) -> bool:
        return (plan.border == indexmath.CONSTANT or not axis.padded) and _reads_inside(axis)

    digits = [
        (d.step, axes[d.axis].kernel if d.is_tap else axes[d.axis].windows) for d in staging.cols_digits(axes)
    ]
    if contiguous_bytes(plan.cols_bytes, digits) != plan.entries * plan.cols_bytes or not maskable(row):
        raise Unsuitable
    for rows in (axes[index] for index in others[:1]):
        continues = (rows.pixel_step, rows.window_step) == (
            row.size * row.pixel_step,
            row.size * row.window_step,
        )
        small = rows.size * row.size <= _SMALL_PLANE
        if continues and small and rows.stride == row.stride == 1 and maskable(rows):
            return [inner, others[0]]
    return [inner]


def _pays(plan: Plan, run_axes: Sequence[int]) -> bool:
    """Many taps on a pixel are more streams than memory serves well; scattering reads them one by one."""
    axes, inner = plan.axes, plan.axes[run_axes[0]]
    periods = [indexmath.lattice(axis.stride, axis.dilation).period for axis in axes]
    on_a_pixel = math.prod(map(ceil_div, (axis.kernel for axis in axes), periods))
    if run_axes[0] < len(plan.plain):  # neighbouring taps lie close together
        return on_a_pixel <= _MOST_TAPS and (_SKIPS_WELL or max(periods) == 1)
    if len(run_axes) > 1:
        return on_a_pixel <= _MOST_TAPS
    streams = on_a_pixel * periods[run_axes[0]]
    return streams <= _MOST_STREAMS and (inner.stride > 1 or inner.size >= _SHORT_ROW)


def _tile_extents(plan: Plan, run_axes: Sequence[int]) -> list[int]:
    """Tiles are unbroken pieces of the image, but for a masked run that is too long."""
    moved = geometry.moved_bytes(plan)
    room = plan.pixels * min(threads.tile_bytes(moved), _TILE_BYTES) // moved
    extents = [1] * len(plan.axes)
    for index in image_order(plan.axes):
        axis = plan.axes[index]
        most = max(room, axis.stride)
        if index in run_axes:
            most = axis.size if len(run_axes) > 1 else max(_LONGEST_MASK, room * (index < len(plan.plain)))
        extent = ceil_div(axis.size, ceil_div(axis.size, most))
        extents[index] = ceil_div(extent, axis.stride) * axis.stride
        room //= extents[index]
    return extents


class _Writer:
    def __init__(self, plan: Plan, reduction: Reduction, run_axes: Sequence[int]) -> None:
        self.plan, self.reduction, self.run_axes = plan, reduction, run_axes
        self.others = [index for index in range(len(plan.axes)) if index not in run_axes]
        self.least = taps.widths(reduction)[-1]

    def _runs(self, kinds: Sequence[_Kind]) -> list[_Run]:
        axes, inner = self.plan.axes, self.run_axes[0]
        length, odd = divmod(kinds[inner].pixels, axes[inner].stride)
        runs = [_run(axes[inner], kinds[inner], 0, length)]
        for outer in self.run_axes[1:]:
            runs = [_stacked(_run(axes[outer], kinds[outer], 0, kinds[outer].pixels), runs[0])]
        if runs[0].length < self.least or (odd and self.reduction.accumulate):
            raise Unsuitable
        if odd:  # the last pixel has no partner, so a second run overlaps the first
            runs.append(_run(axes[inner], kinds[inner], kinds[inner].pixels - 2 * self.least, self.least))
        return runs

    def __call__(self, program: Program, kinds: Sequence[_Kind]) -> None:
        axes = [self.plan.axes[index] for index in self.others]
        short = kinds[self.run_axes[0]].pixels * self.plan.cols_bytes <= _SHORT_RUN
        groups = [
            list(_groups(axis, kinds[index], short)) for axis, index in zip(axes, self.others, strict=True)
        ]
        if math.prod(map(len, groups)) > _MOST_MOVES:
            raise Unsuitable
        for run in self._runs(kinds):
            whole = all(mask.all() for phase in run.phases for mask in phase.values())
            action = (
                moves.GATHER_PAIRS if len(run.phases) > 1 else moves.GATHER if whole else moves.GATHER_MASKED
            )
            lists = [self._listed(program, phase, action != moves.GATHER) for phase in run.phases]
            for chosen in itertools.product(*groups):
                self._move(program, action, run, lists, list(zip(axes, chosen, strict=True)))

    def _listed(self, program: Program, phase: dict[tuple[int, int], np.ndarray], masked: bool) -> list[Tap]:
        integer = f"i{self.reduction.accumulator.itemsize}"
        return [
            Tap(source, program.data.add(-mask.astype(integer)) if masked else 0, weight, source)
            for (source, weight), mask in phase.items()
        ]

    def _move(
        self,
        program: Program,
        action: int,
        run: _Run,
        lists: list[list[Tap]],
        groups: Sequence[tuple[Axis, _Group]],
    ) -> None:
        plan = self.plan
        counts = [len(group.taps) for _, group in groups]
        if (
            math.prod(counts) * max(map(len, lists)) >= 2 * _MOST_TAPS
        ):  # padding adds some; a byte counts them
            raise Unsuitable
        budget.spend(5 * (len(groups) + len(lists)))
        outer = functools.reduce(_summed, [group.taps for _, group in groups], _ORIGIN)
        phases = [_summed(outer, each) for each in lists]
        target = run.pixel * plan.pixel_bytes + sum(group.pixel * axis.pixel_step for axis, group in groups)
        loops = [
            Loop(group.pixels, axis.stride * axis.pixel_step, axis.window_step) for axis, group in groups
        ]
        sizes = len(phases) * plan.pixel_bytes, plan.cols_bytes
        program.append(
            action, run.length, [(moves.TARGET, target), (moves.SOURCE, 0), (moves.WEIGHTS, 0)],
            moves.coalesced(loops, by_source=False), sizes, sizes[0] + sum(map(len, phases)) * sizes[1],
            program.data.add(taps.tap_lists(phases)),
        )  # fmt: skip


def gathered(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> Choice:
    if any(axis.kernel > _MOST_TAPS for axis in plan.spatial):
        raise Unsuitable
    run_axes = _run_axes(plan)
    if not _pays(plan, run_axes):
        raise Unsuitable
    writer = _Writer(plan, reduction, run_axes)
    tiles = [
        pixel_tiles.axis_tiles(axis, extent, plan.border, _kind, 2 * writer.least if index in run_axes else 1)
        for index, (axis, extent) in enumerate(zip(plan.axes, _tile_extents(plan, run_axes), strict=True))
    ]
    origin = plan.cols_start, 0, plan.weights_start
    table = moves.assemble(tiles, writer, (*tables.element_words(fill), 0, 0), origin)
    return interpreter.launcher(interpreter.reducing(reduction), table, 0, geometry.moved_bytes(plan))
