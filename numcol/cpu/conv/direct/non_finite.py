"""Handles infinite and NaN weights, for which skipping the padding differs from multiplying its zeros."""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common import packing
from numcol.cpu.conv.common.geometry import windows_inside
from numcol.cpu.conv.common.schedule import Run
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim
from numcol.ops.program import FIRST_OPERAND, PACKED, RESULT, WEIGHT, Addresses

_MOST_PARTS = 64  # of a pass: more would take too long to plan
_MOST_PATCHED = 4  # bad weights: each takes calls of the general kernel


def _finite(plan: ConvPlan, panels: packing.Panels, addresses: Addresses) -> np.ndarray:
    """A mask of the packed weights: (group panels, filter panels, taps, bundles, filters, groups, depth)."""
    config = panels.config
    packed = (ctypes.c_char * panels.size).from_address(addresses[PACKED] + panels.first.offset)
    weights = np.frombuffer(memoryview(packed), config.conversion(plan, "weight").target)
    inner = panels.taps, panels.channels, config.filters, config.groups, config.depth
    return np.asarray(np.isfinite(weights)).reshape(ceil_div(panels.groups, config.groups), -1, *inner)


def _some_windows(dim: PassDim, start: int, stop: int) -> PassDim:
    first = dim.first_output + start * dim.output_stride
    return dim._replace(before=dim.before - start * dim.stride, windows=stop - start, first_output=first)


def _some_taps(dim: PassDim, start: int, stop: int) -> PassDim:
    first = dim.first_tap + start * dim.tap_stride
    return dim._replace(
        before=dim.before - start * dim.dilation, kernel=max(stop - start, 0), first_tap=first
    )


def _parts(dim: PassDim, size: int, bad_taps: Sequence[int]) -> Iterator[PassDim]:
    """Splits the windows so that no part has one of the weight's `bad_taps` in the padding."""
    places = (divmod(tap - dim.first_tap, dim.tap_stride) for tap in bad_taps)
    insides = {
        tap: windows_inside(dim, size, tap) for tap, rest in places if not rest and 0 <= tap < dim.kernel
    }
    for start, stop in itertools.pairwise(sorted({0, dim.windows, *itertools.chain(*insides.values())})):
        low = max((tap + 1 for tap, inside in insides.items() if start < inside[0]), default=0)
        high = min((tap for tap, inside in insides.items() if start >= inside[1]), default=dim.kernel)
        yield _some_windows(_some_taps(dim, low, high), start, stop)


def in_parts(plan: ConvPlan, panels: packing.Panels, runner: Callable[[ConvPlan], Run]) -> Run:
    """For a transposed convolution, whose padding must add nothing, on kernels that multiply it.

    Each pass is split where a bad tap leaves the image. Beyond, it drops that tap and those further out.
    """

    @functools.lru_cache(maxsize=8)
    def planned(finite: bytes) -> Run:
        bad = np.nonzero(~np.frombuffer(finite, bool).reshape(plan.weight.shape[3:]))
        bad_taps = [np.unique(taps).tolist() for taps in bad]
        parts = [
            [[*_parts(*axis)] for axis in zip(dims, plan.image.shape[3:], bad_taps, strict=True)]
            for dims in plan.passes
        ]
        if any(math.prod(map(len, axes)) > _MOST_PARTS for axes in parts):
            return packing.by_algorithm(plan)
        split = plan._replace(passes=tuple(each for axes in parts for each in itertools.product(*axes)))
        return packing.on_demand(plan, lambda: runner(split))

    def run(addresses: Addresses, stream: int) -> None:
        planned(_finite(plan, panels, addresses).all((0, 1, 3, 4, 5, 6)).tobytes())(addresses, stream)

    return run


def _outside(dims: Pass, sizes: Sequence[int], taps: Sequence[int]) -> Iterator[Pass]:
    """Passes of one tap of the weight, over the windows that have it in the padding."""
    indices = ((tap - dim.first_tap) // dim.tap_stride for dim, tap in zip(dims, taps, strict=True))
    alone = [_some_taps(dim, index, index + 1) for dim, index in zip(dims, indices, strict=True)]
    for axis, (dim, size) in enumerate(zip(tuple(alone), sizes, strict=True)):
        low, high = windows_inside(dim, size)
        for start, stop in (0, low), (high, dim.windows):
            alone[axis] = _some_windows(dim, start, stop)
            if all(each.windows for each in alone):
                yield tuple(alone)
        alone[axis] = _some_windows(dim, low, high)


def patched(plan: ConvPlan, panels: packing.Panels, skipping: Run, exact: Run) -> Run:
    """For a convolution that is mostly padding, where `exact` would be slow. It runs `skipping`, and then has
    the general kernel write the NaN of each bad weight that meets a zero."""
    config = panels.config
    image, weight, result, *operands = (
        view._replace(shape=(1 if index == WEIGHT else view.shape[0], 1, 1, *view.shape[3:]))
        for index, view in enumerate((*plan[:3], *plan.operands))
    )

    one_weight = plan._replace(image=image, weight=weight, result=result, operands=tuple(operands))

    @functools.lru_cache(maxsize=8)
    def at_tap(tap: int) -> Run:
        taps = [*map(int, np.unravel_index(tap, weight.shape[3:]))]
        passes = tuple(_outside(plan.passes[0], image.shape[3:], taps))
        return packing.by_algorithm(one_weight._replace(passes=passes))

    def run(addresses: Addresses, stream: int) -> None:
        finite = _finite(plan, panels, addresses)
        if finite.size - np.count_nonzero(finite) > _MOST_PATCHED:
            return exact(addresses, stream)
        skipping(addresses, stream)
        for place in np.flatnonzero(~finite):
            groups, filters, tap, bundle, row, lane, within = map(int, np.unravel_index(place, finite.shape))
            group, channel = groups * config.groups + lane, bundle * config.depth + within
            indices = group, filters * config.filters + row, channel
            moved = list(addresses)
            moved[WEIGHT] += sum(map(operator.mul, indices, weight.strides))
            for buffer, view in (RESULT, result), *enumerate(operands, FIRST_OPERAND):
                moved[buffer] += sum(map(operator.mul, indices, view.strides[1:3]))
            at_tap(tap)(moved, stream)

    return run
