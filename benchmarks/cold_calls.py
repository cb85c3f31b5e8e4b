"""What compiling costs: first calls, each in a new process with an empty cache."""

import os
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks import new_process
from benchmarks.report import Report, say

_SIDE = 2048
_CORES_EACH = 4  # so that processes side by side do not slow each other


def run(
    module: str, calls: Sequence[tuple[object, ...]], device: str, shrink: int, report: Report
) -> dict[str, float]:
    """``python -m module DEVICE NUMBER,SIDE`` must print the seconds of that one of `calls`."""

    def in_new_process(number: int) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return new_process.figures_of(
                module, device, f"{number},{max(int(_SIDE / shrink**0.5), 1)}", cache
            )

    say(f"\n{device} first calls: seconds, each in a new process with an empty cache")
    times = {}
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // _CORES_EACH, 1)) as pool:
        for call, future in [
            (call, pool.submit(in_new_process, number)) for number, call in enumerate(calls)
        ]:
            with report.attempt(f"{device} first call of {(label := ' '.join(map(str, call)))}"):
                times[label] = future.result()
    say(" | ".join(f"{label}: {seconds:.2f}" for label, seconds in times.items()))
    if times:
        worst, mean = max(times, key=times.__getitem__), statistics.geometric_mean(times.values())
        report.add(
            f"{device} first calls", f"geometric mean {mean:.2f} s; worst {times[worst]:.2f} s ({worst})"
        )
    return times
