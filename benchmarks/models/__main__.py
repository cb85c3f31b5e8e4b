"""Checks and times whole models by the clock: float16 on the GPU, float32 on the CPU.

A speed is a peer's time over that of `torch.compile(backend="numcol")`. Eager has the channels last, or first
where that is faster, and `cudnn.benchmark`. Inductor has freezing, and at batch 1 on a GPU, CUDA graphs.

Each case has a process of its own. With --jobs, so many are compiled side by side, and then timed one by one.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import command
from benchmarks.devices import Device
from benchmarks.models import compiling, inference, training, zoo
from benchmarks.models.case import Case, times_of
from benchmarks.report import Report, cell, say

_BATCHES = {"cpu": {"single": 1, "many": 32}, "cuda": {"single": 1, "many": 128}}
_TRAINING_BATCHES = {"cpu": {"many": 8}, "cuda": {"single": 32, "many": 128}}
_LISTS = {
    "--sections": ("inference", "training", "compiling"),
    "--models": tuple(zoo.MODELS),
    "--batches": ("single", "many"),
    "--peers": inference.PEERS,
}
_COLUMNS = "numcol", "fastmath", "modules", *inference.PEERS


def _speeds(times: dict[str, float]) -> dict[str, float]:
    speeds = {peer: times[peer] / times["numcol"] for peer in inference.PEERS if peer in times}
    return speeds | {"the best": min(speeds.values())}


def _run(cases: list[Case], device: str, options: argparse.Namespace, report: Report) -> dict[Case, Any]:
    found, context = {}, multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = device, options.peers, manager.Lock(), manager.Barrier(len(cases))
        for case, future in [(case, pool.submit(times_of, case, *shared)) for case in cases]:
            label = f"{case.section} {case.model} batch {case.batch}"
            with report.attempt(f"{device} {label}"):
                found[case] = _speeds(times := future.result())
                cells = [cell(times[way] * 1e3 if way in times else None, 10) for way in _COLUMNS]
                say(f"{label:36}{''.join(cells)}{cell(found[case]['the best'], 7)}")
    return found


def _summarise(found: dict[Case, Any], device: str, report: Report) -> None:
    for section, batch in dict.fromkeys((case.section, case.batch) for case in found):
        rows = [speeds for case, speeds in found.items() if (case.section, case.batch) == (section, batch)]
        columns = {peer: [row[peer] for row in rows] for peer in rows[0]}
        words = (
            f"{peer} {statistics.geometric_mean(each):.2f} (worst {min(each):.2f})"
            for peer, each in columns.items()
        )
        report.add(f"{device} {section} batch {batch}, mean of {len(rows)}", f"over {'; '.join(words)}")


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    def batches(table: dict[str, dict[str, int]]) -> list[int]:
        sizes = table[device.name]
        return [max(1, sizes[name] // options.shrink) for name in options.batches if name in sizes]

    cases = [Case("inference", model, batch) for batch in batches(_BATCHES) for model in options.models]
    cases += [Case("training", training.NAME, batch) for batch in batches(_TRAINING_BATCHES)]
    cases, found = [case for case in cases if case.section in options.sections], {}
    say(f"\n{device.name + ': milliseconds, then speed':36}{''.join(f'{way:>10}' for way in _COLUMNS)}")
    for start in range(0, len(cases), options.jobs):
        found |= _run(cases[start : start + options.jobs], device.name, options, report)
    _summarise(found, device.name, report)
    if "compiling" in options.sections:
        with report.attempt(f"{device.name} compiling"):
            backends = ["numcol", *["inductor"] * ("Inductor" in options.peers)]
            compiling.run(
                device.name, batches(_BATCHES)[-1 if device.name == "cuda" else 0], backends, report
            )


if __name__ == "__main__":
    flags = command.parser("benchmarks.models", __doc__, _LISTS)
    flags.add_argument("--jobs", type=int, default=1, metavar="N", help="cases to compile side by side")
    sys.exit(command.run(flags, _measure))
