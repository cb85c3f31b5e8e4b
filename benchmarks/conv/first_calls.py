"""What compiling costs. As a program, ``first_calls DEVICE cold|cached``, it prints its figures as JSON."""

import json
import sys
import tempfile
from typing import Any

import numcol
from benchmarks import new_process
from benchmarks.report import Report, cell, say

_DTYPES = {"cpu": "float32", "cuda": "float16"}
_CHANNELS = 64
_OPTIONS = {"padding": 1, "layout": "NHWC"}
_FIRST_SIZE = (8, 56, 56)  # batch, height, width
_NEW_SIZES = [(8, 28, 28), (3, 75, 61), (1, 224, 224), (16, 14, 14), (2, 33, 100), (1, 7, 7), (5, 64, 48)]


def _time_calls(device: str, state: str) -> dict[str, Any]:
    def array(*leading: int) -> Any:
        return new_process.random_array(device, (*leading, _CHANNELS), _DTYPES[device])

    def cost(function: Any, *arguments: Any, **options: Any) -> tuple[float, int]:
        return new_process.first_call(device, function, *arguments, **options, **_OPTIONS)[1:]

    image, weight = array(*_FIRST_SIZE), array(_CHANNELS, 3, 3)
    steps = {
        "conv": cost(numcol.conv, image, weight),
        "epilogue": cost(numcol.conv, image, weight, epilogue=lambda v, r: max(v + r, 0), operands=(image,)),
        "grad-image": cost(numcol.conv_grad_image, image, weight, tuple(image.shape)),
        "grad-weight": cost(numcol.conv_grad_weight, image, image, tuple(weight.shape)),
    }
    sizes = _NEW_SIZES if state == "cold" else []
    return {"steps": steps, "new sizes": [cost(numcol.conv, array(*size), weight) for size in sizes]}


def run(device: str, report: Report) -> None:
    say(f"\n{device}: seconds for first calls, one after the other in a new process")
    with tempfile.TemporaryDirectory() as cache:
        cold = new_process.figures_of(__name__, device, "cold", cache)
        cached = new_process.figures_of(__name__, device, "cached", cache)
    say(f"{'':20}" + "".join(f"{step:>12}" for step in cold["steps"]))
    for state, figures in ("first call", cold), ("from the disk cache", cached):
        times = {step: seconds for step, (seconds, _) in figures["steps"].items()}
        say(f"{state:20}" + "".join(cell(seconds, 12, 3) for seconds in times.values()))
        worst = max(times, key=times.__getitem__)
        report.add(f"{device} {state}", f"worst {times[worst]:.2f} s ({worst})")

    compiled = [size for size, (_, files) in zip(_NEW_SIZES, cold["new sizes"], strict=True) if files]
    slowest = max(seconds for seconds, _ in cold["new sizes"])
    say(f"new sizes take up to {slowest:.3f} s; those that compiled: {compiled}")
    report.add(f"{device} new image sizes", f"{len(compiled)} of {len(_NEW_SIZES)} compiled")


if __name__ == "__main__":
    print(json.dumps(_time_calls(*sys.argv[1:])))
