"""Runs the tiles of an FFT convolution, and then runs again those whose error may be too large.

The bound is a share of the largest sum, which is known only at the end. A tile that misses it in float32 is
transformed in float64. One that still does, or that holds a NaN or an infinity, is convolved directly.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core import dtypes
from numcol.cpu.conv.common import schedule
from numcol.cpu.conv.common.host_arrays import array_at, taps_at
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.fft.tiles import Outcome, Spectra, Tile, Tiling
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.workers import in_parallel, in_turn
from numcol.internals.numpy import address_of
from numcol.ops.conv import costs, overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import (
    PACKED,
    WORKSPACE,
    WORKSPACE_ALIGNMENT,
    Addresses,
    Packing,
    Program,
    aligned,
    self_contained,
)

_HEADER = View((2,), (8,), dtypes.FLOAT64)  # of the packed spectra: their norm and gain
_LARGE_TILE = 1 << 19  # points: all threads share such a tile, so that each needs no memory for one
_SHARED_TILE = 1 << 18  # and this one, if there are too few for each to have its own


def _standalone(program: Program) -> Run:
    """With a workspace of its own."""
    run, size, *_ = self_contained(program)

    def with_workspace(addresses: Addresses, stream: int) -> None:
        block = np.empty(size + WORKSPACE_ALIGNMENT, np.uint8)
        run([*addresses[:WORKSPACE], aligned(address_of(block)), *addresses[WORKSPACE + 1 :]], stream)

    return with_workspace


def _convolve(tiling: Tiling, tiles: Sequence[Tile], addresses: Addresses, weight: Spectra) -> list[Outcome]:
    few = 2 * len(tiles) <= threads.allowed()
    if tiling.points > (_SHARED_TILE if few else _LARGE_TILE):
        return [tiling.convolve(tile, addresses, weight, in_parallel) for tile in tiles]
    return in_parallel(lambda tile: tiling.convolve(tile, addresses, weight, in_turn), tiles)


def conv(plan: ConvPlan, directly: Callable[[ConvPlan], Program]) -> Program:
    tiling, dtype = Tiling(plan, costs.cheapest_blocks(plan, False)[1]), plan.product.accumulator
    wider, view = np.promote_types(dtype, dtypes.FLOAT64), tiling.weight_view(dtype)
    direct = functools.cache(lambda part: _standalone(directly(part._replace(fastmath=False))))

    @np.errstate(all="ignore")
    def pack(addresses: Addresses, stream: int) -> None:
        values = array_at(addresses[PACKED] + WORKSPACE_ALIGNMENT, view)
        spectra = tiling.transform_weight(taps_at(plan, addresses), values, dtype, in_parallel)
        array_at(addresses[PACKED], _HEADER)[:] = spectra.norm, spectra.gain

    def widened(addresses: Addresses) -> Spectra:
        wide = tiling.weight_view(wider)
        values = np.ndarray(wide.shape, wide.dtype, np.empty(wide.size, wide.dtype), 0, wide.strides)
        return tiling.transform_weight(taps_at(plan, addresses), values, wider, in_parallel)

    @np.errstate(all="ignore")
    def run(addresses: Addresses, stream: int) -> None:
        values = array_at(addresses[PACKED] + WORKSPACE_ALIGNMENT, view)
        weight = Spectra(values, *array_at(addresses[PACKED], _HEADER).tolist())
        if not math.isfinite(weight.norm + weight.gain):
            return direct(plan)(addresses, stream)
        outcomes = dict(zip(tiling.tiles, _convolve(tiling, tiling.tiles, addresses, weight), strict=True))

        def failures() -> list[Tile]:
            allowed = overlap_save.tolerance(dtype) * max(0, *(each.largest for each in outcomes.values()))
            return [tile for tile, outcome in outcomes.items() if outcome.error > allowed]

        if wider != dtype and (again := [tile for tile in failures() if outcomes[tile].error < math.inf]):
            outcomes.update(zip(again, _convolve(tiling, again, addresses, widened(addresses)), strict=True))
        for tile in failures():
            tiling.convolve_directly(tile, addresses, direct, in_parallel)

    dims = tuple((dim.kernel, dim.dilation) for dim in plan.passes[0])
    key = "fft", view, tuple(tiling.lengths), overlap_save.distinct_taps(plan), dims, plan.product.conjugated
    return Program(run, 0, Packing(key, WORKSPACE_ALIGNMENT + schedule.bytes_in(view), pack))
