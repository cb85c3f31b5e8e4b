"""Convolution by FFT in blocks (overlap-save): the blocks' geometry, and an estimate of their error.

A *block* of the padded image is transformed, multiplied by the weight's spectrum and transformed back. That
is a circular convolution, of which the windows that do not wrap round are kept. So blocks overlap by a span.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from numcol.core import dtypes, indexmath
from numcol.ops.conv.plan import ConvPlan, PassDim, View

# A transform's worst error, in roundings: for white noise, for noise in the weight's strongest band, and
# beside a peak. They leave room above what tones, steps, spikes and noise give.
_WHITE, _NARROW, _PEAK = 20, 4, 8


class BlockDim(NamedTuple):
    """One axis. Without taps to sum it is not transformed, and its blocks have one point."""

    length: int  # of the transform
    windows: int  # that a block yields
    step: int  # pixels from one block to the next
    count: int  # type: ignore[assignment]
    is_summed: bool = False  # its taps are summed directly, between the transforms of the other axes


def span_of(dim: PassDim) -> int:
    return indexmath.span(dim.kernel, dim.dilation)


def reach_of(dim: PassDim) -> int:
    return indexmath.reach(dim.windows, dim.kernel, dim.stride, dim.dilation)


def whole_length(dim: PassDim, size: int, border: int) -> int:
    """Of one block for the whole axis. Its last windows may wrap round into the zeros before the image."""
    if border != indexmath.CONSTANT:
        return reach_of(dim)
    least = span_of(dim), (dim.windows - 1) * dim.stride + 1, size + dim.before, reach_of(dim) - dim.before
    return min(max(least), reach_of(dim))


def block_dim(dim: PassDim, length: int, whole: int) -> BlockDim:
    windows = dim.windows if length >= whole else indexmath.window_count(length, *dim[:3])
    return BlockDim(length, windows, windows * dim.stride, indexmath.ceil_div(dim.windows, windows))


def spectrum_dtype(dtype: np.dtype) -> np.dtype:
    return np.promote_types(dtype, np.complex64)


def spectrum_shape(lengths: Sequence[int], dtype: np.dtype) -> tuple[int, ...]:
    """A real block's spectrum is symmetric, so half of its last axis is left out."""
    return (*lengths[:-1], lengths[-1] if dtypes.is_complex(dtype) else lengths[-1] // 2 + 1)


@functools.lru_cache(maxsize=64)
def distinct_taps(plan: ConvPlan) -> tuple[int, View]:
    """The taps of the one pass in its order, and their offset. A filter that all groups share counts once."""
    weight, (dims,) = plan.weight, plan.passes
    axes = list(zip(dims, weight.strides[3:], strict=True))
    shape = weight.shape[0] if weight.strides[0] else 1, *weight.shape[1:3], *(dim.kernel for dim in dims)
    strides = *weight.strides[:3], *(dim.tap_stride * step for dim, step in axes)
    return sum(dim.first_tap * step for dim, step in axes), View(shape, strides, weight.dtype)


def kernel_count(plan: ConvPlan) -> int:
    return math.prod(distinct_taps(plan)[1].shape[:3])


def tolerance(dtype: np.dtype) -> float:
    """What `fastmath` may lose with sums of this dtype, as a share of the largest of them."""
    return 5e-5 if dtypes.real_part(dtype) == dtypes.FLOAT32 else 1e-10


@functools.cache
def precision(dtype: np.dtype) -> tuple[float, float]:
    """The relative error of a rounding, and the size under which numbers lose digits."""
    return float(np.finfo(dtype).eps) / 2, float(np.finfo(dtype).smallest_normal)


@register_jitable
def block_error(rms: float, peak: float, norm: float, gain: float, rounding: float, tiny: float) -> float:
    """An FFT spreads its error over the block, so it depends on all that the block holds.

    `rms` is of the block's pixels, and `peak` its largest sum, among the discarded ones too. `norm` is the
    weight's 2-norm, and `gain` the largest magnitude in its spectrum. It is not finite unless they all are.
    """
    underflow = tiny * (1 + rms + gain) if rms > 0 and gain > 0 else 0.0
    return rounding * (rms * (_WHITE * norm + _NARROW * gain) + _PEAK * peak) + underflow
