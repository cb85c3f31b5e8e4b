"""conv under fastmath with a kernel of full rank, and its peers. Everyone pads with zeros."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import numcol
from benchmarks.contest import Rival
from benchmarks.devices import Device
from benchmarks.filters.linear import Linear, opencv, scipys
from benchmarks.timing import Call

_MOST_DIRECT_TAPS = 1100  # with more, CuPy's ndimage takes many times as long as its FFT


def random_weight(shape: tuple[int, ...]) -> np.ndarray:
    values = np.random.default_rng(0).random(shape)
    return (values / values.sum()).astype(np.float32)


@dataclass(frozen=True)
class Dense(Linear):
    def ours(self, device: Device, image: Any) -> Call:
        weight = device.xp.asarray(random_weight(self.kernel))
        return functools.partial(
            numcol.conv, image, weight, padding="same_lower", layout=self.layout,
            weight_layout=self.layout.removesuffix("C"), fastmath=True, dtype=self.dtype,
        )  # fmt: skip

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        weight = random_weight(self.kernel)
        found = self.fft_rivals(device, image, weight)
        if device.name == "cuda":
            if math.prod(self.kernel) <= _MOST_DIRECT_TAPS:
                correlate, weight = scipys(device, "ndimage").correlate, device.xp.asarray(weight)
                call = functools.partial(correlate, image, self.over_channels(weight), mode="constant")
                found.append(Rival("CuPy", call, self.tolerance()))
            return [rival._replace(compiles=True) for rival in found]
        if len(self.shape) <= 2:  # a series is an image of one row
            cv2, rows, kernel = opencv(), np.atleast_2d(image), np.atleast_2d(weight)

            def filter_2d() -> np.ndarray:
                return cv2.filter2D(rows, -1, kernel, borderType=cv2.BORDER_CONSTANT).reshape(image.shape)

            found.append(Rival("filter2D", filter_2d, self.tolerance()))
        return found
