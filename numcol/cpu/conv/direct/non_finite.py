"""Weights that are not all finite: only finite ones make a zero in the padding the same as no tap."""

import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv import general
from numcol.cpu.conv.common import packing
from numcol.cpu.conv.common.packing import Panels
from numcol.cpu.conv.common.schedule import Run
from numcol.ops.conv.plan import ConvPlan, Pass, PassDim
from numcol.ops.program import FIRST_OPERAND, PACKED, RESULT, WEIGHT, Addresses

_MOST_PARTS = 64  # of a pass: more would take too long to plan
_MOST_PATCHED = 4  # weights


def _finite(plan: ConvPlan, panels: Panels, addresses: Addresses) -> np.ndarray:
    """Of the packed weights: (panels of groups, of filters, taps, channels, filters, groups, a bundle)."""
    config = panels.config
    packed = (ctypes.c_char * panels.size).from_address(addresses[PACKED] + panels.first.offset)
    weights = np.frombuffer(memoryview(packed), config.conversion(plan, "weight").target)
    inner = panels.taps, panels.channels, config.filters, config.groups, config.depth
    return np.asarray(np.isfinite(weights)).reshape(ceil_div(panels.groups, config.groups), -1, *inner)


def _some_windows(dim: PassDim, start: int, stop: int) -> PassDim:
    return dim._replace(
        before=dim.before - start * dim.stride,
        windows=stop - start,
        first_output=dim.first_output + start * dim.output_stride,
    )


def _parts(dim: PassDim, size: int, bad_taps: Sequence[int]) -> Iterator[PassDim]:
    """`spoiled` has the taps of the whole weight, along this axis, that are to stay inside the image."""
    places = (divmod(tap - dim.first_tap, dim.tap_stride) for tap in bad_taps)
    insides = {
        tap: indexmath.steps_within(tap * dim.dilation - dim.before, dim.stride, 0, size, dim.windows)
        for tap, rest in places
        if not rest and 0 <= tap < dim.kernel
    }
    for start, stop in itertools.pairwise(sorted({0, dim.windows, *itertools.chain(*insides.values())})):
        low = max((tap + 1 for tap, inside in insides.items() if start < inside[0]), default=0)
        high = min((tap for tap, inside in insides.items() if start >= inside[1]), default=dim.kernel)
        some = dim._replace(
            kernel=max(high - low, 0),
            before=dim.before - low * dim.dilation,
            first_tap=dim.first_tap + low * dim.tap_stride,
        )
        yield _some_windows(some, start, stop)


def in_parts(plan: ConvPlan, panels: Panels, runner: Callable[[ConvPlan], Run]) -> Run:
    """For a transposed convolution on kernels that multiply its padding. Each pass is split where the tap of
    such a weight leaves the image, and beyond that place goes without it and without the taps further out.

    `runner` plans passes that use these panels.
    """
    kernel = plan.weight.shape[3:]

    @functools.lru_cache(maxsize=8)
    def planned(finite: bytes) -> Run:
        bad_taps = [
            np.unique(taps).tolist() for taps in np.nonzero(~np.frombuffer(finite, bool).reshape(kernel))
        ]
        parts = [
            [[*_parts(*axis)] for axis in zip(dims, plan.image.shape[3:], bad_taps, strict=True)]
            for dims in plan.passes
        ]
        if any(math.prod(map(len, axes)) > _MOST_PARTS for axes in parts):
            return general.conv(plan).run
        split = plan._replace(passes=tuple(each for axes in parts for each in itertools.product(*axes)))
        return packing.on_demand(plan, lambda: runner(split))

    def run(addresses: Addresses, stream: int) -> None:
        planned(_finite(plan, panels, addresses).all((0, 1, 3, 4, 5, 6)).tobytes())(addresses, stream)

    return run


def _outside(dims: Pass, sizes: Sequence[int], taps: Sequence[int]) -> Iterator[Pass]:
    """Passes of one tap of the weight, over the windows that have it in the padding."""
    alone = [
        dim._replace(
            kernel=1,
            before=dim.before - (tap - dim.first_tap) // dim.tap_stride * dim.dilation,
            first_tap=tap,
        )
        for dim, tap in zip(dims, taps, strict=True)
    ]
    for axis, (dim, size) in enumerate(zip(tuple(alone), sizes, strict=True)):
        low, high = indexmath.steps_within(-dim.before, dim.stride, 0, size, dim.windows)
        for start, stop in (0, low), (high, dim.windows):
            alone[axis] = _some_windows(dim, start, stop)
            if all(each.windows for each in alone):
                yield tuple(alone)
        alone[axis] = _some_windows(dim, low, high)


def patched(plan: ConvPlan, panels: Panels, skipping: Run, exact: Run) -> Run:
    """For a convolution that is mostly padding, and so far slower if it is `exact`. After `skipping` that,
    the general kernel makes the NaN of each weight that meets a zero."""
    config = panels.config
    image, weight, result, *operands = (
        view._replace(shape=(1 if index == WEIGHT else view.shape[0], 1, 1, *view.shape[3:]))
        for index, view in enumerate((*plan[:3], *plan.operands))
    )

    @functools.lru_cache(maxsize=8)
    def at_tap(tap: int) -> Run:
        taps = [*map(int, np.unravel_index(tap, weight.shape[3:]))]
        passes = tuple(_outside(plan.passes[0], image.shape[3:], taps))
        return general.conv(
            plan._replace(image=image, weight=weight, result=result, operands=tuple(operands), passes=passes)
        ).run

    def run(addresses: Addresses, stream: int) -> None:
        finite = _finite(plan, panels, addresses)
        if finite.size - np.count_nonzero(finite) > _MOST_PATCHED:
            return exact(addresses, stream)
        skipping(addresses, stream)
        for place in np.flatnonzero(~finite):
            groups, filters, tap, bundle, row, lane, within = map(int, np.unravel_index(place, finite.shape))
            indices = (
                groups * config.groups + lane,
                filters * config.filters + row,
                bundle * config.depth + within,
            )
            moved = list(addresses)
            moved[WEIGHT] += sum(map(operator.mul, indices, weight.strides))
            for buffer, view in (RESULT, result), *enumerate(operands, FIRST_OPERAND):
                moved[buffer] += sum(map(operator.mul, indices, view.strides[1:3]))
            at_tap(tap)(moved, stream)

    return run
