"""What a call costs besides moving its data: host time, extra memory and compiling."""

import tempfile

import torch.nn.functional as F

import numcol
from benchmarks import first_calls, new_process, timing
from benchmarks.cases import OPERATIONS, TINY, Case
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from benchmarks.workload import Workload


def _tiny_call(device: Device, operation: str, report: Report) -> None:
    work = Workload(device, TINY, operation)
    work.fresh()
    tensor, array, shape = work.source, device.for_numcol(work.source), TINY.image_shape
    size, kernel = TINY.size, TINY.kernel
    calls: dict[str, timing.Call]
    if operation == "im2col":
        calls = {"numcol": lambda: numcol.im2col(array, kernel), "torch": lambda: F.unfold(tensor, kernel)}
    else:
        calls = {
            "numcol": lambda: numcol.col2im(array, shape, kernel),
            "torch": lambda: F.fold(tensor, size, kernel),
        }
    ours, theirs = (time * 1e6 for time in timing.host_times(calls, device.synchronize).values())
    measured = f"{ours:.1f} us (PyTorch {theirs:.1f} us)"
    say(f"{operation}  {measured}")
    report.add(f"{device.name} {operation} host time", measured)


def _extra_percent(work: Workload) -> float:
    call = work.bind()
    call()  # compiling allocates too
    return 100 * (work.device.peak_bytes(call) / work.out.nbytes - 1)


def _extra_memory(device: Device, cases: list[Case], report: Report) -> None:
    for operation in OPERATIONS:
        extras = []
        for case in cases:
            with report.attempt(f"{device.name} {operation} {case.label} memory"):
                device.release()
                extras.append((_extra_percent(Workload(device, case, operation)), case.label))
        if extras:
            extras.sort(reverse=True)
            say(f"{operation}  " + ", ".join(f"{extra:.2f}% {where}" for extra, where in extras[:4]))
            worst, where = extras[0]
            report.add(f"{device.name} {operation} extra memory", f"worst {worst:.2f}% ({where})")


def _first_calls(device: Device, report: Report) -> None:
    with tempfile.TemporaryDirectory() as cache:
        steps = new_process.figures_of(first_calls.__name__, device.name, "cold", cache)
        cached = new_process.figures_of(first_calls.__name__, device.name, "cached", cache)
    steps["from the disk cache"] = cached["first call"]
    for step, figures in steps.items():
        times, files = zip(*figures.values(), strict=True)
        say(f"{step:20}" + "".join(cell(time, 8, 3) for time in times) + cell(sum(files), 13, 0))
        measured = ", ".join(f"{name} {time:.2f} s" for name, time in zip(figures, times, strict=True))
        report.add(f"{device.name} {step}", measured)


def run(device: Device, cases: list[Case], report: Report) -> None:
    say(f"\n{device.name}: host time of a tiny call (1x3x8x8, kernel 3), fresh result")
    for operation in OPERATIONS:
        with report.attempt(f"{device.name} {operation} tiny call"):
            _tiny_call(device, operation, report)
    say(f"\n{device.name}: peak memory beyond the result, float32, the largest")
    _extra_memory(device, cases, report)
    say(f"\n{device.name}: seconds for a first call, from an empty cache; col2im follows im2col")
    say(f"{'':20}{'im2col':>8}{'col2im':>8}{'cache files':>13}")
    with report.attempt(f"{device.name} first calls"):
        _first_calls(device, report)
