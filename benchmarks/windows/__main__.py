"""Times reduce_windows, map_windows and pooling beside their peers, after checking every result against them.

  map          six functions of a window, beside SciPy's vectorized_filter and an njit(parallel=True) loop
  taps         map_windows' time for each tap, as the window grows
  boxes        minima, maxima, sums, means and variances, beside OpenCV
  disks        the same under a round footprint
  volumes      the same in three dimensions, beside SciPy
  series       moving statistics, beside Bottleneck
  medians      beside OpenCV where it has one, and SciPy elsewhere
  pooling      numcol.compat.torch beside PyTorch, with the channels first and last
  memory       the peak beyond the result
  first-calls  each in a new process, with an empty cache

Images are 2048x2048 or 128**3 on the CPU. On the GPU they are 8192x8192 or 400**3, and the filters' peer is
cupyx.scipy.ndimage. Both sides have the same border and result dtype, allocate their results, and may use as
many threads. Only Bottleneck has a variance: the others' is the mean square less the squared mean.

A cell has the window, our milliseconds, and our speeds: a peer's time over ours, with that peer's letter. A
star marks a slow peer that ran on a corner of the image, and whose time is scaled by area. SciPy runs once or
twice. Other CPU times are the least of interleaved repeats. GPU times are medians of calls queued ahead.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import sys

from benchmarks import cold_calls, command, contest, machine, tables, warm
from benchmarks.devices import Device
from benchmarks.report import Report, stopwatch
from benchmarks.windows import first_calls, sections

_FIRST_CALLS = "first-calls"
_LISTS = {"--sections": (*sections.NAMES, _FIRST_CALLS), "--dtypes": sections.DTYPES}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    chosen = sections.select(device.name, options)
    jobs = list(dict.fromkeys(job for section in chosen.values() for job in section))
    if jobs:
        with stopwatch(f"compiling {len(jobs)} cases side by side"):
            jobs = warm.survivors(device.name, contest.call_once, jobs, report)
    for name, section in chosen.items():
        with stopwatch(f"{device.name} {name}"), report.attempt(f"{device.name} {name}"):
            table = {"taps": tables.taps, "memory": tables.memory}.get(name, tables.speeds)
            table(device, f"{device.name} {name}", [job for job in section if job in jobs], report)
    if _FIRST_CALLS in options.sections:
        with stopwatch(f"{device.name} {_FIRST_CALLS}"):
            cold_calls.run(first_calls.__name__, first_calls.CALLS, device.name, options.shrink, report)


if __name__ == "__main__":
    machine.keep_freed_memory()
    flags = command.parser("benchmarks.windows", __doc__, _LISTS)
    flags.add_argument("--windows", nargs="+", type=int, metavar="N", help="only windows of these widths")
    flags.add_argument(
        "--cases", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    sys.exit(command.run(flags, _measure))
