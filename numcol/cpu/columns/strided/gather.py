"""col2im by gathering, where neighbouring pixels have neighbouring taps: no scratch memory, and one pass.

Along each outer axis a tile's pixels fall into *groups* that have the same taps, and each combination of
groups is one instruction. Along the runs, masks take the place of groups, so that a run is never cut short.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, lattice, place, round_up, steps_within
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget, geometry, partition
from numcol.cpu.columns.strided import instructions as isa
from numcol.cpu.columns.strided import interpreter
from numcol.cpu.columns.strided.gather_microkernel import Tap, block_widths, tap_lists
from numcol.cpu.offsets import outer_sum
from numcol.cpu.runtime import threads
from numcol.jit import host
from numcol.ops.columns.plan import Axis, Plan, image_order

_MOST_TAPS = 64  # on one pixel; padding may add as many again, and a signed byte still counts them
# Beyond its cache Zen 3 reads only `_MOST_STREAMS` at once at full speed, and is slow at the scattered runs
# of channels that a stride makes. Xeons with AVX-512 are neither.
_CACHE_BYTES, _MOST_STREAMS = math.inf if host.VECTOR_BYTES == 64 else host.CACHE_BYTES, 18
_SHORT_ROW = 24  # pixels; with shorter rows the groups skip about in memory, and scattering does not
_SHORT_RUN = 256  # bytes; memory serves such pieces poorly unless they are prefetched in order
_MOST_INSTRUCTIONS = 256  # in one tile, to bound planning
_LONGEST_MASK = 1024  # pixels, so that the masks of a row stay in the first-level cache
_SMALL_PLANE = 256  # pixels; a plane that is one run needs a mask for every tap
_DIVISION_CYCLES = 0.7  # for a pixel of a mean of bytes, which the shuffle path shares among several
_TILE_BYTES = 512 << 10  # a tile's instructions share cache lines, which must last from one to the next


class _TapRange(NamedTuple):
    """One tap of consecutive windows. That of the first lands on `pixel`."""

    pixel: int
    tap: int
    window: int
    windows: int


class _Kind(NamedTuple):
    """A tile along one axis."""

    pixels: int
    ranges: tuple[_TapRange, ...]


class _Group(NamedTuple):
    """Pixels a stride apart that have the same taps. The taps' offsets are those for the first `pixel`."""

    pixel: int
    pixels: int
    taps: list[Tap]


class _Run(NamedTuple):
    """Contiguous pixels. For each phase, a tap's (source, weight) offsets map to the pixels that have it."""

    pixel: int
    length: int  # of a phase
    phases: list[dict[tuple[int, int], np.ndarray]]


def _kind(axis: Axis, low: int, high: int, padding: Sequence[geometry.Segment]) -> tuple[_Kind, int]:
    if sum(segment.length for segment in padding) > _MOST_TAPS:
        raise Unsuitable
    found, parts = [], [geometry.clip(segment, low, high) for segment in padding]
    for tap in range(axis.kernel):
        start = place(0, tap, axis.stride, axis.dilation) - axis.before
        first, stop = steps_within(start, axis.stride, low, high, axis.windows)
        if first < stop:
            found.append(_TapRange(start + first * axis.stride - low, tap, first, stop - first))
        for at, length, pixel, slope in parts:
            for window in range(*steps_within(start, axis.stride, at, at + length, axis.windows)):
                found.append(
                    _TapRange(pixel + slope * (start + window * axis.stride - at) - low, tap, window, 1)
                )
    budget.spend(2 * axis.kernel * (1 + len(parts)) + 3 * len(found))
    base = min((each.window for each in found), default=0)
    return _Kind(high - low, tuple(each._replace(window=each.window - base) for each in found)), base


def _offsets(axis: Axis, taps: _TapRange, pixel: int) -> tuple[int, int]:
    """Where a pixel's tap and its weight would lie if the range went on that far."""
    window = taps.window + (pixel - taps.pixel) // axis.stride
    return taps.tap * axis.tap_step + window * axis.window_step, taps.tap * axis.tap_weight_step


def _taps(axis: Axis, ranges: Sequence[_TapRange], pixel: int, short: bool) -> list[Tap]:
    """With `short` runs, each tap prefetches the same tap of the last window: memory then sees one stream."""
    offsets = [_offsets(axis, each, pixel) for each in ranges]
    within = [each.tap * axis.tap_step for each in ranges]
    last = max((source - tap for (source, _), tap in zip(offsets, within, strict=True)), default=0)
    return [
        Tap(source, 0, weight, last + tap if short and not geometry.is_tap_major(axis) else source)
        for (source, weight), tap in zip(offsets, within, strict=True)
    ]


def _rows(taps: Sequence[Tap]) -> np.ndarray:
    return np.fromiter(itertools.chain(*taps), np.int64).reshape(-1, len(Tap._fields))


