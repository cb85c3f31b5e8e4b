"""Cuts the target into tiles, and lists the entries of each kind of tile along each axis."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div, place, span, steps_within
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import geometry, partition
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.geometry import Segment
from numcol.cpu.columns.shuffles import blocking, interpreter, program, records
from numcol.cpu.columns.shuffles.patterns import AxisPattern, Group, Kind, Problem
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.jit.host import LINE
from numcol.ops.columns.plan import Axis, Plan, image_order

_RESIDENT_BYTES = 256 << 10  # stay in the second-level cache from one row of pixels to the next
_SHARED_BYTES = 4 * LINE  # taps that lie closer share too many cache lines to be prefetched one by one


def _groups(
    targets: np.ndarray, lengths: np.ndarray, site: np.ndarray, entries: np.ndarray
) -> tuple[Group, ...]:
    """From each site's offset in the target and its length, and a tile's entries with the `site` of each."""
    order = np.lexsort((entries[:, 1], entries[:, 0], site))
    site, entries = site[order], entries[order]
    bounds = site.searchsorted(np.arange(len(targets) + 1))
    origins = np.zeros((len(targets), 3), np.int64)
    origins[:, 0] = targets
    origins[:, 1] = np.append(entries[:, 1], 0)[bounds[:-1]]
    content, cuts = (entries - origins[site]).tobytes(), (bounds * origins[0].nbytes).tolist()
    groups: dict[tuple[int, bytes], list[int]] = {}
    for index, length in enumerate(lengths.tolist()):
        groups.setdefault((length, content[cuts[index] : cuts[index + 1]]), []).append(index)
    return tuple(Group(AxisPattern(*key), origins[sites, :2].tobytes()) for key, sites in groups.items())


def _site_bounds(count: int, block: int) -> np.ndarray:
    """Cuts `count` values into sites of `block`. The last takes what is left over."""
    block = max(block, 1)
    return np.append(np.arange(max(count // block, 1)) * block, count)


def _sites(count: int, block: int, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one dimension: the site of each value, and each site's offset and length."""
    bounds = _site_bounds(count, block)
    firsts = bounds[:-1] if step > 0 else bounds[1:] - 1  # flipped taps run backwards
    counts = np.diff(bounds)
    return np.arange(len(counts)).repeat(counts), firsts * step, counts * abs(step) * (block > 0)


def _window_kind(axis: Axis, tile: partition.WindowTile, blocks: tuple[int, int], time: PlanningTime) -> Kind:
    """`blocks` has the windows and the taps that go into one pattern."""
    time.spend_sorting(tile.windows * tile.taps)
    window, tap = np.indices((tile.windows, tile.taps)).reshape(2, -1)
    position = place(window, tap, axis.stride, axis.dilation)
    pixel, is_read = np.zeros_like(position), np.zeros(len(position), bool)
    for at, length, first, slope in tile.segments:
        inside = (position >= at) & (position < at + length)
        pixel[inside] = first + slope * (position[inside] - at)
        is_read |= inside
    window, tap, pixel = window[is_read], tap[is_read], pixel[is_read]

    across = _sites(tile.windows, blocks[0], axis.window_step)
    down = _sites(tile.taps, blocks[1], axis.tap_step)
    entries = np.stack([window * axis.window_step + tap * axis.tap_step, pixel * axis.pixel_step, 0 * tap], 1)
    targets, lengths = np.add.outer(across[1], down[1]).ravel(), np.maximum.outer(across[2], down[2]).ravel()
    groups = _groups(targets, lengths, across[0][window] * len(down[1]) + down[0][tap], entries)
    return Kind(groups, np.unique(entries[:, 1]).tobytes())


