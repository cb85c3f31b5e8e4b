"""conv_separable with a Gaussian's taps, and what each peer has for it. The borders mirror."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

import numcol
from benchmarks.contest import Rival
from benchmarks.devices import Device
from benchmarks.filters.linear import Linear, ndimage_peer, opencv, scipys
from benchmarks.timing import Call

_TRUNCATE = 4  # SciPy's default radius, in sigmas
_LEAST_SIGMA_FOR_FFT = 5  # below it, CuPy's ndimage is far ahead of its FFT
_FIXED_POINT_ERROR = 4  # OpenCV rounds the taps for bytes to 8 bits


def width_of(sigma: int) -> int:
    return 2 * _TRUNCATE * sigma + 1


@dataclass(frozen=True)
class Gaussian(Linear):
    @property
    def sigma(self) -> int:
        return self.width // (2 * _TRUNCATE)

    @property
    def column(self) -> str:
        return f"sigma {self.sigma}"

    @property
    def is_bound_by_memory(self) -> bool:
        return self.sigma <= 2

    @property
    def taps(self) -> np.ndarray:
        bell = np.exp(-0.5 * ((np.arange(self.width) - self.width // 2) / self.sigma) ** 2)
        return (bell / bell.sum()).astype(np.float32)

    def ours(self, device: Device, image: Any) -> Call:
        return functools.partial(
            numcol.conv_separable, image, (self.taps,) * len(self.shape), padding="same", layout=self.layout,
            pad_mode="symmetric", dtype=self.dtype,
        )  # fmt: skip

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        on_gpu, rank = device.name == "cuda", len(self.shape)
        sigmas = (self.sigma,) * rank + (0,) * bool(self.channels)
        call = functools.partial(scipys(device, "ndimage").gaussian_filter, image, sigmas)
        found = [Rival(ndimage_peer(device), call, self.tolerance(rank), once=not on_gpu, compiles=on_gpu)]
        if not on_gpu and rank <= 2:
            found += self._opencv(image)
        if on_gpu and self.sigma >= _LEAST_SIGMA_FOR_FFT:
            weight = functools.reduce(np.multiply.outer, [self.taps] * rank)
            inside = (slice(self.width // 2, -(self.width // 2)),) * rank
            found += [rival._replace(region=inside) for rival in self.fft_rivals(device, image, weight)]
        return found + self.copies(device, self.dtype)

    def _opencv(self, image: np.ndarray) -> list[Rival]:
        """A series is an image of one row."""
        cv2, rows, across = opencv(), np.atleast_2d(image), self.taps
        down = across if len(self.shape) == 2 else np.ones(1, np.float32)
        size, border = (len(across), len(down)), {"borderType": cv2.BORDER_REFLECT}
        calls = {
            "sepFilter2D": lambda: cv2.sepFilter2D(rows, -1, across, down, **border).reshape(image.shape),
            "GaussianBlur": lambda: cv2.GaussianBlur(rows, size, self.sigma, **border).reshape(image.shape),
        }
        return [Rival(peer, call, self.tolerance(_FIXED_POINT_ERROR)) for peer, call in calls.items()]
