"""What Gaussians and dense kernels share: the image's layout, and the peers that take the FFT."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import scipy.fft

from benchmarks.cases import Shape
from benchmarks.contest import Job, Rival
from benchmarks.devices import Device

_FASTMATH_ERROR = 5e-5


def scipys(device: Device, module: str) -> Any:
    """One of SciPy's modules, or CuPy's of that name."""
    return importlib.import_module("cupyx." * (device.name == "cuda") + f"scipy.{module}")


def ndimage_peer(device: Device) -> str:
    return "CuPy" if device.name == "cuda" else "SciPy"


def opencv() -> Any:
    cv2 = importlib.import_module("cv2")
    cv2.setNumThreads(numba.get_num_threads())
    return cv2


@dataclass(frozen=True)
class Linear(Job):
    """A result of the image's shape and dtype. The weights sum to 1, and the channels share them."""

    channels: int = 0  # or none, for grey

    @property
    def image_shape(self) -> Shape:
        return self.shape + (self.channels,) * bool(self.channels)

    @property
    def layout(self) -> str:
        return "DHW"[-len(self.shape) :] + "C" * bool(self.channels)

    @property
    def row(self) -> str:
        return f"{self.name} {self.dtype} {self.layout}"

    def tolerance(self, roundings: int = 1) -> float:
        """Of a peer that rounds or truncates integers so many times."""
        return _FASTMATH_ERROR if self.dtype == "float32" else roundings

    def over_channels(self, weight: Any) -> Any:
        """With as many axes as the image."""
        return weight[..., None] if self.channels else weight

    def fft_rivals(self, device: Device, image: Any, weight: np.ndarray) -> list[Rival]:
        """They pad with zeros. Left alone, they would transform integers in float64."""
        xp: Any = device.xp
        flipped, axes = xp.asarray(self.over_channels(np.flip(weight)).copy()), tuple(range(weight.ndim))

        def convolve(function: Any) -> Any:
            with scipy.fft.set_workers(numba.get_num_threads()):
                result = function(image.astype(np.float32, copy=False), flipped, "same", axes)
            return result if self.dtype == "float32" else xp.rint(result, out=result).astype(self.dtype)

        return [
            Rival(
                name, functools.partial(convolve, getattr(scipys(device, "signal"), name)), self.tolerance()
            )
            for name in ("oaconvolve", "fftconvolve")
        ]
