"""The speeds that the filters aim at, each beside what was measured."""

import statistics
from typing import NamedTuple

from benchmarks import tables
from benchmarks.contest import Figures, Job
from benchmarks.report import Report


class _Target(NamedTuple):
    sections: str
    peers: tuple[str, ...]  # the fastest of them counts
    least: float  # of our speed over it, in every case
    mean: float = 0
    kind: str = ""  # of the sections' cases


_FFT = "oaconvolve", "fftconvolve"
_CUPY = "CuPy", *_FFT
_TARGETS = {
    "cpu": {
        "Gaussians over sepFilter2D": _Target("gaussians series", ("sepFilter2D",), 1, 1.5),
        "Gaussians over SciPy": _Target("gaussians series", ("SciPy",), 10),
        "Gaussians of volumes over SciPy": _Target("volumes", ("SciPy",), 10),
        "dense kernels over the fastest peer": _Target("dense", ("filter2D", *_FFT), 1),
        "long filters over the fastest peer": _Target("series", ("filter2D", *_FFT), 1),
        "compat.ndimage over SciPy": _Target("ndimage", ("SciPy",), 3, 10),
        "compat.ndimage on 16x16 beside SciPy": _Target("tiny", ("SciPy",), 1 / 2),
    },
    "cuda": {
        "dense kernels over CuPy's fastest": _Target("dense", _CUPY, 1),
        "long filters over CuPy's fastest": _Target("series", _CUPY, 1, kind="dense"),
        "compat.ndimage over CuPy's": _Target("ndimage", _CUPY, 1),
        "Gaussians over CuPy's fastest": _Target("gaussians volumes series", _CUPY, 3, kind="gaussian"),
        "Gaussians up to sigma 2 beside a copy": _Target("gaussians series", ("copy",), 1 / 1.5),
        "Gaussians of volumes up to sigma 2 beside a copy": _Target("volumes", ("copy",), 1 / 1.5),
    },
}


def conclude(device: str, measured: dict[str, dict[Job, Figures]], report: Report) -> None:
    for what, target in _TARGETS[device].items():
        speeds = {
            job.label: min(theirs)
            for section in target.sections.split()
            for job, figures in measured.get(section, {}).items()
            if job.name.startswith(target.kind)
            and (theirs := [speed for peer, speed in figures.speeds.items() if peer in target.peers])
        }
        if speeds:
            mean, as_times = statistics.geometric_mean(speeds.values()), target.least < 1
            verdict = "met" if min(speeds.values()) >= target.least and mean >= target.mean else "MISSED"
            aim = f"at most {1 / target.least:g} times as long" if as_times else f"at least {target.least:g}"
            aim += f", mean {target.mean:g}" * bool(target.mean)
            report.add(
                f"{device} {what}", f"{verdict} ({aim}): {tables.spread(speeds, as_times, target.least)}"
            )
