"""reduce_windows, and what each peer has for it."""

import functools
import importlib
import math
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

import numcol
from benchmarks.contest import Job, Rival, white
from benchmarks.devices import Device
from benchmarks.timing import Call

MODULES = {
    "OpenCV": "cv2",
    "SciPy": "scipy.ndimage",
    "Bottleneck": "bottleneck",
    "CuPy": "cupyx.scipy.ndimage",
}
_MEDIAN_TAPS = {"SciPy": 1.5e7, "CuPy": 1e9}  # that each gets through in about a fifth of a second


@dataclass(frozen=True)
class Reduction(Job):
    """Of windows round each pixel, with the edge repeated. `name` is the reduction."""

    peer: str
    disk: bool = False

    @property
    def row(self) -> str:
        return "disk " * self.disk + super().row

    @property
    def footprint(self) -> np.ndarray:
        distances = ((np.indices(self.kernel) - self.width // 2) ** 2).sum(0)
        return distances <= ((self.width / 2) ** 2 if self.disk else math.inf)

    @property
    def result_dtype(self) -> str:
        if self.name == "sum" and self.peer == "OpenCV" and self.dtype != "float32":
            return "int32"
        return "float32" if self.name in ("sum", "var") else self.dtype

    @property
    def tolerance(self) -> float:
        """SciPy and CuPy truncate an integer mean after each axis, and the peers' variances cancel."""
        if self.name in ("min", "max", "median") or self.result_dtype == "int32":
            return 0
        if self.result_dtype != "float32":
            return len(self.shape)
        largest = {"sum": math.prod(self.kernel), "var": white(self.dtype)}.get(self.name, 1)
        return 2e-5 * largest * white(self.dtype)

    def ours(self, device: Device, image: Any) -> Call:
        return functools.partial(
            numcol.reduce_windows, image, self.kernel, self.name, padding="same", pad_mode="edge",
            footprint=self.footprint if self.disk else None, dtype=self.result_dtype,
        )  # fmt: skip

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        module = importlib.import_module(MODULES[self.peer])
        own = (
            self._opencv(module, image)
            if self.peer == "OpenCV"
            else [self._ndimage(module, device.xp, image)]
        )
        return own + self.copies(device, self.result_dtype)

    def _opencv(self, cv2: Any, image: np.ndarray) -> list[Rival]:
        cv2.setNumThreads(numba.get_num_threads())
        box, mask, edge = self.kernel, self.footprint.astype(np.uint8), {"borderType": cv2.BORDER_REPLICATE}
        depth = {"int32": cv2.CV_32S, "float32": cv2.CV_32F}.get(self.result_dtype, -1)
        weights = (mask / mask.sum()).astype(np.float32)
        mean_square = functools.partial(cv2.sqrBoxFilter, image, depth, box, **edge)

        def mean() -> np.ndarray:
            return (cv2.filter2D if self.disk else cv2.boxFilter)(
                image, depth, weights if self.disk else box, **edge
            )

        def variance() -> np.ndarray:
            means, squares = mean(), mean_square()
            return cv2.subtract(squares, cv2.multiply(means, means, dst=means), dst=squares)

        call = {
            "min": lambda: cv2.erode(image, mask, **edge),
            "max": lambda: cv2.dilate(image, mask, **edge),
            "sum": lambda: cv2.boxFilter(image, depth, box, normalize=False, **edge),
            "mean": mean,
            "var": variance,
            "median": lambda: cv2.medianBlur(image, self.width),
        }[self.name]
        alone = [Rival("sqrBoxFilter alone", mean_square, None)] * (self.name == "var")
        return [Rival(self.peer, call, self.tolerance), *alone]

    def _ndimage(self, ndimage: Any, xp: Any, image: Any) -> Rival:
        """SciPy's or CuPy's."""
        is_slow = self.name == "median"
        corner = self.corner(_MEDIAN_TAPS[self.peer], self.width // 2 + 2) if is_slow else self.shape
        image = xp.ascontiguousarray(image[tuple(map(slice, corner))])
        window = {"footprint": xp.asarray(self.footprint)} if self.disk else {"size": self.width}
        weights = xp.asarray((self.footprint / self.footprint.sum()).astype(np.float32))

        def mean(values: Any = image) -> Any:
            options = {"output": np.dtype(self.result_dtype), "mode": "nearest"}
            if self.disk:
                return ndimage.correlate(values, weights, **options)
            return ndimage.uniform_filter(values, self.width, **options)

        def total() -> Any:
            means = mean()
            means *= math.prod(self.kernel)
            return means

        def variance() -> Any:
            means, squares = mean(), mean(xp.square(image.astype(np.float32, copy=False)))
            means *= means
            squares -= means
            return squares

        call = {
            "min": lambda: ndimage.minimum_filter(image, mode="nearest", **window),
            "max": lambda: ndimage.maximum_filter(image, mode="nearest", **window),
            "sum": total,
            "mean": mean,
            "var": variance,
            "median": lambda: ndimage.median_filter(image, mode="nearest", **window),
        }[self.name]
        region = self.clear_of_the_cut(corner)
        scale, on_gpu = math.prod(self.shape) / math.prod(corner), self.peer == "CuPy"
        return Rival(self.peer, call, self.tolerance, region, scale, once=not on_gpu, compiles=on_gpu)


@dataclass(frozen=True)
class Moving(Job):
    """Of the last so many samples, and NaN until there are as many."""

    peer = "Bottleneck"

    def ours(self, device: Device, image: Any) -> Call:
        options = {"padding": [(self.width - 1, 0)], "min_count": self.width}
        return functools.partial(numcol.reduce_windows, image, self.width, self.name, **options)

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        function = getattr(importlib.import_module(MODULES[self.peer]), f"move_{self.name}")
        drift = {"sum": self.width, "mean": 1, "var": 1}.get(self.name, 0) * 2e4 * np.finfo(self.dtype).eps
        return [Rival(self.peer, functools.partial(function, image, self.width), drift)]
