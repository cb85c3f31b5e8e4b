"""Times first calls in a process of its own, and prints them as JSON: ``first_calls DEVICE cold|cached``."""

import json
import sys
from typing import Any

import numcol
from benchmarks.new_process import first_call, random_array

# The image's shape, the kernel and the options. Each step follows the one before it in one process.
_STEPS: dict[str, tuple[tuple[int, ...], int, dict[str, Any]]] = {
    "first call": ((4, 16, 56, 56), 3, {"padding": 1}),
    "new image size": ((3, 16, 75, 61), 3, {"padding": 1}),
    "new window": ((4, 16, 56, 56), 5, {"stride": 2, "padding": 2}),
    "4096-sample frame": ((2, 1, 65536), 4096, {"stride": 1024, "layout": "NCW"}),
    "256x256 tile": ((1, 3, 640, 640), 256, {"stride": 128}),
}


def main(device: str, state: str) -> None:
    figures: dict[str, dict[str, tuple[float, int]]] = {}
    for step, (shape, kernel, options) in list(_STEPS.items())[: None if state == "cold" else 1]:
        data = random_array(device, shape)
        for operation, arguments in ("im2col", (kernel,)), ("col2im", (shape, kernel)):
            data, seconds, files = first_call(device, getattr(numcol, operation), data, *arguments, **options)
            figures.setdefault(step, {})[operation] = seconds, files
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
