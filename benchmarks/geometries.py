"""Times im2col and col2im on seeded random geometries beside the floor, after checking every result.

A geometry has 1 to 4 axes, each with a window of its own, channels first or last, and one of five dtypes. Its
image and columns are 16 to 160 MB together. Both calls write into an existing array of the same dtype. The
floor and the clocks are those of `benchmarks.columns`.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import command, warm
from benchmarks.cases import OPERATIONS, Case
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say, stopwatch
from benchmarks.workload import Workload

_SLOW = 3  # times the floor; the summary counts the geometries that take longer
_BYTES = (16e6, 160e6)

# What is listed twice is drawn twice as often.
_DTYPES = ("uint8", "int16", "float16", "float16", "float32", "float32", "float32", "float64")
_RANKS = (1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4)
_CHANNELS = (1, 2, 3, 3, 4, 5, 8, 12, 16, 24, 32, 48, 64, 100, 128, 256)
_TAPS = {
    1: (2, 3, 4, 5, 7, 9, 16, 25, 64, 200),
    2: (1, 2, 3, 3, 3, 4, 5, 5, 7, 8, 11, 16),
    3: (1, 2, 3, 3, 3, 4, 5),
    4: (1, 2, 3),
}
_SIZES = {1: (100, 200_000), 2: (7, 700), 3: (5, 80), 4: (4, 20)}


class Geometry(NamedTuple):
    case: Case
    dtype: str

    @property
    def label(self) -> str:
        case = self.case
        parts = {"": "image_shape", "k": "kernel", "s": "stride", "p": "padding", "d": "dilation"}
        words = [letter + "x".join(map(str, case.per_axis(name))) for letter, name in parts.items()]
        words += filter(None, (case.order, case.weights, case.reduce != "sum" and case.reduce))
        return f"{case.name:>3} {self.dtype:8}{case.layout:7}{' '.join(words)}"

    @property
    def moved_bytes(self) -> int:
        shapes = self.case.image_shape, self.case.columns_shape
        return sum(map(math.prod, shapes)) * np.dtype(self.dtype).itemsize


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _window_axis(rng: random.Random, rank: int) -> tuple[int, int, int, int]:
    """Kernel, stride, padding and dilation. A stride past the kernel would skip pixels, and flatter us."""
    taps = rng.choice(_TAPS[rank])
    stride = min(taps, rng.choice((1, 1, 1, 2, 2, 3, max(1, taps // 2), taps)))
    dilation = rng.choice((1, 1, 1, 1, 2, 3)) if taps > 1 else 1
    return taps, stride, rng.choice((0, dilation * (taps // 2), rng.randint(0, taps - 1))), dilation


def _draw_one(rng: random.Random, name: str, shrink: int) -> Geometry:
    rank, dtype, channels_last = rng.choice(_RANKS), rng.choice(_DTYPES), rng.random() < 0.5
    wanted = _log_uniform(rng, *_BYTES) // shrink
    while True:  # until one image fits
        axes = [_window_axis(rng, rank) for _ in range(rank)]
        window = zip(*(axes[:1] * rank if rng.random() < 0.5 else axes), strict=True)
        size = tuple(_log_uniform(rng, *_SIZES[rank]) for _ in range(rank))
        case = Case(name, 1, rng.choice(_CHANNELS), size, *window, channels_last=channels_last)
        if min(case.windows) >= 1 and (each := Geometry(case, dtype).moved_bytes) <= wanted:
            batch = max(wanted // each, math.ceil(_BYTES[0] / shrink / each))
            return Geometry(replace(case, batch=batch), dtype)


def draw(seed: int, count: int, shrink: int = 1) -> list[Geometry]:
    rng = random.Random(seed)
    return [_draw_one(rng, str(number), shrink) for number in range(count)]


def _call_once(operations: Sequence[str], device: Device, geometry: Geometry) -> None:
    for operation in operations:
        work = Workload(device, geometry.case, operation, geometry.dtype)
        work.bind(out=device.for_numcol(work.out))()


def _ratio(device: Device, geometry: Geometry, operation: str) -> float:
    work = Workload(device, geometry.case, operation, geometry.dtype)
    times = device.time(work.floors() | {"out": work.into_out()}, {})
    return times.pop("out") / min(times.values())


def over_the_floor(
    device: Device, geometries: list[Geometry], operations: Sequence[str], report: Report
) -> dict[str, dict[Geometry, float]]:
    """Prints a line for each geometry, and returns each operation's ratios."""
    if device.name == "cuda":
        with stopwatch("compiling side by side"):
            geometries = warm.survivors(device.name, partial(_call_once, operations), geometries, report)
    ratios: dict[str, dict[Geometry, float]] = {operation: {} for operation in operations}
    say(f"\n{device.name}: MB moved, and time over the floor: {', '.join(ratios)}")
    for geometry in geometries:
        for operation in ratios:
            with report.attempt(f"{device.name} {operation} {geometry.label}"):
                ratios[operation][geometry] = _ratio(device, geometry, operation)
        cells = "".join(cell(each.get(geometry), 6) for each in ratios.values())
        say(f"{geometry.moved_bytes / 1e6:4.0f}{cells}  {geometry.label}")
    return ratios


def summarise(what: str, ratios: dict[Geometry, float], report: Report) -> None:
    if ratios:
        median, worst = statistics.median(ratios.values()), max(ratios, key=ratios.__getitem__)
        slow = sum(ratio > _SLOW for ratio in ratios.values())
        extremes = f"{slow} over {_SLOW}, worst {ratios[worst]:.2f} ({' '.join(worst.label.split())})"
        report.add(f"{what} over the floor", f"median {median:.2f} of {len(ratios)}, {extremes}")


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    geometries = draw(options.seed, options.count, options.shrink)
    geometries = [geometries[number] for number in options.only] or geometries
    for operation, ratios in over_the_floor(device, geometries, options.operations, report).items():
        summarise(f"{device.name} {operation}", ratios, report)


if __name__ == "__main__":
    flags = command.parser("benchmarks.geometries", __doc__, {"--operations": OPERATIONS})
    flags.add_argument("--seed", type=int, default=0)
    flags.add_argument("--count", type=int, default=100)
    flags.add_argument("--only", type=int, nargs="+", default=[], metavar="NUMBER", help="these geometries")
    sys.exit(command.run(flags, _measure))