def im2col(plan: Plan, pad: bytes, alignment: int, best_cycles: float = math.inf) -> Choice:
    """Straight from the image. A pattern covers the columns' inner dimensions."""
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved, kernel = plan.axes, geometry.moved_bytes(plan), interpreter.copying()
    time, lanes = PlanningTime(plan, best_cycles, moved), records.copy_lanes(plan.pixel_bytes)
    if any(axis.window_step < 0 for axis in axes):
        raise Unsuitable
    bounds = geometry.dense_bounds(0, plan.pixel_bytes, [(axis.pixel_step, axis.size) for axis in axes])
    dims = {
        (index, is_tap): blocking.TargetDim(loop, reuses_source=is_tap, plain=index < len(plan.plain))
        for (index, is_tap), loop in geometry.cols_dims(axes).items()
    }
    chosen = dict(zip(dims, blocking.choose([*dims.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        windows, taps = (chosen.get((index, is_tap), blocking.Blocking(0, 1)) for is_tap in (False, True))
        blocks, extents = zip(windows, taps, strict=True)
        found = partition.window_tiles(axis, extents, least=(windows.least, taps.least))
        time.count_kinds(len(found.kinds))
        tiles.append(found._replace(kinds=[_window_kind(axis, kind, blocks, time) for kind in found.kinds]))
    problem = Problem(lanes, pad, True, (0, plan.cols_start, 0), bounds)
    return program.launcher(kernel, tiles, problem, moved, time)


def _taps_on(axis: Axis, segment: Segment, time: PlanningTime) -> np.ndarray:
    """Three rows, (pixel, tap, window), of all that land on a segment."""
    at, length, pixel, slope = segment
    start = place(0, np.arange(axis.kernel), axis.stride, axis.dilation) - axis.before
    first, stop = (ceil_div(end - start, axis.stride).clip(0, axis.windows) for end in (at, at + length))
    counts = stop - first
    time.spend_sorting(counts.sum())
    tap = np.arange(axis.kernel).repeat(counts)
    window = np.arange(len(tap)) + (stop - counts.cumsum())[tap]
    return np.stack([pixel + slope * (start[tap] + window * axis.stride - at), tap, window])


def _shares_lines(axis: Axis) -> bool:
    """Whether neighbouring pixels have their taps in the same cache lines."""
    return axis.kernel > 1 and not geometry.is_tap_major(axis) and abs(axis.tap_step) < _SHARED_BYTES


def _is_resident(axis: Axis) -> bool:
    """Whether a window stays in the cache from its first tap to its last."""
    return abs(axis.window_step) * ceil_div(span(axis.kernel, axis.dilation), axis.stride) <= _RESIDENT_BYTES


def _least_pixels(axis: Axis) -> int:
    """In a tile, so that it uses most of the lines that it fetches."""
    if not _shares_lines(axis):
        return 1
    return axis.stride * (
        1 if _is_resident(axis) else ceil_div(2 * span(axis.kernel, axis.dilation), axis.stride)
    )


def _pixel_kind(
    axis: Axis, low: int, high: int, padding: Sequence[Segment], block: int, time: PlanningTime
) -> tuple[Kind, int]:
    """`block` pixels go into one pattern."""
    time.count_kinds(1)
    segments = [Segment(low, high - low, low, 1), *(geometry.clip(each, low, high) for each in padding)]
    pixel, tap, window = np.hstack([_taps_on(axis, each, time) for each in segments if each.length])
    base = int(window.min()) if len(window) else 0
    source = tap * axis.tap_step + (window - base) * axis.window_step
    entries = np.stack([(pixel - low) * axis.pixel_step, source, tap * axis.tap_weight_step], 1)
    bounds = _site_bounds(high - low, block)
    lengths = np.diff(bounds) * axis.pixel_step * (block > 0)
    site = bounds.searchsorted(pixel - low, "right") - 1
    groups = _groups(bounds[:-1] * axis.pixel_step, lengths, site, entries)
    if axis.stride <= high - low < axis.size and _shares_lines(axis) and _is_resident(axis):
        # Whole windows are prefetched, by the tile that meets them first.
        first, stop = steps_within(-axis.before, axis.stride, low or -axis.before, high, axis.windows)
        windows = (np.arange(first, stop) - base) * axis.window_step
        source = np.add.outer(windows, np.arange(axis.kernel) * axis.tap_step)
    return Kind(groups, np.unique(source).tobytes()), base


def col2im(
    plan: Plan, reduction: Reduction, fill: bytes, alignment: int, best_cycles: float = math.inf
) -> Choice:
    """In one pass. A pattern covers the image's inner axes; the rest give a list of taps."""
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved = plan.axes, geometry.moved_bytes(plan)
    # Other pad modes rule a copy out even where no tap lands on padding, so that no size needs a compile.
    copies = reduction.only_copies and plan.is_constant and geometry.most_taps(plan) == 1
    kernel = interpreter.copying() if copies else interpreter.reducing(reduction)
    time = PlanningTime(plan, best_cycles, moved)
    bounds = geometry.dense_cols(plan)

    def target_dim(axis: Axis) -> blocking.TargetDim:
        by_phase = not (copies or reduction.accumulate) and (axis.kernel == 1 or geometry.is_tap_major(axis))
        loop = LoopDim(axis.size, (axis.pixel_step,))
        # With the windows of each tap together, parts of several images would be too many short pieces.
        repeats = axis in plan.spatial or not any(a.kernel > 1 and geometry.is_tap_major(a) for a in axes)
        return blocking.TargetDim(
            loop, axis.stride, axis.stride if by_phase else 1, least=_least_pixels(axis), repeats=repeats
        )

    lanes = records.copy_lanes(plan.pixel_bytes) if copies else records.reduction_lanes(reduction)
    dims = {index: target_dim(axes[index]) for index in image_order(axes)}
    chosen = dict(zip(dims, blocking.choose([*dims.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        classify = functools.partial(_pixel_kind, block=chosen[index].pattern, time=time)
        tiles.append(partition.pixel_tiles(axis, chosen[index].tile, classify, chosen[index].least))
    phased = [dim for index, dim in dims.items() if chosen[index].pattern and dim.phases > 1]
    taps = math.prod(axis.taps_on_a_pixel for index, axis in enumerate(axes) if not chosen[index].pattern)
    problem = Problem(lanes, fill, copies, (plan.cols_start, 0, plan.weights_start), bounds, phased, taps)
    return program.launcher(kernel, tiles, problem, moved, time)
