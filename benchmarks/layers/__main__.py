"""Checks and times each layer of the tests' networks beside PyTorch: forward and both gradients.

Both sides have the same layout, allocate their results, and get the weight as it is. The peer is cuDNN with
`cudnn.benchmark`, or oneDNN. A speed is its time over ours, by the clocks of `benchmarks.conv`. The gradient
of the image is also the transposed convolution. A batch has up to 32 images on the GPU and 8 on the CPU, and
fewer of a large layer. The CPU crops the largest images.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import itertools
import json
import statistics
import sys
from pathlib import Path

from benchmarks import command, machine, warm
from benchmarks.conv.measure import TOLERANCE, checked_error
from benchmarks.devices import Device
from benchmarks.layers import jobs
from benchmarks.layers.jobs import Job
from benchmarks.report import Report, cell, say, stopwatch

_SLOW = 0.9  # the summary counts the speeds below this
_DTYPES = {"cpu": ("float32",), "cuda": ("float16", "bfloat16")}
_LISTS = {"--passes": jobs.PASSES, "--layouts": jobs.LAYOUTS, "--dtypes": (*_DTYPES["cpu"], *_DTYPES["cuda"])}


def _jobs(device: str, options: argparse.Namespace) -> list[Job]:
    texts = [(name, " ".join(text.split())) for name, row in jobs.TABLE.items() for text in row.split(",")]
    texts = [each for each in texts if any(word in " ".join(each) for word in options.layers)]
    dtypes = [dtype for dtype in _DTYPES[device] if dtype in options.dtypes]
    return [
        Job(network, text, jobs.sized(device, text, options.shrink), *variant)
        for network, text in texts[options.first :: options.every]
        for variant in itertools.product(dtypes, options.layouts, options.passes)
    ]


def _times(device: Device, job: Job) -> dict[str, float]:
    calls = jobs.calls(device, job)
    result = jobs.with_pytorchs_axes(job, calls["numcol"]())
    checked_error("numcol", result, calls["PyTorch"](), TOLERANCE[job.dtype])
    return device.time_evenly(calls)


def _summary(speeds: dict[Job, float]) -> str:
    worst, slow = min(speeds, key=speeds.__getitem__), sum(speed < _SLOW for speed in speeds.values())
    mean = f"mean {statistics.geometric_mean(speeds.values()):.2f} of {len(speeds)}"
    return f"{mean}, {slow} under {_SLOW}, worst {speeds[worst]:.2f} ({worst.label})"


def _summarise(device: str, speeds: dict[Job, float], report: Report) -> None:
    for fields in ("dtype", "layout", "direction"), ("dtype",):
        kinds: dict[str, dict[Job, float]] = {}
        for job, speed in speeds.items():
            kinds.setdefault(" ".join(getattr(job, field) for field in fields), {})[job] = speed
        for kind, each in kinds.items():
            report.add(f"{device} {kind}", _summary(each))


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    wanted = _jobs(device.name, options)
    if device.name == "cuda" and wanted:
        with stopwatch("compiling side by side"):
            wanted = warm.survivors(device.name, jobs.call_once, wanted, report)
    speeds: dict[Job, float] = {}
    say(f"\n{device.name}: our microseconds and speed, for each of {', '.join(options.passes)}")
    for (name, dtype, layout), row in itertools.groupby(
        wanted, lambda job: (job.name, job.dtype, job.layout)
    ):
        cells = ""
        for job in row:
            times = {}
            with report.attempt(f"{device.name} {job.label}"):
                times = _times(device, job)
                speeds[job] = times["PyTorch"] / times["numcol"]
            cells += cell(times["numcol"] * 1e6 if times else None, 9, 1) + cell(speeds.get(job), 6)
            if options.json and times:
                with options.json.open("a") as file:
                    print(json.dumps({"job": job.label} | times), file=file)
        say(f"{cells}  {dtype:9}{layout:6}{name}")
    _summarise(device.name, speeds, report)


if __name__ == "__main__":
    machine.keep_freed_memory()
    flags = command.parser("benchmarks.layers", __doc__, _LISTS)
    words = "those with this in their network's name or their entry, such as 'ConvNeXt' or '384>96 k1'"
    flags.add_argument("--layers", nargs="+", default=[""], metavar="TEXT", help=words)
    flags.add_argument("--every", type=int, default=1, metavar="N", help="a sample: each N-th layer")
    flags.add_argument("--first", type=int, default=0, metavar="N", help="the layer that a sample starts at")
    flags.add_argument("--json", type=Path, metavar="FILE", help="gets a line with the seconds of each job")
    sys.exit(command.run(flags, _measure))
