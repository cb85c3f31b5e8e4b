"""A cheap model on a 3-D scan, beside MONAI: the time, and the peak memory beyond the result."""

import argparse
import functools
import itertools
import math
import os
from concurrent.futures import ThreadPoolExecutor

import torch

import numcol
from benchmarks.devices import Cpu, Device
from benchmarks.patches import resident, tensors
from benchmarks.report import Report, say
from benchmarks.timing import Call

Entry = tuple[str, int]  # a rival, and the number of classes

_SCANS = {"cpu": (160, 224, 224), "cuda": (300, 512, 512)}
_PATCH = 96
_CLASSES = 3, 24
_MONAI = {f"MONAI, batch {size}": {"sw_batch_size": size} for size in (1, 4, 16)} | {
    "MONAI, buffered": {"sw_batch_size": 4, "buffer_steps": 1, "buffer_dim": 0}
}
_ARRAY, _GAUSSIAN = "numcol, MONAI's weights", 'numcol, "gaussian"'


class _Scan:
    """Patches overlap by half, and the last of each axis is shifted inward."""

    def __init__(self, device: Device, classes: int, shrink: int, batch_size: int | None) -> None:
        scale = shrink ** (1 / 3)
        self.patch = (2 * max(1, round(_PATCH / 2 / scale)),) * 3
        self.shape = tuple(max(self.patch[0], round(size / scale)) for size in _SCANS[device.name])
        self.image, self.batch_size = device.random((1, 1, *self.shape), "float32"), batch_size
        self.weights = tensors.monai_weights(self.patch, device.name)
        self.gains = torch.linspace(1, 2, classes, device=device.name).reshape(-1, 1, 1, 1)
        self.ramp = torch.linspace(0, 9, self.patch[-1], device=device.name)

    def model(self, batch: torch.Tensor) -> torch.Tensor:
        """One pass. With the ramp, patches disagree where they overlap, so wrong weights would show."""
        return torch.addcmul(self.ramp, batch, self.gains)

    def model_alone(self) -> None:
        """On as many patches, one at a time, whose input is in the cache."""
        batch = self.image[(..., *map(slice, self.patch))].clone()
        counts = numcol.Window(self.patch, stride=self.patch[0] // 2, padding="cover").output_size(self.shape)
        for _ in range(math.prod(counts)):
            self.model(batch)

    def calls(self, image: torch.Tensor) -> dict[str, Call]:
        ours = functools.partial(
            numcol.map_patches, self.model, image, self.patch, padding="shift", batch_size=self.batch_size,
            progress=False,
        )  # fmt: skip
        theirs = functools.partial(tensors.sliding_window, self.model, image, self.weights, 0.5)
        return {
            _ARRAY: functools.partial(ours, weights=self.weights),
            _GAUSSIAN: functools.partial(ours, weights="gaussian"),
        } | {name: functools.partial(theirs, **settings) for name, settings in _MONAI.items()}

    def check(self, calls: dict[str, Call]) -> None:
        """numcol's Gaussian has no floor, so MONAI is given that one for its reference."""
        taps = self.patch[0]
        along = torch.exp(-0.5 * ((torch.arange(taps) - (taps - 1) / 2) / (taps / 8)) ** 2)
        gaussian = torch.einsum("i,j,k", along, along, along).to(self.image.device)
        for weights, names in (gaussian, [_GAUSSIAN]), (self.weights, [_ARRAY, *_MONAI]):
            expected = tensors.sliding_window(self.model, self.image, weights, 0.5, sw_batch_size=1)
            for name in names:
                tensors.check(name, calls[name](), expected, 1e-5)


def resident_rise(name: str, *case: int) -> int:
    """A call on a corner first loads the code, and leaves little memory that the real one could reuse."""
    scan = _Scan(Cpu(), *case)
    side = scan.patch[0]
    scan.calls(scan.image[..., :side, :side, : side + 1].clone())[name]()
    call, before = scan.calls(scan.image)[name], resident.reset_peak()
    call()
    return resident.peak_bytes() - before


def _resident_rises(options: argparse.Namespace) -> dict[Entry, int]:
    """Side by side, since nothing is timed meanwhile."""

    def rise(entry: Entry) -> int:
        return resident.in_new_process(resident_rise, *entry, options.shrink, options.batch_size)

    entries = list(itertools.product((_ARRAY, _GAUSSIAN, *_MONAI), _CLASSES))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(entries, pool.map(rise, entries), strict=True))


def measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    speeds, peaks, result_bytes = {}, {}, {}
    for classes in _CLASSES:
        scan = _Scan(device, classes, options.shrink, options.batch_size)
        result_bytes[classes] = scan.image.nbytes * classes
        say(f"{classes} classes of {scan.shape}, {result_bytes[classes] / 1e6:.0f} MB, by {scan.patch}")
        scan.check(calls := scan.calls(scan.image))
        times = tensors.least_times(device, calls)
        alone = tensors.least_times(device, {"the model alone": scan.model_alone})
        say("; ".join(f"{name}: {seconds * 1e3:.1f} ms" for name, seconds in (times | alone).items()))
        speeds[classes] = {name: 1 / seconds for name, seconds in times.items()}
        if device.name == "cuda":
            peaks |= {(name, classes): device.peak_bytes(call) for name, call in calls.items()}
    peaks = peaks or _resident_rises(options)
    for classes, speed in speeds.items():
        extra = {name: max(1, peaks[name, classes] - result_bytes[classes]) for name in speed}
        say(
            f"beyond {classes} classes: " + "; ".join(f"{name}: {extra[name] / 1e6:.0f} MB" for name in extra)
        )
        fastest, least = max(_MONAI, key=speed.__getitem__), min(extra[name] for name in _MONAI)
        for name in _ARRAY, _GAUSSIAN:
            report.conclude(
                f"{device.name} scan, {classes} classes, {name}",
                f"{speed[name] / speed[fastest]:.2f} times the speed of {fastest}, in "
                f"{extra[name] / extra[fastest]:.2f} of its memory "
                f"({extra[name] / least:.2f} of MONAI's least)",
            )
