"""Checks and times every distinct convolution of ResNet-50 and MobileNetV2, and sums the times.

"relu" has a bias and a ReLU, in float32 on the CPU and float16 on the GPU; "bare" has neither. Speeds are the
faster peer's time over ours, and the targets are for "Conv", which has packed its weights as the CPU's peers
have. PyTorch has the best of its ways for each layer: on the CPU they include oneDNN with the ReLU fused.
ONNX Runtime has its images in its own blocked layout. The clocks are those of `benchmarks.conv`.

A layer is named channels>filters @size, then k (or d, for depthwise) kernel/stride.

The exit status is 1 if a result was wrong or a call failed; a missed target does not change it.
"""

import argparse
import contextlib
import ctypes
import sys

from benchmarks import command, warm
from benchmarks.conv import ours
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.networks import compiling, layers, totals
from benchmarks.report import Report, stopwatch

_SECTIONS = {
    "cpu": [
        Section("relu", "float32", 1.1, operation="relu"),
        Section("fastmath", "float32", 1.3, operation="relu", fastmath=True),
    ],
    "cuda": [Section("relu", "float16", 1.2, operation="relu"), Section("bare", "float16", 1.0)],
}
_BATCHES = {"cpu": {"single": 1, "many": 32}, "cuda": {"single": 1, "many": 128}}
_LISTS = {
    "--sections": ("relu", "fastmath", "bare", "compiling"),
    "--networks": layers.NAMES,
    "--batches": ("single", "many"),
}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's


def _keep_freed_memory() -> None:
    """ONNX Runtime reuses its results' pages. With this PyTorch and numcol do too."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    batches = [max(1, _BATCHES[device.name][name] // options.shrink) for name in options.batches]
    runs = [
        totals.Run(section, network, batch, _matching(network, batch, options.layers))
        for section in _SECTIONS[device.name]
        for network in options.networks
        for batch in batches
        if section.name in options.sections and (network == "resnet50" or not section.fastmath)
    ]
    if device.name == "cuda" and runs:
        with stopwatch("compiling side by side"):
            jobs = [Job(run.section, layer) for run in runs for layer in run.layers]
            warm.survivors(device.name, ours.call_once, jobs, report)
    for run in runs:
        with stopwatch(run.label):
            totals.run(device, run, report)
    for batch in batches if "compiling" in options.sections else ():
        with report.attempt(f"{device.name} compiling"):
            compiling.run(device.name, batch, report)


def _matching(network: str, batch: int, words: list[str]) -> dict[layers.Layer, int]:
    counted = layers.counted(network, batch)
    return {layer: count for layer, count in counted.items() if any(word in layer.name for word in words)}


if __name__ == "__main__":
    _keep_freed_memory()
    flags = command.parser("benchmarks.networks", __doc__, _LISTS)
    flags.add_argument(
        "--layers", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    sys.exit(command.run(flags, _measure))
