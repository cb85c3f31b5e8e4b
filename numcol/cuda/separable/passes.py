"""A separable filter in passes, each along as many axes as gain from being fused. Most need only one.

Between two passes lie sums in the workspace. A large image goes in *slabs*, so that they stay few.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from numcol.core.indexmath import CONSTANT, ceil_div, round_up
from numcol.core.tiles import first_suitable
from numcol.cuda.runtime.launch import CHUNK, Launch, Limits, Schedule
from numcol.cuda.separable import dense, fused, toeplitz
from numcol.cuda.separable.problem import (
    Array,
    Axis,
    Problem,
    arrays_of,
    has_few_channels,
    in_roles,
    innermost_first,
    merged,
    plain_axes,
)
from numcol.jit.arithmetic import OutputStage
from numcol.ops.program import WORKSPACE, aligned
from numcol.ops.separable.plan import SeparablePlan

# Columns that neighbouring tiles both sum down, or that lie in the padding: at most so many, and past
# `fused.UNROLLED` taps at most a share of a row.
_WIDEST_HALO, _HALO_SHARE = 128, 1 / 8
# A slab's sums take so many bytes, which is long beside a launch; or more, if there would be too many.
_SLAB_BYTES, _MOST_SLABS = 64 << 20, 64
_SLAB_UNIT = 16  # windows, so that all slabs are aligned alike and share their kernels


def _groups(axes: Sequence[Axis]) -> list[list[int]]:
    """The axes of each pass, innermost first. Those that shrink the image most go first, else the outer."""
    channels = merged(axes)[0].size if has_few_channels(merged(axes)) else 1
    columns = next(at for at in range(len(axes)) if math.prod(a.size for a in axes[:at]) >= channels)

    def joins(group: list[int], axis: Axis) -> bool:
        first, outer = axes[group[0]], len(group) - (group[0] == columns)
        halo = first.reach(1) - 1 if group[0] == columns else 0
        if halo * channels > _WIDEST_HALO or halo > max(fused.UNROLLED, _HALO_SHARE * first.size):
            return False
        is_short = max(first.kernel, axis.kernel) <= fused.LONGEST
        return is_short and (outer == 0 or (outer == 1 and fused.can_walk(axis)))

    groups: list[list[int]] = []
    for at, axis in enumerate(axes):
        if axis.is_plain:
            continue
        if not groups or not joins(groups[-1], axis):
            groups.append([])
        groups[-1].append(at)
    groups.reverse()
    return sorted(groups, key=lambda group: math.prod(axes[at].windows / axes[at].size for at in group))


def _axes(plan: SeparablePlan, axes: list[Axis]) -> Iterator[Axis]:
    step = plan.weights.strides[0]
    yield from axes[:3]
    for axis, own in zip(axes[3:], plan.axes, strict=True):
        yield axis._replace(
            kernel=own.kernel * own.is_filtered, stride=own.stride, dilation=own.dilation, before=own.before,
            border=own.border, weight_step=own.tap_stride * step, first_weight=(own.first_tap or 0) * step,
        )  # fmt: skip


def _slabs(
    axes: list[Axis], arrays: list[Array], free: Sequence[int], most: int
) -> Iterator[tuple[list[Axis], list[Array]]]:
    """Of about `most` windows, cut along the last of the `free` axes. No later pass may sum along those."""
    total = math.prod(axis.windows for axis in axes)
    if total <= most or not free:
        yield axes, arrays
        return
    axis = axes[at := free[-1]]
    extent = ceil_div(axis.windows, ceil_div(total, most))
    extent = round_up(extent, _SLAB_UNIT) if extent > _SLAB_UNIT or not axis.is_plain else extent
    for first in range(0, axis.windows, extent):
        count, moves = min(extent, axis.windows - first), [first * step for step in axis.steps]
        part = axis._replace(size=count, windows=count)
        if not axis.is_plain:  # its taps reach into the other slabs
            moves[0], before = 0, axis.before - first * axis.stride
            part = axis._replace(windows=count, before=before, whole_padding=axis.padding)
        moved = [array._replace(start=array.start + move) for array, move in zip(arrays, moves, strict=True)]
        yield from _slabs([*axes[:at], part, *axes[at + 1 :]], moved, free[:-1] if count == 1 else (), most)


def _passes(
    plan: SeparablePlan, groups: list[list[int]], axes: list[Axis], arrays: list[Array], limits: Limits
) -> tuple[list[Launch], int]:
    """With their workspace."""
    sums, launches, workspace = plan.output_stage.accumulator, [], 0
    earlier: list[Axis] = []
    source, sizes, steps = arrays[0], [axis.size for axis in axes], [axis.steps[0] for axis in axes]
    pad = plan.pad
    for group in groups:
        made = [axes[at].windows if at in group else size for at, size in enumerate(sizes)]
        targets, stage, following = arrays[1:], plan.output_stage, [axis.steps[1:] for axis in axes]
        if group is not groups[-1]:
            targets, stage = [Array(WORKSPACE, sums, CHUNK, start=workspace)], OutputStage(sums, sums)
            following = [(math.prod(made[:at]) * sums.itemsize * (size > 1),) for at, size in enumerate(made)]
            workspace += aligned(math.prod(made) * sums.itemsize)
        own = [
            (axis if at in group else Axis(size, size, ()))._replace(steps=(steps[at], *following[at]))
            for at, (axis, size) in enumerate(zip(axes, sizes, strict=True))
        ]
        is_long = axes[group[0]].kernel > fused.LONGEST
        kept = [axis for axis in own if axis.size > 1 or not axis.is_plain]
        # The earlier passes would have filtered this one's constant padding too.
        scaled = any(pad) and any(axes[at].border == CONSTANT for at in group)
        roles = in_roles(kept, own[group[0]] if is_long else None)
        problem = Problem(*roles, [source, *targets], plan.weights.dtype, stage, pad, earlier * scaled)
        kernels = [dense.launch] if is_long else [toeplitz.launch, fused.launch]
        launches.append(first_suitable(kernels, problem, limits))
        earlier += [axes[at] for at in group if axes[at].kernel]
        source, sizes, steps = targets[0], made, [each[0] for each in following]
        pad = np.frombuffer(plan.pad, plan.image.dtype).astype(sums).tobytes()
    return launches, workspace


def schedule(plan: SeparablePlan, limits: Limits) -> Schedule:
    arrays, views = arrays_of(plan)
    axes = innermost_first([*_axes(plan, plain_axes(views))])
    groups = _groups(axes)
    free = [at for at, axis in enumerate(axes) if len(groups) > 1 and (axis.is_plain or at in groups[0])]
    most = max(_SLAB_BYTES // plan.output_stage.accumulator.itemsize, plan.result.size // _MOST_SLABS)
    slabs = [_passes(plan, groups, *slab, limits) for slab in _slabs(axes, arrays, free, most)]
    return Schedule([launch for launches, _ in slabs for launch in launches], max(size for _, size in slabs))
