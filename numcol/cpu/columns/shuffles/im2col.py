"""im2col by shuffles, straight from the image. A pattern covers the columns' inner dimensions."""

import math

import numpy as np

from numcol.core import indexmath
from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import geometry, partition
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.shuffles import axis_patterns, blocking, interpreter, loads, program, records
from numcol.cpu.columns.shuffles.patterns import Problem
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.ops.columns.plan import Axis, Plan


def _sites(count: int, block: int, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one dimension: the site of each value, and each site's offset and length."""
    bounds = axis_patterns.site_bounds(count, block)
    firsts = bounds[:-1] if step > 0 else bounds[1:] - 1  # flipped taps run backwards
    counts = np.diff(bounds)
    return np.arange(len(counts)).repeat(counts), firsts * step, counts * abs(step) * (block > 0)


def _kind(
    axis: Axis, tile: partition.WindowTile, blocks: tuple[int, int], time: PlanningTime
) -> axis_patterns.Kind:
    """`blocks` has the windows and the taps that go into one pattern."""
    time.spend_sorting(tile.windows * tile.taps)
    window, tap = np.indices((tile.windows, tile.taps)).reshape(2, -1)
    position = indexmath.place(window, tap, axis.stride, axis.dilation)
    pixel, is_read = np.zeros_like(position), np.zeros(len(position), bool)
    for at, length, first, slope in tile.segments:
        inside = (position >= at) & (position < at + length)
        pixel[inside] = first + slope * (position[inside] - at)
        is_read |= inside
    window, tap, pixel = window[is_read], tap[is_read], pixel[is_read]

    across, down = (
        _sites(tile.windows, blocks[0], axis.window_step),
        _sites(tile.taps, blocks[1], axis.tap_step),
    )
    entries = np.stack([window * axis.window_step + tap * axis.tap_step, pixel * axis.pixel_step, 0 * tap], 1)
    targets, lengths = np.add.outer(across[1], down[1]).ravel(), np.maximum.outer(across[2], down[2]).ravel()
    return axis_patterns.kind_of(targets, lengths, across[0][window] * len(down[1]) + down[0][tap], entries)


def shuffled(plan: Plan, pad: bytes, alignment: int, best_cycles: float = math.inf) -> Choice:
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved, kernel = plan.axes, geometry.moved_bytes(plan), interpreter.copying()
    time, lanes = PlanningTime(plan, best_cycles, moved), records.copy_lanes(plan.pixel_bytes)
    if not plan.pixels or any(axis.window_step < 0 for axis in axes):
        raise Unsuitable
    bounds = loads.dense_bounds(0, plan.pixel_bytes, [LoopDim(a.size, (a.pixel_step,)) for a in axes])
    dims = {
        (index, is_tap): blocking.TargetDim(loop, reuses_source=is_tap, plain=index < len(plan.plain))
        for (index, is_tap), loop in geometry.cols_dims(axes).items()
    }
    chosen = dict(zip(dims, blocking.choose([*dims.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        windows, taps = (chosen.get((index, is_tap), blocking.Blocking(0, 1)) for is_tap in (False, True))
        blocks, extents = zip(windows, taps, strict=True)
        found = partition.window_tiles(axis, extents, plan.border, least=(windows.least, taps.least))
        time.count_kinds(len(found.kinds))
        tiles.append(found._replace(kinds=[_kind(axis, kind, blocks, time) for kind in found.kinds]))
    problem = Problem(lanes, pad, True, (0, plan.cols_start, 0), bounds)
    return program.launcher(kernel, tiles, problem, moved, time)
