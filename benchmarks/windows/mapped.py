"""map_windows, and its peers. Nobody pads: that would cost SciPy and the loops a copy of the image."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import numcol
from benchmarks.contest import Job, Rival, white
from benchmarks.devices import Device
from benchmarks.timing import Call
from benchmarks.windows import loops
from benchmarks.windows.functions import FUNCTIONS

_SCIPY_TAPS = 1e7
_BATCH_BYTES = 1 << 21, 1 << 30  # one that the cache holds, and SciPy's default


@dataclass(frozen=True)
class Mapped(Job):
    peer = "SciPy"

    raced: bool = True  # or SciPy only judges the result

    def windows_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size - self.width + 1 for size in shape)

    def image(self, device: Device) -> Any:
        image = super().image(device)
        return (image > white(self.dtype) // 2).astype(self.dtype) if self.name == "life" else image

    def ours(self, device: Device, image: Any) -> Call:
        return functools.partial(
            numcol.map_windows, FUNCTIONS[self.name][0], image, self.kernel, dtype=self.dtype
        )

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        from scipy.ndimage import vectorized_filter

        corner, raced = self.corner(_SCIPY_TAPS, 2 * self.width), self.raced and device.name == "cpu"
        part = image[tuple(map(slice, corner))].copy()
        part = part if device.name == "cpu" else part.get()
        windows, tolerance = self.windows_in(self.shape), 2e-5 * (self.dtype == "float32")

        def batched(most_bytes: int) -> np.ndarray:
            options = {"size": self.kernel, "mode": "valid", "batch_memory": most_bytes}
            return vectorized_filter(part, FUNCTIONS[self.name][1], **options).astype(self.dtype, copy=False)

        def looped() -> np.ndarray:
            out = np.empty(windows, self.dtype)
            loops.compiled(self.name, self.width, self.dtype)(image, out)
            return out

        region = tuple(map(slice, self.windows_in(corner)))
        scale = math.prod(windows) / math.prod(self.windows_in(corner))
        rivals = [
            Rival(
                self.peer if raced else None, functools.partial(batched, most), tolerance, region, scale, True
            )
            for most in _BATCH_BYTES[not raced :]
        ]
        rivals += [Rival("njit", looped, tolerance, compiles=True)] * raced
        return rivals + (self.copies(device, self.dtype) if self.raced else [])
