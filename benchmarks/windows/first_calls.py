"""What compiling costs. As a program, ``first_calls DEVICE NUMBER,SIDE``, it prints one call's seconds."""

import functools
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numcol
from benchmarks import new_process
from benchmarks.report import Report, say
from benchmarks.windows.functions import FUNCTIONS

# The reduction or the function, the dtype and the window's width.
_CALLS = (
    ("max", "uint8", 15),
    ("var", "float32", 31),
    ("median", "uint8", 3),
    ("median", "float32", 7),
    ("median", "float32", 15),
    ("range", "float32", 3),
    ("sigma", "float32", 31),
    ("bilateral", "float32", 9),
)
_SIDE = 2048
_CORES_EACH = 4  # so that processes side by side do not slow each other


def _first_call(device: str, number: int, side: int) -> float:
    name, dtype, width = _CALLS[number]
    image = new_process.random_array(device, (side, side), dtype)
    if name in FUNCTIONS:
        call = functools.partial(numcol.map_windows, FUNCTIONS[name][0], image, width)
    else:
        call = functools.partial(numcol.reduce_windows, image, width, name)
    return new_process.first_call(device, call, padding="same", pad_mode="edge").seconds


def run(device: str, shrink: int, report: Report) -> None:
    def in_new_process(number: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return new_process.figures_of(
                __name__, device, f"{number},{max(int(_SIDE / shrink**0.5), 1)}", cache
            )

    say(f"\n{device} first calls: seconds, each in a new process with an empty cache")
    times = {}
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // _CORES_EACH, 1)) as pool:
        for call, future in [
            (call, pool.submit(in_new_process, number)) for number, call in enumerate(_CALLS)
        ]:
            with report.attempt(f"{device} first call of {(label := ' '.join(map(str, call)))}"):
                times[label] = future.result()
    say(" | ".join(f"{label}: {seconds:.2f}" for label, seconds in times.items()))
    if times:
        worst, mean = max(times, key=times.__getitem__), statistics.geometric_mean(times.values())
        report.add(
            f"{device} first calls", f"geometric mean {mean:.2f} s; worst {times[worst]:.2f} s ({worst})"
        )


if __name__ == "__main__":
    print(_first_call(sys.argv[1], *map(int, sys.argv[2].split(","))))
