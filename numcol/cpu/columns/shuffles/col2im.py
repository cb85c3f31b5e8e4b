"""col2im by patterns, in one pass. They cover the image's innermost axes; the others give a list of taps."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from numcol.core import indexmath
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import geometry, pixel_tiles
from numcol.cpu.columns.budget import Choice
from numcol.cpu.columns.shuffles import blocking, interpreter, loads, parts, program, records
from numcol.cpu.columns.shuffles.patterns import Job
from numcol.cpu.columns.shuffles.planning_time import Effort
from numcol.cpu.columns.strided import staging
from numcol.cpu.columns.strided.staging import Segment
from numcol.ops.columns.plan import Axis, Plan, image_order


def _entries(axis: Axis, shown: Segment, effort: Effort) -> np.ndarray:
    """(pixel, tap, window) for all that land on a segment."""
    start = indexmath.place(0, np.arange(axis.kernel), axis.stride, axis.dilation) - axis.before
    ends = shown.position, shown.position + shown.length
    first, stop = (ceil_div(end - start, axis.stride).clip(0, axis.windows) for end in ends)
    counts = stop - first
    effort.on_entries(counts.sum())
    tap = np.arange(axis.kernel).repeat(counts)
    window = np.arange(len(tap)) + (stop - counts.cumsum())[tap]
    pixel = shown.pixel + shown.slope * (start[tap] + window * axis.stride - shown.position)
    return np.stack([pixel, tap, window])


def _kind(
    axis: Axis, low: int, high: int, padding: Sequence[Segment], chunk: int, effort: Effort
) -> tuple[parts.Kind, int]:
    """`chunk` pixels go into one pattern; none, if the axis lies outside them."""
    effort.on_kinds(1)
    shown = [Segment(low, high - low, low, 1), *(pixel_tiles.showing(each, low, high) for each in padding)]
    pixel, tap, window = np.hstack([_entries(axis, each, effort) for each in shown if each.length])
    base = int(window.min()) if len(window) else 0
    source = tap * axis.tap_step + (window - base) * axis.window_step
    entries = np.stack([(pixel - low) * axis.pixel_step, source, tap * axis.tap_weight_step], 1)
    bounds = parts.chunks(high - low, chunk)
    lengths = np.diff(bounds) * axis.pixel_step * (chunk > 0)
    place = bounds.searchsorted(pixel - low, "right") - 1
    return parts.kind_of(bounds[:-1] * axis.pixel_step, lengths, place, entries), base


def _copies(plan: Plan, reduction: Reduction) -> bool:
    """Padding that folds back rules it out even where there is none, so that no size needs another kernel."""
    return reduction.only_copies and plan.border == indexmath.CONSTANT and geometry.most_taps(plan) == 1


def shuffled(
    plan: Plan, reduction: Reduction, fill: bytes, alignment: int, rival: float = math.inf
) -> Choice:
    if not records.AVAILABLE:
        raise Unsuitable
    axes, moved, copies = plan.axes, geometry.moved_bytes(plan), _copies(plan, reduction)
    compiled = interpreter.copying() if copies else interpreter.reducing(reduction)
    effort = Effort(plan, rival, moved)
    counts = [pair for a in axes for pair in ((a.kernel, a.tap_step), (a.windows, a.window_step))]
    bounds = loads.dense_bounds(plan.cols_start, plan.cols_bytes, counts)

    def digit(axis: Axis) -> blocking.Digit:
        drafts = not (copies or reduction.accumulate) and (axis.kernel == 1 or staging.taps_outside(axis))
        return blocking.Digit(axis.size, axis.pixel_step, axis.stride, axis.stride if drafts else 1)

    lanes = records.copy_lanes(plan.pixel_bytes) if copies else records.reduction_lanes(reduction)
    digits = {index: digit(axes[index]) for index in image_order(axes)}
    cuts = dict(zip(digits, blocking.cuts([*digits.values()], lanes, moved), strict=True))
    tiles = []
    for index, axis in enumerate(axes):
        chunk, extent = cuts[index]
        describe = functools.partial(_kind, chunk=chunk, effort=effort)
        tiles.append(pixel_tiles.axis_tiles(axis, extent, plan.border, describe, cuts[index].least))
    phases = [
        (each.step // plan.pixel_bytes, each.size, each.phases)
        for index, each in digits.items()
        if cuts[index].chunk and each.phases > 1
    ]
    job = Job(lanes, fill, copies, (plan.cols_start, 0, plan.weights_start), bounds, phases)
    return program.launcher(compiled, tiles, job, moved, effort)
