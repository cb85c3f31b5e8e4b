"""Times this checkout's numcol beside another's, to find what has become slower.

The calls are those of the other benchmarks, which check their results: `conv`'s layers, the networks' layers
with bias and ReLU, the columns' cases in float32 and float16, and the host time of tiny calls. Each numcol
has a process of its own, and the two take turns. A case that seems slower is timed again.

    git worktree add ../numcol-main main
    python -m benchmarks.compare ../numcol-main

A ratio is this checkout's time over the other's. The exit status is 1 if a call failed.
"""

import argparse
import contextlib
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numcol
from benchmarks import cases, command, machine, timing, warm
from benchmarks.conv import inputs, layers, ours, sections
from benchmarks.devices import DEVICES, Device
from benchmarks.networks import layers as networks
from benchmarks.report import Report, cell, say, stopwatch
from benchmarks.workload import Workload

_NOISE = {"cpu": 1.15, "cuda": 1.05}
_MOST_TURNS = 3
_SECTIONS = ("conv", "networks", "columns", "host")
_TINY_LAYER = layers.Layer("tiny", 1, 32, 32, (8, 8), 3)


class Columns(NamedTuple):
    case: cases.Case
    operation: str
    dtype: str


class Trial(NamedTuple):
    section: str
    label: str
    job: sections.Job | Columns

    def calls(self, device: Device) -> dict[str, timing.Call]:
        if isinstance(self.job, sections.Job):
            return ours.calls(device, self.job, inputs.draw(device.name, self.job))
        work = Workload(device, *self.job)
        if self.section == "host":
            return {"fresh": work.bind()}
        return {"out": work.bind(out=device.for_numcol(work.out))}


def _trials(device: str, shrink: int) -> Iterator[Trial]:
    for job in sections.jobs(device, list(sections.NAMES), layers.select(device, list(layers.NAMES), shrink)):
        yield Trial("conv", job.label, job)
    relu = sections.Section("relu", "float16" if device == "cuda" else "float32", operation="relu")
    for name in networks.NAMES:
        for batch in networks.BATCHES[device].values():
            for layer in networks.counted(name, max(1, batch // shrink)):
                yield Trial("networks", f"{name} batch {layer.batch} {layer.name}", sections.Job(relu, layer))
    for operation in cases.OPERATIONS:
        for case in cases.select(device, list(cases.NAMES), ["first", "last"], shrink):
            for dtype in "float32", "float16":
                yield Trial("columns", f"{operation} {case.label} {dtype}", Columns(case, operation, dtype))
        yield Trial("host", f"tiny {operation}", Columns(cases.TINY, operation, "float32"))
    yield Trial("host", "tiny conv", sections.Job(relu, _TINY_LAYER))


def _call_once(device: Device, trial: Trial) -> None:
    for call in trial.calls(device).values():
        call()


def _seconds(device_name: str, trial: Trial) -> dict[str, float]:
    device = DEVICES[device_name]()
    device.release()
    calls = trial.calls(device)
    for call in calls.values():
        call()
    return (
        timing.host_times(calls, device.synchronize) if trial.section == "host" else device.time_evenly(calls)
    )


def _package() -> Path:
    return Path(numcol.__file__).parent


@contextlib.contextmanager
def _first_on_the_path(package: Path) -> Iterator[Path]:
    """For the processes that start meanwhile. It is a copy, which leaves its checkout's benchmarks behind."""
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        try:
            yield shutil.copytree(package, Path(folder, "numcol"))
        finally:
            sys.path.remove(folder)


def _ratios(device: Device, trial: Trial, workers: list[ProcessPoolExecutor]) -> dict[str, float]:
    turns = []
    for _ in range(_MOST_TURNS):
        turns.append([worker.submit(_seconds, device.name, trial).result() for worker in workers])
        new, old = (
            {name: min(t[name] for t in side) for name in side[0]} for side in zip(*turns, strict=True)
        )
        if all(new[name] <= _NOISE[device.name] * old[name] for name in new):
            break
    ratios = {f"{trial.label} {name}": new[name] / old[name] for name in new}
    for name, (label, ratio) in zip(new, ratios.items(), strict=True):
        if trial.section == "host" or not 1 / _NOISE[device.name] <= ratio <= _NOISE[device.name]:
            say(f"{label:52}{cell(new[name] * 1e6, 10, 1)}{cell(old[name] * 1e6, 10, 1)}{cell(ratio, 7)}")
    return ratios


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    trials = [trial for trial in _trials(device.name, options.shrink) if trial.section in options.sections]
    trials = [trial for trial in trials if any(word in trial.label for word in options.only)]
    ratios: dict[str, dict[str, float]] = {section: {} for section in options.sections}
    with contextlib.ExitStack() as stack:
        workers = []
        for package in _package(), options.other / "numcol":
            copy = stack.enter_context(_first_on_the_path(package))
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), machine.keep_freed_memory)
            workers.append(stack.enter_context(worker))
            imported = worker.submit(_package)
            if device.name == "cuda":
                with stopwatch(f"compiling {package}"):
                    trials = warm.survivors(device.name, _call_once, trials, report)
            if imported.result() != copy:
                raise RuntimeError(f"a worker imported {imported.result()}, and not {package}")
        say(f"\n{device.name + ': microseconds, where they differ':52}{'this':>10}{'other':>10}{'ratio':>7}")
        for trial in trials:
            with report.attempt(f"{device.name} {trial.label}"):
                ratios[trial.section] |= _ratios(device, trial, workers)
    for section, each in ratios.items():
        if each:
            worst = max(each, key=each.__getitem__)
            measured = f"mean {statistics.geometric_mean(each.values()):.3f} of {len(each)}"
            measured += f", worst {each[worst]:.2f} ({worst})"
            report.add(f"{device.name} {section}", measured)


if __name__ == "__main__":
    flags = command.parser("benchmarks.compare", __doc__, {"--sections": _SECTIONS})
    flags.add_argument("other", type=Path, help="the folder that holds the other numcol package")
    flags.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="those with this in their name"
    )
    sys.exit(command.run(flags, _measure))
