"""Gives the two numcols their turns, and prints the ratios."""

import argparse
import contextlib
import functools
import multiprocessing
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import machine, warm
from benchmarks.compare import startup, trials
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say, stopwatch

_NOISE = {"cpu": 1.15, "cuda": 1.05}
_ALWAYS_SHOWN = ("host", *startup.SECTIONS)  # the others have hundreds of cases, and show those that differ

Times = dict[str, float]


@contextlib.contextmanager
def _first_on_the_path(folder: Path) -> Iterator[None]:
    """For the processes that start meanwhile."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _least_times(sides: list[Callable[[], Times]], noise: float, most_turns: int) -> list[Times]:
    """This checkout's and the other's. The turns end once nothing seems slower."""
    turns = []
    for _ in range(most_turns):
        turns.append([side() for side in sides])
        new, old = (
            {name: min(t[name] for t in side) for name in side[0]} for side in zip(*turns, strict=True)
        )
        if all(new[name] <= noise * old[name] for name in new):
            break
    return [new, old]


def _in_worker(worker: ProcessPoolExecutor, device: str, trial: trials.Trial) -> Times:
    return worker.submit(trials.seconds, device, trial).result()


def _summary(ratios: dict[str, float], noise: float) -> str:
    worst, slower = max(ratios, key=ratios.__getitem__), sum(ratio > noise for ratio in ratios.values())
    mean = statistics.geometric_mean(ratios.values())
    return f"mean {mean:.3f} of {len(ratios)}, {slower} over {noise}, worst {ratios[worst]:.2f} ({worst})"


def run(device: Device, options: argparse.Namespace, report: Report) -> None:
    def wanted(section: str, label: str) -> bool:
        return section in options.sections and any(text in label for text in options.only)

    chosen = [
        trial for trial in trials.every(device.name, options.shrink) if wanted(trial.section, trial.label)
    ]
    noise = _NOISE[device.name]
    ratios: dict[str, dict[str, float]] = {section: {} for section in options.sections}
    with contextlib.ExitStack() as stack:
        folders, workers = [], []
        for package in trials.package(), options.other / "numcol":
            # A copy leaves its checkout's benchmarks behind.
            folders.append(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            copy = shutil.copytree(package, folders[-1] / "numcol")
            worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), machine.keep_freed_memory)
            workers.append(stack.enter_context(worker))
            with _first_on_the_path(folders[-1]):
                imported = worker.submit(trials.package)
                if device.name == "cuda" and chosen:
                    with stopwatch(f"compiling {package}"):
                        chosen = warm.survivors(device.name, trials.call_once, chosen, report)
            if imported.result() != copy:
                raise RuntimeError(f"a worker imported {imported.result()}, and not {package}")

        rivals = [
            (
                trial.section,
                trial.label,
                [functools.partial(_in_worker, w, device.name, trial) for w in workers],
            )
            for trial in chosen
        ] + [
            (section, label, [functools.partial(measure, device.name, folder) for folder in folders])
            for section, label, measure in startup.TRIALS
            if wanted(section, label)
        ]
        say(f"\n{device.name + ': microseconds':56}{'this':>12}{'other':>12}{'ratio':>7}")
        for section, label, sides in rivals:
            with report.attempt(f"{device.name} {label}"):
                new, old = _least_times(sides, noise, options.turns)
                for name in new:
                    ratio = ratios[section][f"{label} {name}"] = new[name] / old[name]
                    if section in _ALWAYS_SHOWN or not 1 / noise <= ratio <= noise:
                        times = cell(new[name] * 1e6, 12, 1) + cell(old[name] * 1e6, 12, 1)
                        say(f"{label + ' ' + name:56}{times}{cell(ratio, 7)}")
    for section, each in ratios.items():
        if each:
            report.add(f"{device.name} {section}", _summary(each, noise))
