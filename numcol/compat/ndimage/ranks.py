"""The filters that select one of a window's taps by its rank."""

import math
from typing import Any

from numcol.compat.ndimage import arguments
from numcol.compat.ndimage.boxes import reduced
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.running import filtered
from numcol.compat.ndimage.steps import Step


def _rank_among(taps: int, rank: Any, percentile: Any) -> int:
    if percentile is not None:
        if not -100 <= percentile <= 100:
            raise RuntimeError(f"percentile must be from -100 to 100; got {percentile}")
        rank = min(int(taps * float(percentile + 100 * (percentile < 0)) / 100), taps - 1)
    if not -taps <= (rank := arguments.whole("rank", rank)) < taps:
        raise RuntimeError(f"rank must lie within the footprint's {taps} taps; got {rank}")
    return int(rank % taps)


def _ranked(
    task: Task,
    rank: Any,
    percentile: Any,
    size: Any,
    footprint: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> list[Step]:
    arguments.check_real(task.dtype)
    axes = arguments.chosen_axes(axes, task.ndim)
    shape, mask = arguments.window_of(size, footprint, len(axes))
    spans = arguments.block("footprint", shape, axes, task.ndim, origin, "constant")
    rank = _rank_among(taps := math.prod(shape) if mask is None else int(mask.sum()), rank, percentile)
    extreme = {taps - 1: "max", 0: "min"}.get(rank)
    each = arguments.for_each("mode", mode, len(axes)) if extreme and mask is None else [mode] * len(axes)
    modes = dict(zip(axes, map(arguments.pad_mode_of, each), strict=True))
    spans = {axis: span._replace(pad_mode=modes[axis]) for axis, span in spans.items()}
    if extreme:
        return reduced(task, extreme, spans, cval, mask)
    return reduced(task, "quantile", spans, cval, mask, nth=rank)


def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The tap at index `rank` of each sorted window, or NaN if that holds one. -1 is the greatest."""
    footprint = arguments.footprint_of(size, footprint)
    return filtered(_ranked, input, output, (rank, None, size, footprint, mode, cval, origin, axes))


def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The median of each window, or NaN if it holds one. Of an even number of taps it is the upper one.

    Examples
    --------
    >>> median_filter([1, 5, 2, 8, 3], 3, mode="nearest").tolist()
    [1, 2, 5, 3, 3]
    """
    footprint = arguments.footprint_of(size, footprint)
    return filtered(_ranked, input, output, (None, 50, size, footprint, mode, cval, origin, axes))


def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """`rank_filter` at rank ``int(taps * percentile / 100)``. A negative one counts down from 100."""
    footprint = arguments.footprint_of(size, footprint)
    percentile = arguments.number("percentile", percentile)
    return filtered(_ranked, input, output, (None, percentile, size, footprint, mode, cval, origin, axes))
