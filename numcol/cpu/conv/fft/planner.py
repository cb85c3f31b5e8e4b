"""Runs the tiles of an FFT convolution, and then runs again those whose error may be too large.

The bound is a share of the largest sum, which is known only at the end. A tile that misses it in float32 is
transformed in float64. One that still does, or that holds a NaN or an infinity, is convolved directly.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from numcol.core import dtypes
from numcol.core.indexmath import ceil_div
from numcol.cpu.conv.common.host_arrays import array_at, empty, standalone, taps_at
from numcol.cpu.conv.fft import tiles
from numcol.cpu.conv.fft.tiles import Outcome, Spectra
from numcol.cpu.conv.fft.tiling import Tile, Tiling
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.workers import in_parallel
from numcol.ops.conv import costs, overlap_save
from numcol.ops.conv.plan import ConvPlan, View, bytes_in
from numcol.ops.program import PACKED, WORKSPACE_ALIGNMENT, Addresses, Packing, Program

_HEADER = View((2,), (8,), dtypes.FLOAT64)  # of the packed spectra: their norm and gain
_MOST_POINTS = 1 << 23  # in the tiles that are under way at one time
_THREAD_POINTS = 100_000  # that repay waking one more
_REMEMBERED_BYTES = 16 << 20  # of spectra that a function keeps, should the next call bring the same weight


def _spectra(tiling: Tiling, taps: np.ndarray, dtype: np.dtype) -> Spectra:
    return tiles.transform_weight(tiling, taps, empty(tiling.weight_spectra(dtype)), dtype, tiling.slabs)


@functools.lru_cache(maxsize=4)
def _remembered(tiling: Tiling, data: bytes, dtype: np.dtype) -> Spectra:
    shape, _, given, *_ = overlap_save.distinct_taps(tiling.plan)[1]
    return _spectra(tiling, np.frombuffer(data, given).reshape(shape), dtype)


def _by_fft(
    tiling: Tiling, some: Sequence[Tile], addresses: Addresses, weight: Spectra
) -> dict[Tile, Outcome]:
    """Where the tiles are few or large, several threads share each."""
    allowed = min(threads.allowed(), ceil_div(tiling.total, _THREAD_POINTS))
    at_once = min(len(some), allowed, max(_MOST_POINTS // tiling.points, 1))
    slabs = tiling.slabs._replace(threads=allowed // at_once)
    outcomes = in_parallel(lambda tile: tiles.by_fft(tiling, tile, addresses, weight, slabs), some, at_once)
    return dict(zip(some, outcomes, strict=True))


def conv(plan: ConvPlan, directly: Callable[[ConvPlan], Program]) -> Program:
    tiling, dtype = Tiling(plan, costs.cheapest_blocks(plan, False)[1]), plan.product.accumulator
    wider, view = np.promote_types(dtype, dtypes.FLOAT64), tiling.weight_spectra(dtype)
    size, tolerance = bytes_in(view), overlap_save.tolerance(dtype)
    direct = functools.cache(lambda part: standalone(directly(part._replace(fastmath=False))))

    def spectra(addresses: Addresses, dtype: np.dtype) -> Spectra:
        taps, is_small = taps_at(plan, addresses), size <= _REMEMBERED_BYTES
        return _remembered(tiling, taps.tobytes(), dtype) if is_small else _spectra(tiling, taps, dtype)

    def convolve(addresses: Addresses, weight: Spectra) -> None:
        if not math.isfinite(weight.norm + weight.gain):
            return direct(plan)(addresses, 0)
        outcomes = _by_fft(tiling, tiling.tiles, addresses, weight)

        def failures() -> list[Tile]:
            allowed = tolerance * max(0, *(each.largest for each in outcomes.values()))
            return [tile for tile, outcome in outcomes.items() if outcome.error > allowed]

        if wider != dtype and (again := [tile for tile in failures() if outcomes[tile].error < math.inf]):
            outcomes.update(_by_fft(tiling, again, addresses, spectra(addresses, wider)))
        for tile in failures():
            tiles.directly(tiling, tile, addresses, direct, tiling.slabs)

    def packed(addresses: Addresses) -> tuple[np.ndarray, np.ndarray]:
        return array_at(addresses[PACKED], _HEADER), array_at(addresses[PACKED] + WORKSPACE_ALIGNMENT, view)

    @np.errstate(all="ignore")
    def pack(addresses: Addresses, stream: int) -> None:
        header, values = packed(addresses)
        header[:] = tiles.transform_weight(tiling, taps_at(plan, addresses), values, dtype, tiling.slabs)[1:]

    @np.errstate(all="ignore")
    def run(addresses: Addresses, stream: int) -> None:
        header, values = packed(addresses)
        convolve(addresses, Spectra(values, *header.tolist()))

    @np.errstate(all="ignore")
    def unpacked(addresses: Addresses, stream: int) -> None:
        convolve(addresses, spectra(addresses, dtype))

    steps = tuple(dim.dilation for dim in plan.passes[0])
    key = (
        "fft",
        view,
        (*tiling.axes,),
        tiling.transform_points,
        overlap_save.distinct_taps(plan),
        steps,
        plan.product.conjugated,
    )
    return Program(run, 0, Packing(key, WORKSPACE_ALIGNMENT + size, pack), unpacked)
