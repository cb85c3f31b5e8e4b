"""CLBlast's and Composable Kernel's operations as plain loops over windows and taps, in 64 bits.

A geometry has one `Axis` for each spatial axis. Nothing here comes from numcol.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def slack(self):
        """Negative where the kernel is larger than the padded axis."""
        return self.left + self.size + self.right - (self.kernel - 1) * self.dilation - 1

    @property
    def windows(self):
        return max(self.slack, 0) // self.stride + 1

    def hits(self):
        for window in range(self.windows):
            for tap in range(self.kernel):
                pixel = window * self.stride + tap * self.dilation - self.left
                if 0 <= pixel < self.size:
                    yield window, tap, pixel


def each(axes, field):
    return tuple(getattr(axis, field) for axis in axes)


def _hits(axes, flip):
    """Every tap that lands on the image: its window, its place in the kernel, and its pixel."""
    for hit in itertools.product(*(axis.hits() for axis in axes)):
        window, tap, pixel = zip(*hit, strict=True)
        if flip:
            tap = tuple(axis.kernel - 1 - place for axis, place in zip(axes, tap, strict=True))
        yield window, tap, pixel


def _wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def gather(image, axes, flip=False):
    """From (..., *sizes) to (..., *kernel, *windows)."""
    image = _wide(image)
    cols = np.zeros(image.shape[: -len(axes)] + each(axes, "kernel") + each(axes, "windows"), image.dtype)
    for window, tap, pixel in _hits(axes, flip):
        cols[..., *tap, *window] = image[..., *pixel]
    return cols


def scatter(cols, axes, flip=False):
    """From (..., *kernel, *windows) to (..., *sizes)."""
    cols = _wide(cols)
    image = np.zeros(cols.shape[: -2 * len(axes)] + each(axes, "size"), cols.dtype)
    for window, tap, pixel in _hits(axes, flip):
        image[..., *pixel] += cols[..., *tap, *window]
    return image


def convolve(image, weight, axes, flip=False):
    """From (..., N, C, *sizes) and (..., K, C, *kernel) to (..., N, K, *windows)."""
    image, weight = _wide(image), _wide(weight)
    leading = (*image.shape[: -len(axes) - 1], weight.shape[-len(axes) - 2])
    result = np.zeros(leading + each(axes, "windows"), image.dtype)
    for window, tap, pixel in _hits(axes, flip):
        result[..., *window] += image[..., *pixel] @ weight[..., *tap].swapaxes(-1, -2)
    return result


def small_numbers(rng, shape, dtype):
    """Whole, and so small that every sum in these tests is exact in every dtype."""
    real, imaginary = rng.integers(-2, 3, (2, math.prod(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype).reshape(shape)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]
