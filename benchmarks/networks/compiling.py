"""What a whole network costs to compile. As a program, ``compiling DEVICE BATCH``, it prints that as JSON."""

import json
import sys
import tempfile

import numcol
from benchmarks import new_process
from benchmarks.networks import layers
from benchmarks.report import Report

_NETWORK = "resnet50"
_DTYPES = {"cpu": "float32", "cuda": "float16"}


def _first_calls(device: str, batch: int) -> tuple[float, int]:
    """Seconds, and kernels."""
    calls = []
    for layer in layers.counted(_NETWORK, batch):
        shapes = [(shape[0], *shape[2:], shape[1]) for shape in (layer.image_shape, layer.weight_shape)]
        arrays = [
            new_process.random_array(device, shape, _DTYPES[device]) for shape in (*shapes, shapes[1][:1])
        ]
        options = {"stride": layer.stride, "padding": layer.padding, "layout": "NHWC", "epilogue": "relu"}
        calls.append(new_process.first_call(device, numcol.conv, *arrays, **options)[1:])
    seconds, kernels = map(sum, zip(*calls, strict=True))
    return seconds, kernels


def run(device: str, batch: int, report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        seconds, kernels = new_process.figures_of(__name__, device, str(batch), cache)
    what = f"{device} {_NETWORK} batch {batch}, first calls with an empty cache"
    report.add(what, f"{seconds:.1f} s, for {kernels} kernels")


if __name__ == "__main__":
    print(json.dumps(_first_calls(sys.argv[1], int(sys.argv[2]))))
