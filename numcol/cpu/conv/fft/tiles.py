"""Convolves one tile: by FFT, or directly.

Each call of NumPy hands the GIL over, which with many threads takes longer than a pass over the tile.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import CONSTANT, reach
from numcol.cpu.conv.common.host_arrays import array_at, empty
from numcol.cpu.conv.common.schedule import Run
from numcol.cpu.conv.fft import row_sums, staging, transforms
from numcol.cpu.conv.fft.slabs import Slab, Slabs
from numcol.cpu.conv.fft.tiling import Piece, Tile, Tiling
from numcol.cpu.runtime.workers import in_parallel
from numcol.internals.numpy import address_of
from numcol.jit import host
from numcol.ops.conv import overlap_save
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import IMAGE, WEIGHT, Addresses


class Spectra(NamedTuple):
    """Of the weight, with what `block_error` needs to know of it."""

    values: np.ndarray
    norm: float
    gain: float


class Outcome(NamedTuple):
    error: float  # at most
    largest: float  # of the tile's sums, at least


_FEW_BLOCKS = 16  # in a tile: with more, its norm says too little about each
_NOT_FINITE = Outcome(math.inf, 0)


def transform_weight(
    tiling: Tiling, taps: np.ndarray, values: np.ndarray, dtype: np.dtype, slabs: Slabs
) -> Spectra:
    """Fills `values`. A cross-correlation multiplies by the conjugate spectrum of the conjugate weight."""
    dims, outer, last = tiling.dims, values.shape[: 1 + len(tiling.dims)], tiling.axes[-1]
    kernels = taps.swapaxes(0, 2).astype(dtype).reshape(*outer, 1, 1, *taps.shape[3:])
    kernels = kernels if tiling.plan.product.conjugated == "weight" else kernels.conj()
    shape = [*outer, *map(overlap_save.span_of, dims)]
    places = *map(slice, outer), *(slice(0, overlap_save.span_of(dim), dim.dilation) for dim in dims)
    shape[last] = tiling.lengths[last - len(outer)]
    spread = np.zeros(shape, dtype)
    spread[places] = kernels * math.sqrt(tiling.transform_points)  # the transforms are orthonormal
    slabs.map(lambda at: values[at].fill(0), values)
    transforms.forward(spread, values, tiling.axes, slabs)
    summed = tiling.summed[:1] if tiling.summed else ()  # along which the rows' errors may all add up
    growth = 1 + math.sqrt(tiling.summed[1].kernel) / 3 if tiling.summed else 1  # for that sum's own error
    gains = slabs.map(lambda at: np.abs(np.conj(values[at], values[at])).sum(summed).max(), values, *summed)
    norms = np.sqrt(np.square(np.abs(kernels), dtype=float).sum(tuple(tiling.axes), keepdims=True))
    return Spectra(values, float(norms.sum(summed).max()), growth * float(np.max(gains)))


def _stage(tiling: Tiling, pixels: np.ndarray, tile: Tile, addresses: Addresses, slabs: Slabs) -> float:
    """Returns a bound on the root of any transform's mean square, summed over the channels."""
    image, plan = array_at(addresses[IMAGE], tiling.image), tiling.plan
    starts = 0, *(own.start * dim.stride - dim.before for own, dim in zip(tile, tiling.dims, strict=True))
    rows = [tiling.summed[0] - len(tile)] if tiling.summed else []  # each has transforms of its own

    def copy(at: Slab) -> float:
        part, corner = pixels[at], [start + (own.start or 0) for start, own in zip(starts, at, strict=True)]
        staging.stage(part, image, corner, tiling.ends, plan.border)
        if plan.product.conjugated == "image":
            np.conj(part, part)
        return transforms.norm(part, rows)

    points = tiling.transform_points
    rms = math.hypot(*slabs.map(copy, pixels)) / math.sqrt(points)  # if one had it all
    if pixels.size <= _FEW_BLOCKS * points * math.prod(pixels.shape[axis] for axis in (0, *rows)):
        return rms
    peak = max(slabs.map(lambda at: transforms.peak(pixels[at]), pixels))
    return min(rms, peak * math.sqrt(tiling.channels * (1 + (pixels.dtype.kind == "c"))))


def _moved(tiling: Tiling, addresses: Addresses, image: np.ndarray, corner: Sequence[int]) -> list[int]:
    """A call's addresses for another image, and for the outputs from `corner` on."""
    moved = [address_of(image), *addresses[IMAGE + 1 :]]
    for output in tiling.outputs:
        moved[output.buffer] += output.at(corner).offset
    return moved


