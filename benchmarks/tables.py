"""A section's table, printed a row at a time, and its lines of the summary."""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import torch

from benchmarks import contest
from benchmarks.contest import Figures, Job
from benchmarks.devices import Device
from benchmarks.report import Report, say

Value = TypeVar("Value")

# The others have their initials.
_LETTERS = {"sqrBoxFilter alone": "q", "copy": "m", "sepFilter2D": "v", "filter2D": "v"}


def _letter(peer: str) -> str:
    return _LETTERS.get(peer, peer[0].lower())


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 0.1 else f"{value:.2g}"


def _rows(
    device: Device,
    jobs: list[Job],
    report: Report,
    measure: Callable[[Job], Value],
    text: Callable[[Value], str],
) -> dict[Job, Value]:
    found, width = {}, max((len(job.row) for job in jobs), default=0)
    for row, members in itertools.groupby(jobs, lambda job: job.row):
        cells = []
        for job in members:
            with report.attempt(f"{device.name} {job.label}"):
                found[job] = measure(job)
                cells.append(f"{job.column}: {text(found[job])}")
        say(f"{row:{width}}  " + " | ".join(cells))
    device.release()
    return found


def _cell(figures: Figures) -> str:
    speeds = (
        f"{_figure(speed)}{_letter(peer)}{'*' * (peer in figures.cropped)}"
        for peer, speed in figures.speeds.items()
    )
    return " ".join([_figure(figures.seconds * 1e3), *speeds])


def spread(speeds: dict[str, float], as_times: bool = False, least: float = 1) -> str:
    """The geometric mean and the worst of speeds by case, and how many fall short."""
    worst, mean = min(speeds, key=speeds.__getitem__), statistics.geometric_mean(speeds.values())
    short = f"{sum(speed < least for speed in speeds.values())} of {len(speeds)}"
    if as_times:
        ratios = f"takes {1 / mean:.2f} times as long; worst {1 / speeds[worst]:.2f} ({worst})"
        return ratios + f"; {short} over {1 / least:.3g}" * (least != 1)
    return f"geometric mean {mean:.2f}; worst {speeds[worst]:.2f} ({worst}); {short} under {least:g}"


def speeds(device: Device, title: str, jobs: list[Job], report: Report) -> dict[Job, Figures]:
    say(f"\n{title}: our ms, and speeds over the peers (*: from a corner, scaled by area)")
    found = _rows(device, jobs, report, lambda job: contest.measure(device, job), _cell)
    groups: dict[tuple[str, str], dict[str, float]] = {}
    for job, figures in found.items():
        for peer, speed in figures.speeds.items():
            groups.setdefault((peer, getattr(job, "direction", "")), {})[job.label] = speed
    for (peer, direction), each in groups.items():
        measured = spread(each, as_times=peer == "copy")
        report.conclude(f"{title} {direction}".rstrip() + f", {peer} ({_letter(peer)})", measured)
    return found


def taps(device: Device, title: str, jobs: list[Any], report: Report) -> None:
    def picoseconds(job: Any) -> float:
        return contest.measure(device, job).seconds * 1e12 / math.prod(job.windows_in(job.shape) + job.kernel)

    say(f"\n{title}: picoseconds for each tap")
    found = _rows(device, jobs, report, picoseconds, _figure)
    rises = [
        (found[large] / found[small], f"{small.label} to {large.label}")
        for small, large in itertools.permutations(found, 2)
        if small.name == large.name and math.prod(small.kernel) < math.prod(large.kernel)
    ]
    if rises:
        mean, (rise, where) = statistics.geometric_mean(found.values()), max(rises)
        report.conclude(title, f"geometric mean {_figure(mean)} ps; rises at most {rise:.2f} times ({where})")


def memory(device: Device, title: str, jobs: list[Job], report: Report) -> dict[Job, float]:
    def kilobytes(job: Job) -> float:
        image = job.image(device)
        # The GPU's gauge is PyTorch's allocator.
        call = job.ours(device, torch.as_tensor(image, device="cuda") if device.name == "cuda" else image)
        result: Any = call()
        return (device.peak_bytes(call) - result.nbytes) / 1e3

    say(f"\n{title}: the peak beyond the result, in kB")
    if found := _rows(device, jobs, report, kilobytes, _figure):
        worst = max(found, key=found.__getitem__)
        share = f", {found[worst] / numba.get_num_threads():.0f} kB a thread" * (device.name == "cpu")
        report.conclude(title, f"worst {found[worst]:.0f} kB{share} ({worst.label})")
    return found
