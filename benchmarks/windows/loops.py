"""The same functions as loops for Numba, by a careful hand.

The window's size is a constant, so its loops unroll. Nothing is sliced or allocated for a window, indices are
unsigned, and floats stay float32. `fastmath` lets LLVM vectorise what it can.
"""

import functools
from collections.abc import Callable

import numba
import numpy as np
from numba import float32, prange, uint8, uint64

from benchmarks.windows.functions import FALLOFF, NEAR, RING, SHARPNESS

Loop = Callable[[np.ndarray, np.ndarray], None]


@numba.njit(inline="always")
def _tap(image: np.ndarray, y: int, x: int) -> float:
    return image[uint64(y), uint64(x)]


def _loops(width: int) -> dict[str, Loop]:
    middle = width // 2

    def value_range(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                low = high = image[y, x]
                for i in range(width):
                    for j in range(width):
                        tap = _tap(image, y + i, x + j)
                        low, high = min(low, tap), max(high, tap)
                out[y, x] = high - low

    def sigma(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                centre, total, count = _tap(image, y + middle, x + middle), float32(0), float32(0)
                for i in range(width):
                    for j in range(width):
                        tap = _tap(image, y + i, x + j)
                        if abs(tap - centre) < float32(NEAR):
                            total += tap
                            count += float32(1)
                out[y, x] = total / count

    def bilateral(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                centre, total, weights = _tap(image, y + middle, x + middle), float32(0), float32(0)
                for i in range(width):
                    for j in range(width):
                        tap = _tap(image, y + i, x + j)
                        far = float32(FALLOFF * ((i - middle) ** 2 + (j - middle) ** 2))
                        weight = np.exp(float32(-SHARPNESS) * (tap - centre) * (tap - centre) - far)
                        total += weight * tap
                        weights += weight
                out[y, x] = total / weights

    def binary_pattern(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                centre, code = _tap(image, y + 1, x + 1), 0
                for bit in range(8):
                    code |= (_tap(image, y + RING[bit][0], x + RING[bit][1]) >= centre) << bit
                out[y, x] = code

    def slope(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                east = south = float32(0)
                for at in range(3):
                    weight = float32(0.25 if at == 1 else 0.125)
                    east += weight * (_tap(image, y + at, x + 2) - _tap(image, y + at, x))
                    south += weight * (_tap(image, y + 2, x + at) - _tap(image, y, x + at))
                out[y, x] = np.arctan(np.sqrt(east * east + south * south))

    def life(image: np.ndarray, out: np.ndarray) -> None:
        for y in prange(out.shape[0]):
            for x in range(out.shape[1]):
                total = 0
                for i in range(3):
                    for j in range(3):
                        total += _tap(image, y + i, x + j)
                out[y, x] = (uint8(total) == 3) | ((uint8(total) == 4) & (_tap(image, y + 1, x + 1) == 1))

    named = {"range": value_range, "pattern": binary_pattern}
    return named | {loop.__name__: loop for loop in (sigma, bilateral, slope, life)}


@functools.cache
def compiled(name: str, width: int, dtype: str) -> Loop:
    loop = _loops(width)[name]
    # Processes that save variants of one function to Numba's cache overwrite each other's.
    loop.__qualname__ = f"{name}_{width}_{dtype}"
    return numba.njit(parallel=True, fastmath=True, error_model="numpy", cache=True)(loop)