def by_fft(tiling: Tiling, tile: Tile, addresses: Addresses, weight: Spectra, slabs: Slabs) -> Outcome:
    """In the precision of the weight's spectra. It writes nothing if a number is not finite."""
    accumulator, weights = tiling.plan.product.accumulator, weight.values
    dtype = weights.real.dtype if accumulator.kind == "f" else weights.dtype
    size, arrays, pieces = tiling.form(tuple(map(len, tile)), dtype)
    memory = np.empty(size + host.LINE, np.uint8)  # malloc keeps one block mapped, and would not several
    first = -address_of(memory) % host.LINE
    pixels, *stages, sums = (
        np.ndarray(view.shape, view.dtype, memory, first + start, view.strides) for view, start in arrays
    )
    if not math.isfinite(rms := _stage(tiling, pixels, tile, addresses, slabs)):
        return _NOT_FINITE
    weights = weights[:, :, tile[1].start : tile[1].stop] if weights.shape[2] > 1 else weights
    if tiling.summed:
        (axis, dim), (blocks, spectra, _) = tiling.summed, stages
        transforms.forward(blocks, spectra, tiling.axes, slabs)
        row_sums.correlate(spectra, weights, axis, dim.dilation, slabs)
        rows = (*[slice(None)] * axis, slice(spectra.shape[axis] - weights.shape[axis] + 1))
        peak = transforms.inverse(spectra[rows], sums[rows], tiling.axes, slabs)
    else:
        weights = weights.reshape(tiling.channels, -1, *weights.shape[1:])
        peak = transforms.convolve((*stages, sums), weights, tiling.axes, slabs)
    error = overlap_save.block_error(rms, peak, weight.norm, weight.gain, *overlap_save.precision(dtype))
    if not math.isfinite(error):
        return _NOT_FINITE
    sums, starts = sums.astype(accumulator, copy=False), (0, *(own.start for own in tile))

    def finish(piece: Piece) -> float:
        kept = sums[piece.blocks][piece.slab]
        piece.finish(_moved(tiling, addresses, kept, [*map(operator.add, starts, piece.corner)]), 0)
        sampled = transforms.peak(kept[piece.sample])
        suffices = error < overlap_save.tolerance(accumulator) * (sampled - error)
        return sampled if suffices else transforms.peak(kept)

    return Outcome(error, min(max(in_parallel(finish, pieces, slabs.threads)), peak) - error)


def _part(view: View, shape: Sequence[int], steps: Sequence[int]) -> View:
    """A box of it that may start anywhere."""
    strides = tuple(step * (size > 1) for step, size in zip(steps, shape, strict=True))
    alignment = math.gcd(view.alignment, *view.strides)
    return view._replace(shape=tuple(shape), strides=strides, alignment=alignment)


def directly(
    tiling: Tiling, tile: Tile, addresses: Addresses, runner: Callable[[ConvPlan], Run], slabs: Slabs
) -> None:
    """On a padded copy of its pixels, so that all tiles of one size have one plan."""
    plan, dtype = tiling.plan, tiling.plan.product.accumulator
    extents = [reach(len(own), *dim[:3]) for own, dim in zip(tile, tiling.dims, strict=True)]
    pixels = empty(view := tiling.pixels(extents, dtype))
    _stage(tiling, pixels, tile, addresses, slabs)
    image = _part(view, view.shape, view.strides).transposed(1, 2, 0)
    weight = _part(plan.weight, (len(tile[1]), *plan.weight.shape[1:]), plan.weight.strides)
    result, *operands = (
        _part(view, (tiling.filters, *map(len, tile)), output.steps).transposed(1, 2, 0)
        for view, output in zip((plan.result, *plan.operands), tiling.outputs, strict=True)
    )
    dims = tuple(
        dim._replace(before=0, windows=len(own), first_output=0, output_stride=1)
        for own, dim in zip(tile[2:], plan.passes[0], strict=True)
    )
    conjugated = "weight" if plan.product.conjugated == "weight" else None
    product = plan.product._replace(image=dtype, conjugated=conjugated)
    alone = ConvPlan(image, weight, result, (*operands,), (dims,), CONSTANT, True, product, plan.output_stage)
    moved = _moved(tiling, addresses, pixels, [0, *(own.start for own in tile)])
    moved[WEIGHT] += tile[1].start * plan.weight.strides[0]
    runner(alone)(moved, 0)
