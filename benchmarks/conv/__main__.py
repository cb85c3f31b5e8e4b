"""Times convolution and its gradients beside the best peer for each layer, after checking every result.

Speeds are the peer's time over ours. "plain" is the function, which packs its weights at every call, and
"Conv" the object, which has packed them. The peer is the fastest of these, on as many threads as numcol:

  first, last    eager PyTorch with the channels there; on the GPU, with cudnn.benchmark and without TF32
  fused          cuDNN's convolution with the bias, any residual and the ReLU in one kernel
  triton         cuDNN's bare convolution, and the rest in one kernel from torch.compile
  cublas         a 1x1 layer as a matrix product, with any bias and ReLU fused
  packed         oneDNN with prepacked weights, and any bias and ReLU fused
  onnx           ONNX Runtime, in its own blocked layout unless the section is for channels first
  opencv, scipy  filter2D and ndimage.correlate, for one filter on one photograph

CPU times are the least of interleaved repeats, and GPU times are medians of CUDA-graph replays. Use an idle
machine: another process slows PyTorch more than numcol, and so flatters it.

"memory" is the plain call's peak beyond its result, over the bytes of its inputs. "error" is our largest
difference from the peer, over the largest output.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import sys

from benchmarks import command, machine, warm
from benchmarks.conv import first_calls, layers, ours, sections, speed
from benchmarks.devices import Device
from benchmarks.report import Report, stopwatch

_FIRST_CALLS = "first-calls"
_LISTS = {"--sections": (*sections.NAMES, _FIRST_CALLS), "--cases": layers.NAMES}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    chosen = layers.select(device.name, options.cases, options.shrink)
    jobs = sections.jobs(device.name, options.sections, chosen)
    if device.name == "cuda" and jobs:
        with stopwatch("compiling side by side"):
            jobs = warm.survivors(device.name, ours.call_once, jobs, report)
    speed.run(device, jobs, report)
    if _FIRST_CALLS in options.sections:
        with stopwatch(f"{device.name} {_FIRST_CALLS}"), report.attempt(f"{device.name} {_FIRST_CALLS}"):
            first_calls.run(device.name, report)


if __name__ == "__main__":
    machine.keep_freed_memory()
    sys.exit(command.run(command.parser("benchmarks.conv", __doc__, _LISTS), _measure))
