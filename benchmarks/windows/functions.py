"""Functions of a window, as a user would write them: for map_windows, and in NumPy for SciPy's batches.

A batch has its windows' axes last, and `axis` names them.
"""

from typing import Any

import numpy as np

NEAR = 0.2  # how far a tap may lie from the centre's value, for the sigma filter
SHARPNESS, FALLOFF = 12.5, 0.125  # of the bilateral filter's weights: over values, and over pixels
RING = (0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0)


def value_range(w: Any) -> Any:
    return w.max() - w.min()


def sigma(w: Any) -> Any:
    centre, total, count = w.flat[w.size // 2], 0.0, np.float32(0)
    for tap in w.flat:
        if abs(tap - centre) < NEAR:
            total += tap
            count += 1
    return total / count


def bilateral(w: Any) -> Any:
    middle = len(w) // 2
    total = weights = 0.0
    for i in range(len(w)):
        for j in range(len(w)):
            gap = w[i, j] - w[middle, middle]
            weight = np.exp(-SHARPNESS * gap * gap - FALLOFF * ((i - middle) ** 2 + (j - middle) ** 2))
            total += weight * w[i, j]
            weights += weight
    return total / weights


def binary_pattern(w: Any) -> Any:
    code = 0
    for bit, (i, j) in enumerate(RING):
        if w[i, j] >= w[1, 1]:
            code |= 1 << bit
    return code


def slope(w: Any) -> Any:
    """Horn's, of a terrain."""
    east = (w[0, 2] + 2 * w[1, 2] + w[2, 2] - w[0, 0] - 2 * w[1, 0] - w[2, 0]) / 8
    south = (w[2, 0] + 2 * w[2, 1] + w[2, 2] - w[0, 0] - 2 * w[0, 1] - w[0, 2]) / 8
    return np.arctan(np.sqrt(east * east + south * south))


def life(w: Any) -> Any:
    neighbours = w.sum() - w[1, 1]
    if w[1, 1]:
        return neighbours == 2 or neighbours == 3
    return neighbours == 3


def _centres(w: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    return w[..., *(slice(w.shape[at] // 2, w.shape[at] // 2 + 1) for at in axis)]


def _sigma_of_batch(w: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    near = abs(w - _centres(w, axis)) < NEAR
    return (w * near).sum(axis) / near.sum(axis, np.float32)


def _bilateral_of_batch(w: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    distances = ((np.indices(w.shape[-2:], np.float32) - w.shape[-1] // 2) ** 2).sum(0)
    weights = np.exp(-SHARPNESS * (w - _centres(w, axis)) ** 2 - FALLOFF * distances)
    return np.einsum("...ij,...ij", weights, w) / weights.sum(axis)


def _binary_pattern_of_batch(w: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    return sum((w[..., i, j] >= w[..., 1, 1]) * np.uint8(1 << bit) for bit, (i, j) in enumerate(RING))


def _life_of_batch(w: np.ndarray, axis: tuple[int, ...]) -> np.ndarray:
    neighbours = sum(w[..., i, j] for i, j in RING)
    return (neighbours == 3) | ((neighbours == 2) & (w[..., 1, 1] == 1))


# The function of one window, and that of a batch.
FUNCTIONS = {
    "range": (value_range, lambda w, axis: w.max(axis) - w.min(axis)),
    "sigma": (sigma, _sigma_of_batch),
    "bilateral": (bilateral, _bilateral_of_batch),
    "pattern": (binary_pattern, _binary_pattern_of_batch),
    "slope": (slope, lambda w, axis: slope(np.moveaxis(w, axis, (0, 1)))),
    "life": (life, _life_of_batch),
}