def _groups(axis: Axis, kind: _Kind, short: bool) -> Iterator[_Group]:
    stride = axis.stride
    budget.spend(min(stride, kind.pixels) * (3 + 0.1 * len(kind.ranges)))
    for phase in range(min(stride, kind.pixels)):
        ends = {
            each: each.pixel + each.windows * stride for each in kind.ranges if each.pixel % stride == phase
        }
        end = phase + round_up(kind.pixels - phase, stride)
        cuts = sorted({phase, end, *(each.pixel for each in ends), *ends.values()})
        for low, high in itertools.pairwise(cuts):
            found = [each for each in ends if each.pixel <= low < ends[each]]
            budget.spend(5 + 0.1 * len(ends) + 1.5 * len(found))
            yield _Group(low, (high - low) // stride, _taps(axis, found, low, short))


def _run(axis: Axis, kind: _Kind, pixel: int, length: int) -> _Run:
    budget.spend(10 + 12 * len(kind.ranges))
    run = _Run(pixel, length, [{} for _ in range(axis.stride)])
    for each in kind.ranges:
        index, phase = divmod(each.pixel - pixel, axis.stride)
        if index < length and index + each.windows > 0:
            mask = run.phases[phase].setdefault(_offsets(axis, each, pixel + phase), np.zeros(length, bool))
            mask[max(index, 0) : index + each.windows] = True
    return run


def _plane(rows: _Run, row: _Run) -> _Run:
    """The run that covers all the rows of a plane."""
    masks = {
        (above + source, outer + weight): np.outer(first, second).ravel()
        for (above, outer), first in rows.phases[0].items()
        for (source, weight), second in row.phases[0].items()
    }
    if len(masks) < len(rows.phases[0]) * len(row.phases[0]):  # two taps fell on one offset
        raise Unsuitable
    return _Run(0, rows.length * row.length, [masks])


def _can_mask(axis: Axis) -> bool:
    """Whether the entries that masks discard lie between real ones, so that dense columns hold them."""
    if axis.pads_with_pixels:
        return False
    kind, window = _kind(axis, 0, axis.size, [])
    last_tap, last = (axis.kernel - 1) * axis.tap_step, axis.size - 1
    low, high = min(last_tap, 0), max(last_tap, 0) + (axis.windows - 1) * axis.window_step
    return all(
        low <= _offsets(axis, each, pixel)[0] + window * axis.window_step <= high
        for each in kind.ranges
        for pixel in (each.pixel % axis.stride, last - (last - each.pixel) % axis.stride)
    )


def _run_axes(plan: Plan) -> list[int]:
    """The axes that a run covers, innermost first."""
    inner, *others = image_order(plan.axes)
    row = plan.axes[inner]
    if (row.pixel_step, row.window_step) != (plan.pixel_bytes, plan.cols_bytes) or row.stride > 2:
        raise Unsuitable
    if inner < len(plan.plain):
        return [inner]
    geometry.dense_cols(plan)  # or else it is unsuitable
    if not _can_mask(row):
        raise Unsuitable
    if others and (rows := plan.axes[others[0]]).size * row.size <= _SMALL_PLANE:
        joins = (rows.pixel_step, rows.window_step) == (row.size * row.pixel_step, row.size * row.window_step)
        if joins and rows.stride == row.stride == 1 and _can_mask(rows):
            return [inner, others[0]]
    return [inner]


def _pays(plan: Plan, run_axes: Sequence[int]) -> bool:
    """Many taps on a pixel are more streams than memory serves well; scattering reads them one by one."""
    axes, inner = plan.axes, plan.axes[run_axes[0]]
    periods = [lattice(axis.stride, axis.dilation).period for axis in axes]
    on_a_pixel = math.prod(axis.taps_on_a_pixel for axis in axes)
    fullness = geometry.moved_bytes(plan) / _CACHE_BYTES
    if run_axes[0] < len(plan.plain):  # neighbouring taps lie close together
        return on_a_pixel <= _MOST_TAPS and (fullness < 0.9 or max(periods) == 1)
    if len(run_axes) > 1:
        return on_a_pixel <= _MOST_TAPS
    streams, is_long = on_a_pixel * periods[run_axes[0]], inner.size >= _SHORT_ROW
    if fullness < 1.1:
        return streams <= _MOST_TAPS and (is_long or inner.stride > 1)
    return streams <= _MOST_STREAMS and is_long


def _tile_extents(plan: Plan, run_axes: Sequence[int]) -> list[int]:
    """Tiles are contiguous pieces of the image, unless a masked run would be too long."""
    moved = geometry.moved_bytes(plan)
    room = plan.pixels * min(threads.tile_bytes(moved), _TILE_BYTES) // moved
    extents = [1] * len(plan.axes)
    for index in image_order(plan.axes):
        axis = plan.axes[index]
        most = max(room, axis.stride)
        if index in run_axes:
            most = axis.size if len(run_axes) > 1 else max(_LONGEST_MASK, room * (index < len(plan.plain)))
        extent = ceil_div(axis.size, ceil_div(axis.size, most))
        extents[index] = round_up(extent, axis.stride)
        room //= extents[index]
    return extents


class _Writer:
    """Emits the program of each kind of tile."""

    def __init__(self, plan: Plan, reduction: Reduction, run_axes: Sequence[int]) -> None:
        self.plan, self.reduction, self.run_axes = plan, reduction, run_axes
        self.outer = {index: axis for index, axis in enumerate(plan.axes) if index not in run_axes}
        self.least = block_widths(reduction)[-1]

    def _runs(self, kinds: Sequence[_Kind]) -> list[_Run]:
        axes, inner = self.plan.axes, self.run_axes[0]
        length, odd = divmod(kinds[inner].pixels, axes[inner].stride)
        runs = [_run(axes[inner], kinds[inner], 0, length)]
        for outer in self.run_axes[1:]:
            runs = [_plane(_run(axes[outer], kinds[outer], 0, kinds[outer].pixels), runs[0])]
        if runs[0].length < self.least or (odd and self.reduction.accumulate):
            raise Unsuitable
        if odd:  # the last pixel has no partner in the other phase, so a second run overlaps the first
            runs.append(_run(axes[inner], kinds[inner], kinds[inner].pixels - 2 * self.least, self.least))
        return runs

    def __call__(self, asm: isa.Assembler, kinds: Sequence[_Kind]) -> None:
        short = kinds[self.run_axes[0]].pixels * self.plan.cols_bytes <= _SHORT_RUN
        short &= asm.is_far or host.VECTOR_BYTES == 64  # within its cache, Zen 3 only loses by that
        groups = [[*_groups(axis, kinds[index], short)] for index, axis in self.outer.items()]
        if math.prod(map(len, groups)) > _MOST_INSTRUCTIONS:
            raise Unsuitable
        for run in self._runs(kinds):
            whole = all(mask.all() for phase in run.phases for mask in phase.values())
            opcode = isa.GATHER_PAIRS if len(run.phases) > 1 else isa.GATHER if whole else isa.GATHER_MASKED
            lists = [self._run_taps(asm, phase, opcode != isa.GATHER) for phase in run.phases]
            for chosen in itertools.product(*groups):
                self._emit(asm, opcode, run, lists, chosen)

    def _run_taps(
        self, asm: isa.Assembler, phase: dict[tuple[int, int], np.ndarray], masked: bool
    ) -> list[Tap]:
        integer = f"i{self.reduction.accumulator.itemsize}"
        return [
            Tap(source, asm.table.add(-mask.astype(integer)) if masked else 0, weight, source)
            for (source, weight), mask in phase.items()
        ]

    def _emit(
        self, asm: isa.Assembler, opcode: int, run: _Run, lists: list[list[Tap]], groups: Sequence[_Group]
    ) -> None:
        if math.prod(len(group.taps) for group in groups) * max(map(len, lists)) >= 2 * _MOST_TAPS:
            raise Unsuitable
        budget.spend(5 * (len(groups) + len(lists)))
        outer = [_rows(group.taps) for group in groups]
        phases = [outer_sum([*outer, _rows(each)], len(Tap._fields)) for each in lists]
        target, loops = run.pixel * self.plan.pixel_bytes, []
        for axis, group in zip(self.outer.values(), groups, strict=True):
            target += group.pixel * axis.pixel_step
            loops.append(LoopDim(group.pixels, (axis.stride * axis.pixel_step, axis.window_step, 0)))
        operands = (isa.TARGET, target), (isa.SOURCE, 0), (isa.WEIGHTS, 0)
        sizes = len(phases) * self.plan.pixel_bytes, self.plan.cols_bytes, self.reduction.accumulator.itemsize
        work, taps = sizes[0] + sum(map(len, phases)) * sizes[1], asm.table.add(tap_lists(phases))
        asm.emit(opcode, run.length, operands, isa.in_memory_order(loops), sizes, work, taps)
        if self.reduction.short_mean and self.reduction.source.itemsize == 1:
            asm.cycles += (
                _DIVISION_CYCLES * len(phases) * run.length * math.prod(loop.extent for loop in loops)
            )


def gathered(plan: Plan, reduction: Reduction, fill: bytes, alignment: int) -> budget.Choice:
    if any(axis.kernel > _MOST_TAPS for axis in plan.spatial) or not _pays(plan, run_axes := _run_axes(plan)):
        raise Unsuitable
    writer = _Writer(plan, reduction, run_axes)
    tiles = [
        partition.pixel_tiles(axis, extent, _kind, 2 * writer.least if index in run_axes else 1)
        for index, (axis, extent) in enumerate(zip(plan.axes, _tile_extents(plan, run_axes), strict=True))
    ]
    origin, moved = (plan.cols_start, 0, plan.weights_start), geometry.moved_bytes(plan)
    code = isa.assemble(tiles, writer, isa.header_constants(fill), origin, moved)
    return interpreter.launcher(interpreter.reducing(reduction), code, moved)
