"""What of a plan is compiled into its kernels: all but its sizes, which they read from a table."""

import functools
from typing import Any

import numpy as np

from numcol.core.tiles import Unsuitable
from numcol.jit.graph.folds import MOST_UNROLLED
from numcol.ops.windows import padding
from numcol.ops.windows.plan import PLAIN, Axis, Strided, WindowsPlan
from numcol.ops.windows.quantiles import MOST_FULLY_SORTED, MOST_IN_NETWORK
from numcol.ops.windows.statistic import Statistic

VARIES = -1  # a step that is in the table
MOST_INTERLEAVED = 4  # elements: a step up to this is compiled in, for shuffles to bridge
_FEW_WINDOWS = 3
_FAR = 2**40


def _is_unrolled(plan: WindowsPlan, at: int) -> bool:
    return plan.is_phase(at) and not plan.axes[at].padded


def along_lanes(plan: WindowsPlan, merged: bool = True) -> WindowsPlan:
    """With the axis last along which the lanes lie: the innermost one with more than a few windows."""
    if not plan.has_pixels or not hasattr(plan.function, "build"):
        raise Unsuitable
    plan = plan.with_channels_in_rows() if merged else plan
    return plan.with_innermost(
        max(
            range(len(plan.axes)),
            key=lambda at: (not _is_unrolled(plan, at) and plan.axes[at].windows > _FEW_WINDOWS, at),
        )
    )


def _stand_in(axis: Axis, keeps_windows: bool) -> Axis:
    """One axis for all that differ only in size. It tells whether there is padding, and if that is near."""
    if keeps_windows:
        return axis
    before = 0 if not axis.padded else 1 if padding.is_near(axis) else 2 * _FAR
    return axis._replace(size=_FAR, before=before, windows=1)


def outline_of(plan: WindowsPlan) -> WindowsPlan:
    """Only axes of phases keep their number of windows. The others have one."""
    last = len(plan.axes) - 1

    def without_sizes(array: Strided) -> Strided:
        size = array.dtype.itemsize
        known = [range(0, 1 + size * (MOST_INTERLEAVED if at == last else 1), size) for at in range(last + 1)]
        steps = tuple(
            step if step in small else VARIES for step, small in zip(array.steps, known, strict=True)
        )
        return array._replace(steps=steps, pad=array.pad and bytes(size), start=0)

    axes = tuple(_stand_in(axis, at < last and _is_unrolled(plan, at)) for at, axis in enumerate(plan.axes))
    sources, numbers = tuple(map(without_sizes, plan.sources)), (0,) * len(plan.numbers)
    return WindowsPlan(axes, sources, without_sizes(plan.result), plan.function, numbers, 1)


def statistic_of(plan: WindowsPlan, ranks: bool) -> Statistic:
    """Its function, if that is a quantile; or unless `ranks`, what a monoid gives."""
    function: Any = plan.function
    if not isinstance(function, Statistic) or function.is_blank:
        raise Unsuitable
    if function.is_rank != ranks or not function.taps:
        raise Unsuitable
    return function


def dense_across_lanes(outline: WindowsPlan) -> int | None:
    """The axis along which the result is dense, if its lanes lie far apart. Each would touch a cache line."""
    *steps, last = outline.result.steps
    size = outline.result.dtype.itemsize
    return steps.index(size) if last == VARIES and size in steps else None


def shared_axis(plan: WindowsPlan) -> int | None:
    """The innermost axis but the lanes' along which neighbouring windows have taps in common."""
    overlapping = [at for at, axis in enumerate(plan.axes[:-1]) if axis.reach(2) < 2 * axis.kernel]
    return max(overlapping, default=None)


def suits_network(plan: WindowsPlan) -> bool:
    """Whether a sorting network finds its quantile soonest."""
    shares = shared_axis(plan) is not None
    return bool(
        plan.function.taps
        <= (MOST_FULLY_SORTED if plan.function.counted else MOST_IN_NETWORK if shares else MOST_UNROLLED)
    )


@functools.lru_cache(maxsize=16)
def mask_of(outline: WindowsPlan) -> np.ndarray:
    """A statistic's footprint, with the plan's axes."""
    order = [axis.spatial for axis in outline.axes if axis.spatial != PLAIN]
    mask: np.ndarray = outline.function.footprint.mask
    return mask.transpose(order).reshape([axis.kernel for axis in outline.axes])
