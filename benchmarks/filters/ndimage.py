"""The functions of compat.ndimage, beside SciPy's or CuPy's with the same arguments."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.contest import Job, Rival
from benchmarks.devices import Device
from benchmarks.filters.dense import random_weight
from benchmarks.filters.linear import ndimage_peer, scipys
from benchmarks.timing import Call

_TWINS = "correlate", "convolve", "gaussian_filter", "uniform_filter", "minimum_filter", "maximum_filter"
_RANKS = "median_filter", "rank_filter", "percentile_filter"
FUNCTIONS = (*(name + suffix for name in _TWINS for suffix in ("", "1d")), *_RANKS, "generic_filter")

# SciPy gets through so many taps in about a tenth of a second. It has a corner of a larger image.
_MOST_TAPS = dict.fromkeys(_RANKS, 7e6) | {"generic_filter": 3e5}
_LEAST_PIXELS_TO_TIME_ONCE = 1 << 20


def value_range(taps: Any) -> Any:
    return taps.max() - taps.min()


@dataclass(frozen=True)
class Function(Job):
    """`name` is the function's."""

    @property
    def row(self) -> str:
        return f"{self.name} {self.dtype}"

    @property
    def column(self) -> str:
        return f"{self.width} on {'x'.join(map(str, self.shape))}"

    @property
    def tolerance(self) -> float:
        """The peers truncate an integer result after each axis."""
        if not self.name.startswith(_TWINS[:4]):
            return 0
        return {"float32": 2e-5, "float64": 1e-12}.get(self.dtype, len(self.shape))

    def _bound(self, module: Any, device: Device, image: Any) -> Call:
        function: Callable[..., Any] = getattr(module, self.name)
        family, taps = self.name.removesuffix("1d"), math.prod(self.kernel)
        if family in ("correlate", "convolve"):
            weight = random_weight(self.kernel if family == self.name else self.kernel[:1])
            dtype = "float32" if device.name == "cuda" else "float64"  # which is what each peer sums in
            return functools.partial(function, image, device.xp.asarray(weight, dtype))
        arguments = {
            "gaussian_filter": ((self.width - 1) / 2,),
            "rank_filter": (taps // 4, self.width),
            "percentile_filter": (80, self.width),
            "generic_filter": (value_range, self.width),
        }
        return functools.partial(function, image, *arguments.get(family, (self.width,)))

    def ours(self, device: Device, image: Any) -> Call:
        return self._bound(importlib.import_module("numcol.compat.ndimage"), device, image)

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        on_gpu, corner = device.name == "cuda", self.shape
        if self.name in _MOST_TAPS and not on_gpu:
            corner = self.corner(_MOST_TAPS[self.name], 2 * self.width)
        part = device.xp.ascontiguousarray(image[tuple(map(slice, corner))])
        scale = math.prod(self.shape) / math.prod(corner)
        once = not on_gpu and (scale > 1 or part.size >= _LEAST_PIXELS_TO_TIME_ONCE)
        call, region = self._bound(scipys(device, "ndimage"), device, part), self.clear_of_the_cut(corner)
        return [Rival(ndimage_peer(device), call, self.tolerance, region, scale, once, compiles=on_gpu)]
