"""A table for each section, and the summaries of speed and memory."""

import collections
import itertools
import statistics

from benchmarks.conv.measure import Figures, measure
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say, stopwatch

_CALLS = ("plain", "Conv")
_RATES = {"cpu": ("GFLOP/s", 1e9), "cuda": ("TFLOP/s", 1e12)}


def _heading(device: Device, section: Section) -> str:
    times = f"{'plain us':>9}{'Conv us':>9}{'peer us':>9}{'':7}"
    rest = f"{_RATES[device.name][0]:>8}{'plain':>7}{'Conv':>7}{'memory':>7}{'error':>7}"
    return f"{f'{device.name} {section.name}':20}{times}{rest}"


def _row(device: Device, job: Job, figures: Figures) -> str:
    times = [*map(figures.seconds.get, _CALLS), figures.peer_seconds]
    rate = job.layer.operations / figures.seconds[job.section.headline] / _RATES[device.name][1]
    cells = [cell(time and time * 1e6, 9, 1) for time in times]
    cells += [f" {figures.peer:6}", cell(rate, 8, 0), *(cell(figures.speed(call), 7) for call in _CALLS)]
    return f"{job.layer.name:20}{''.join(cells)}{cell(figures.memory, 7)} {figures.error:6.0e}"


def _speeds(results: dict[Job, Figures], call: str) -> dict[Job, float]:
    return {job: speed for job, figures in results.items() if (speed := figures.speed(call)) is not None}


def _over_each_way(section: Section, results: dict[Job, Figures]) -> str:
    speeds = collections.defaultdict(list)
    for figures in results.values():
        for way, seconds in figures.ways.items():
            speeds[way].append(seconds / figures.seconds[section.headline])
    means = (f"{way} {statistics.geometric_mean(each):.2f} of {len(each)}" for way, each in speeds.items())
    return f"over each way alone: {', '.join(means)}"


def _summarise_speed(device: Device, section: Section, results: dict[Job, Figures], report: Report) -> None:
    speeds = _speeds(results, section.headline)
    mean, worst = statistics.geometric_mean(speeds.values()), min(speeds, key=speeds.__getitem__)
    measured = f"over the best peer, mean {mean:.2f} of {len(speeds)}"
    measured += f", worst {speeds[worst]:.2f} ({worst.layer.name})"
    for call in _CALLS:
        if call != section.headline and (others := _speeds(results, call)):
            measured += f"; {call} {statistics.geometric_mean(others.values()):.2f}"
    ungrouped = [speed for job, speed in speeds.items() if job.layer.groups == 1]
    if section.fastmath and ungrouped:  # Winograd's algorithm gains little on a narrow group
        measured += f"; ungrouped {statistics.geometric_mean(ungrouped):.2f}"
    say(f"{measured}\n{_over_each_way(section, results)}")
    report.add(f"{device.name} {section.name}, {section.headline}", measured)


def run(device: Device, jobs: list[Job], report: Report) -> None:
    everything: dict[Job, Figures] = {}
    for section, its_jobs in itertools.groupby(jobs, lambda job: job.section):
        say(f"\n{_heading(device, section)}")
        results = {}
        with stopwatch(f"{device.name} {section.name}"):
            for job in its_jobs:
                with report.attempt(f"{device.name} {job.label}"):
                    device.release()
                    results[job] = measure(device, job)
                    say(_row(device, job, results[job]))
            if results:
                _summarise_speed(device, section, results, report)
        everything |= results
    if everything:
        worst = max(everything, key=lambda job: everything[job].memory)
        measured = f"worst {everything[worst].memory:.2f} ({worst.label})"
        report.add(f"{device.name} extra memory over the inputs", measured)
