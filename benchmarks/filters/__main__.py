"""Times linear filters and compat.ndimage beside their peers, after checking every result against them.

  gaussians    conv_separable, sigma 1 to 20, grey and HWC, beside sepFilter2D, GaussianBlur and SciPy
  volumes      the same in three dimensions, beside SciPy
  dense        conv with fastmath, 3x3 to 255x255 and in volumes, beside filter2D, oaconvolve and fftconvolve
  series       the same with 16 to 16,001 taps, and Gaussians, in one dimension
  ndimage      each function of compat.ndimage beside SciPy's, from 512x512 up
  tiny         the same on 16x16, on the CPU
  memory       the peak beyond the result
  first-calls  each in a new process, with an empty cache

Arrays have 2**22 samples, 2048x2048 pixels or 128**3 voxels on the CPU. On the GPU they have 2**24, 4096x4096
(8192x8192 for grey Gaussians) or 256**3, and the peers are CuPy's ndimage, oaconvolve and fftconvolve, and a
copy. Both sides have the same result dtype, allocate their results, and may use as many threads.

A peer that cannot be the fastest is left out: SciPy's ndimage for dense kernels, CuPy's past 1,100 taps, and
CuPy's FFT for Gaussians under sigma 5.

A cell has the size, our milliseconds, and our speeds: a peer's time over ours, with that peer's letter. A
star marks a slow peer that ran on a corner of the image, and whose time is scaled by area. SciPy's ndimage on
a large array, and any call of over 0.2 s, is timed once or twice. Other CPU times are the least of
interleaved repeats. GPU times are medians of calls that were queued ahead.

The summary ends with the targets. The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import cold_calls, command, contest, machine, tables, warm
from benchmarks.contest import Figures, Job
from benchmarks.devices import Device
from benchmarks.filters import first_calls, sections, targets
from benchmarks.report import Report, stopwatch

_FIRST_CALLS = "first-calls"
_LISTS = {"--sections": (*sections.NAMES, _FIRST_CALLS), "--dtypes": sections.DTYPES}
_saved: dict[str, Any] = {}  # by device


def _record(job: Job, figures: Figures) -> dict[str, Any]:
    times = {peer: 1e3 * figures.seconds * speed for peer, speed in ({"numcol": 1} | figures.speeds).items()}
    return {"row": job.row, "column": job.column, "shape": job.image_shape, "width": job.width, "ms": times}


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    chosen, measured = sections.select(device.name, options), {}
    saved = _saved[device.name] = {"hardware": machine.hardware(device.name)}

    def save(section: str, figures: object) -> None:
        """After each section, so that a run which is cut short leaves what it has."""
        saved[section] = figures
        if options.json:
            options.json.write_text(json.dumps(_saved, indent=1) + "\n")

    save("machine", machine.describe([device.name]))
    jobs = list(dict.fromkeys(job for section in chosen.values() for job in section))
    if jobs and not options.no_warming:
        with stopwatch(f"compiling {len(jobs)} cases side by side"):
            jobs = warm.survivors(device.name, contest.call_once, jobs, report)
    for name, section in chosen.items():
        title, section = f"{device.name} {name}", [job for job in section if job in jobs]
        with stopwatch(title), report.attempt(title):
            if name == "memory":
                save(
                    name, {job.label: kB for job, kB in tables.memory(device, title, section, report).items()}
                )
            else:
                measured[name] = tables.speeds(device, title, section, report)
                save(name, [_record(*each) for each in measured[name].items()])
    if _FIRST_CALLS in options.sections:
        with stopwatch(f"{device.name} {_FIRST_CALLS}"):
            calls = first_calls.__name__, first_calls.CALLS
            save(_FIRST_CALLS, cold_calls.run(*calls, device.name, options.shrink, report))
    targets.conclude(device.name, measured, report)


if __name__ == "__main__":
    machine.keep_freed_memory()
    flags = command.parser("benchmarks.filters", __doc__, _LISTS)
    flags.add_argument("--sizes", nargs="+", type=int, metavar="N", help="only these sigmas and widths")
    flags.add_argument(
        "--cases", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    flags.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    flags.add_argument(
        "--no-warming", action="store_true", help="compile in this process, which is quicker for a few cases"
    )
    sys.exit(command.run(flags, _measure))
