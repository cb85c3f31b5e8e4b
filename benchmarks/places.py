"""Times im2col and col2im at random places beside their peers, after checking every result against them.

  im2col   beside NumPy's or CuPy's indexing of a sliding_window_view, and PyTorch's of an unfolded tensor
  col2im   on the CPU beside np.add.at: into a sliding_window_view, and with flat indices, which is NumPy's
           quickest way. On the GPU beside PyTorch's index_put_(accumulate=True), which is repeatable, and its
           index_add_, which uses atomics and is not. Flat indices are made in each call, as the places change

The columns have a row for each window, as the peers' do. A case marked "K L" has the default order instead,
which is the transpose; its peers keep their own. Both sides allocate their results. On the GPU, a case has
four times the places and the pixels, and a copy moves the bytes of the columns: twice for
im2col, and with the image's for col2im.

A cell has the number of places, our milliseconds, and our speeds: a peer's time over ours, with that peer's
letter. The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import numcol
from benchmarks import command, machine, tables, warm
from benchmarks.cases import Shape
from benchmarks.contest import Job, Rival
from benchmarks.devices import Device
from benchmarks.report import Report, stopwatch
from benchmarks.timing import Call

_GPU_SCALE = 4
# The layout, the image's spatial sizes, its channels, the dtype, the window's width, and numbers of places.
_CASES = [
    ("HW", (2048, 2048), 1, "float32", 5, (100, 10_000, 1_000_000)),
    ("HW", (2048, 2048), 1, "uint8", 8, (10_000, 500_000)),
    ("HW", (512, 512), 1, "float32", 8, (1000, 250_000)),
    ("HW", (2048, 2048), 1, "float32", 32, (100, 20_000)),
    ("HW", (1080, 1920), 1, "uint8", 31, (2000, 20_000)),
    ("HWC", (1080, 1920), 3, "uint8", 7, (1000, 100_000)),
    ("HWC", (1080, 1920), 3, "float32", 16, (1000, 20_000)),
    ("HWC", (1080, 1920), 3, "uint8", 224, (100,)),
    ("HWC", (1080, 1920), 3, "float32", 224, (100,)),
    ("CHW", (1080, 1920), 3, "float32", 64, (1000,)),
    ("CHW", (128, 128), 64, "float32", 7, (100, 5000)),
    ("HWC", (128, 128), 128, "float32", 3, (10_000,)),
    ("DHW", (160, 160, 160), 1, "float32", 8, (1000, 30_000)),
    ("DHW", (160, 160, 160), 1, "float32", 48, (100,)),
    ("T", (4_000_000,), 1, "float32", 16, (1_000_000,)),
    ("T", (4_000_000,), 1, "float32", 512, (100, 30_000)),
]
_TRANSPOSED = 0, 4, 9, 10  # those that are also run in the default order


@dataclasses.dataclass(frozen=True)
class Extraction(Job):
    channels: int
    count: int
    transposed: bool

    @property
    def row(self) -> str:
        sizes = "x".join(map(str, self.image_shape))
        return f"{self.name} {sizes} {self.dtype} by {self.width}" + ", K L" * self.transposed

    @property
    def column(self) -> str:
        return str(self.count)

    def _with_channels(self, spatial: tuple[Any, ...], channels: Any) -> tuple[Any, ...]:
        return (channels,) * self.name.startswith("C") + spatial + (channels,) * self.name.endswith("C")

    @property
    def image_shape(self) -> Shape:
        return self._with_channels(self.shape, self.channels)

    @property
    def patch(self) -> Shape:
        return self._with_channels(self.kernel, self.channels)

    def options(self, device: Device) -> dict[str, Any]:
        order = " ".join(["L", *self._with_channels(("*K",), "C")])
        at = _places(device, self.shape, self.width, self.count)
        return {"layout": self.name, "order": None if self.transposed else order, "at": at}

    def index(self, at: Any) -> tuple[Any, ...]:
        """Into a view of all the patches."""
        return self._with_channels(tuple(at.T), 0)

    def windows(self, xp: Any, image: Any, **options: Any) -> Any:
        return xp.lib.stride_tricks.sliding_window_view(image, self.patch, **options)

    def floor(self, device: Device, moved_bytes: int) -> list[Rival]:
        copies = device.copies(moved_bytes).values() if device.name == "cuda" else ()
        return [Rival("copy", call, None) for call in copies]

    def ours(self, device: Device, image: Any) -> Call:
        return functools.partial(numcol.im2col, image, self.kernel, **self.options(device))

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        at, tolerance = self.options(device)["at"], None if self.transposed else 0

        def indexed() -> Any:
            return self.windows(device.xp, image)[self.index(at)]

        def unfolded(tensor: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
            for axis, size in enumerate(self.patch):
                tensor = tensor.unfold(axis, size, 1)
            return tensor[self.index(at)]

        rivals = [Rival(device.array_peer, indexed, tolerance)]
        if self.transposed:
            rivals.append(Rival(None, lambda: indexed().reshape(self.count, -1).T))
        if device.name == "cuda":
            tensors = (torch.as_tensor(each, device="cuda") for each in (image, at))
            rivals.append(Rival("PyTorch", functools.partial(unfolded, *tensors), tolerance))
        return rivals + self.floor(device, 2 * self.count * math.prod(self.patch) * image.itemsize)


@dataclasses.dataclass(frozen=True)
class Assembly(Extraction):
    """Its `image` is the columns. They hold whole numbers, so sums are exact in any order."""

    def image(self, device: Device) -> Any:
        shape = (math.prod(self.patch), self.count) if self.transposed else (self.count, *self.patch)
        return device.for_array_peer(device.random(shape, self.dtype))

    def ours(self, device: Device, image: Any) -> Call:
        options = self.options(device) | {"dtype": "float32"}
        return functools.partial(numcol.col2im, image, self.image_shape, self.kernel, **options)

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        xp: Any = device.xp
        at, shape = self.options(device)["at"], self.image_shape
        patches = xp.ascontiguousarray(image.T if self.transposed else image, "float32").reshape(
            -1, *self.patch
        )
        steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        taps = sum(tap * step for tap, step in zip(xp.indices(self.patch), steps, strict=True)).ravel()

        def flat(at: Any, taps: Any) -> Any:
            firsts: Any = sum(own * step for own, step in zip(self.index(at), steps, strict=True))
            return (firsts[:, None] + taps).ravel()

        def into_view() -> np.ndarray:
            total = np.zeros(shape, np.float32)
            np.add.at(self.windows(np, total, writeable=True), self.index(at), patches)
            return total

        def flat_add_at() -> np.ndarray:
            total = np.zeros(shape, np.float32)
            np.add.at(total.ravel(), flat(at, taps), patches.ravel())
            return total

        if device.name == "cpu":
            return [Rival("view add.at", into_view, once=True), Rival("flat add.at", flat_add_at)]
        places, offsets, values = (
            torch.as_tensor(each, device="cuda") for each in (at, taps, patches.ravel())
        )
        zeros = functools.partial(torch.zeros, math.prod(shape), device="cuda")
        return [
            Rival("put", lambda: zeros().index_put_((flat(places, offsets),), values, True).view(shape)),
            Rival("add", lambda: zeros().index_add_(0, flat(places, offsets), values).view(shape)),
            *self.floor(device, image.nbytes + 4 * math.prod(shape)),
        ]


@functools.lru_cache(maxsize=1)
def _places(device: Device, sizes: Shape, width: int, count: int) -> Any:
    xp: Any = device.xp
    return xp.asarray(
        np.random.default_rng(0).integers(0, np.subtract(sizes, width - 1), (count, len(sizes)))
    )


_SECTIONS = {"im2col": Extraction, "col2im": Assembly}


def _jobs(kind: type[Extraction], scale: float) -> Iterator[Job]:
    for index, (layout, sizes, channels, dtype, width, counts) in enumerate(_CASES):
        shape = tuple(max(round(size * scale ** (1 / len(sizes))), width) for size in sizes)
        for transposed in (False, True)[: 1 + (index in _TRANSPOSED)]:
            for count in counts:
                yield kind(layout, dtype, shape, width, channels, math.ceil(count * scale), transposed)


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    scale = (_GPU_SCALE if device.name == "cuda" else 1) / options.shrink
    jobs = [job for name in options.sections for job in _jobs(_SECTIONS[name], scale)]
    jobs = [job for job in jobs if any(text in job.label for text in options.cases)]
    if jobs and device.name == "cuda":  # the CPU has few kernels
        with stopwatch(f"compiling {len(jobs)} cases side by side"):
            jobs = warm.survivors(device.name, _call_once, jobs, report)
    for name in options.sections:
        with stopwatch(f"{device.name} {name}"):
            tables.speeds(
                device, f"{device.name} {name}", [job for job in jobs if type(job) is _SECTIONS[name]], report
            )


def _call_once(device: Device, job: Job) -> None:
    job.ours(device, job.image(device))()


if __name__ == "__main__":
    machine.keep_freed_memory()
    flags = command.parser("benchmarks.places", __doc__, {"--sections": tuple(_SECTIONS)})
    flags.add_argument(
        "--cases", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    sys.exit(command.run(flags, _measure))
