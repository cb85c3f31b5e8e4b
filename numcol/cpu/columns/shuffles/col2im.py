"""col2im by shuffles, in one pass. A pattern covers the image's inner axes; the rest give a list of taps."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import indexmath
from numcol.core.axes import LoopDim
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import geometry, partition
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.geometry import Segment
from numcol.cpu.columns.shuffles import axis_patterns, blocking, interpreter, loads, program, records
from numcol.cpu.columns.shuffles.patterns import Problem
from numcol.cpu.columns.shuffles.planning_time import PlanningTime
from numcol.ops.columns.plan import Axis, Plan, image_order


def _taps_on(axis: Axis, segment: Segment, time: PlanningTime) -> np.ndarray:
    """Three rows, (pixel, tap, window), of all that land on a segment."""
    at, length, pixel, slope = segment
    start = indexmath.place(0, np.arange(axis.kernel), axis.stride, axis.dilation) - axis.before
    first, stop = (ceil_div(end - start, axis.stride).clip(0, axis.windows) for end in (at, at + length))
    counts = stop - first
    time.spend_sorting(counts.sum())
    tap = np.arange(axis.kernel).repeat(counts)
    window = np.arange(len(tap)) + (stop - counts.cumsum())[tap]
    return np.stack([pixel + slope * (start[tap] + window * axis.stride - at), tap, window])


def _kind(
    axis: Axis, low: int, high: int, padding: Sequence[Segment], block: int, time: PlanningTime
) -> tuple[axis_patterns.Kind, int]:
    """`block` pixels go into one pattern."""
    time.count_kinds(1)
    segments = [Segment(low, high - low, low, 1), *(geometry.clip(each, low, high) for each in padding)]
    pixel, tap, window = np.hstack([_taps_on(axis, each, time) for each in segments if each.length])
    base = int(window.min()) if len(window) else 0
    source = tap * axis.tap_step + (window - base) * axis.window_step
    entries = np.stack([(pixel - low) * axis.pixel_step, source, tap * axis.tap_weight_step], 1)
    bounds = axis_patterns.site_bounds(high - low, block)
    lengths = np.diff(bounds) * axis.pixel_step * (block > 0)
    site = bounds.searchsorted(pixel - low, "right") - 1
    return axis_patterns.kind_of(bounds[:-1] * axis.pixel_step, lengths, site, entries), base


def shuffled(
    plan: Plan, reduction: Reduction, fill: bytes, alignment: int, best_cycles: float = math.inf
) -> Choice:
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved = plan.axes, geometry.moved_bytes(plan)
    # Other pad modes rule a copy out even where no tap lands on padding, so that no size needs a compile.
    copies = reduction.only_copies and plan.border == indexmath.CONSTANT and geometry.most_taps(plan) == 1
    kernel = interpreter.copying() if copies else interpreter.reducing(reduction)
    time = PlanningTime(plan, best_cycles, moved)
    cols = [LoopDim(a.kernel, (a.tap_step,)) for a in axes] + [
        LoopDim(a.windows, (a.window_step,)) for a in axes
    ]
    bounds = loads.dense_bounds(plan.cols_start, plan.cols_bytes, cols)

    def target_dim(axis: Axis) -> blocking.TargetDim:
        by_phase = not (copies or reduction.accumulate) and (axis.kernel == 1 or geometry.is_tap_major(axis))
        loop = LoopDim(axis.size, (axis.pixel_step,))
        return blocking.TargetDim(loop, axis.stride, axis.stride if by_phase else 1)

    lanes = records.copy_lanes(plan.pixel_bytes) if copies else records.reduction_lanes(reduction)
    dims = {index: target_dim(axes[index]) for index in image_order(axes)}
    chosen = dict(zip(dims, blocking.choose([*dims.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        classify = functools.partial(_kind, block=chosen[index].pattern, time=time)
        tiles.append(
            partition.pixel_tiles(axis, chosen[index].tile, plan.border, classify, chosen[index].least)
        )
    phased = [dim for index, dim in dims.items() if chosen[index].pattern and dim.phases > 1]
    problem = Problem(lanes, fill, copies, (plan.cols_start, 0, plan.weights_start), bounds, phased)
    return program.launcher(kernel, tiles, problem, moved, time)
