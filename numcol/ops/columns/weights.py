"""The `weights` of col2im: the named tapers, and the checks on a user's own."""

import functools

import numpy as np

from numcol.core import dtypes
from numcol.core.errors import check_choice


def _hann(taps: int) -> np.ndarray:
    return np.hanning(taps + 2)[1:-1]  # without the two zeros, which would leave border pixels unweighted


def _gaussian(taps: int) -> np.ndarray:
    return np.exp(-0.5 * ((np.arange(taps) - (taps - 1) / 2) / (taps / 8)) ** 2)


TAPERS = {"hann": _hann, "gaussian": _gaussian}


@functools.lru_cache(maxsize=16)
def taper(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    along = TAPERS[check_choice("weights", name, TAPERS)]
    weights = functools.reduce(np.multiply.outer, map(along, shape))
    return np.maximum(weights, np.finfo(dtype).tiny).astype(dtype)


def checked_weights(weights: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if not (dtypes.is_float(weights.dtype) or dtypes.is_integer(weights.dtype)):
        raise TypeError(f"weights must be real numbers; got dtype {weights.dtype}")
    if weights.shape != shape:
        raise ValueError(f"weights must have the window's shape, {shape}; got {weights.shape}")
    with np.errstate(over="ignore"):
        weights = weights.astype(dtype)
    if not np.isfinite(weights).all():
        raise ValueError(f"weights must be finite in {dtype}; got {weights[~np.isfinite(weights)][0]}")
    return weights
