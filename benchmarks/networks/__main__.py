"""Checks and times every distinct convolution of ResNet-50 and MobileNetV2, and sums the times.

"relu" has a bias and a ReLU, in float32 on the CPU and float16 on the GPU; "bare" has neither. Speeds are the
faster peer's time over ours, and the summary is of "Conv", which has packed its weights as the CPU's peers
have. For each layer, "PyTorch" has the best of all its ways in `benchmarks.conv`, fused ones too. Of those,
"eager" has only the unfused, and "cuDNN" those and cuDNN's fused convolution. ONNX Runtime has its images in
its own blocked layout. The clocks are those of `benchmarks.conv`.

A layer is named channels>filters @size, then k (or d, for depthwise) kernel/stride.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import sys

from benchmarks import command, machine, warm
from benchmarks.conv import ours
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.networks import compiling, layers, totals
from benchmarks.report import Report, stopwatch

_SECTIONS = {
    "cpu": [
        Section("relu", "float32", operation="relu"),
        Section("fastmath", "float32", operation="relu", fastmath=True),
    ],
    "cuda": [Section("relu", "float16", operation="relu"), Section("bare", "float16")],
}
_LISTS = {
    "--sections": ("relu", "fastmath", "bare", "compiling"),
    "--networks": layers.NAMES,
    "--batches": ("single", "many"),
}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    batches = [max(1, layers.BATCHES[device.name][name] // options.shrink) for name in options.batches]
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
    machine.keep_freed_memory()
    flags = command.parser("benchmarks.networks", __doc__, _LISTS)
    flags.add_argument(
        "--layers", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    sys.exit(command.run(flags, _measure))
