"""The calls that each numcol's worker process times."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numcol
from benchmarks import cases, timing
from benchmarks.compare import tiny
from benchmarks.conv import inputs, layers, ours, sections
from benchmarks.devices import DEVICES, Device
from benchmarks.networks import layers as networks
from benchmarks.workload import Workload

SECTIONS = ("conv", "networks", "columns", "host")


class Columns(NamedTuple):
    case: cases.Case
    operation: str
    dtype: str


class Trial(NamedTuple):
    section: str
    label: str
    job: sections.Job | Columns | str  # a string is one of `tiny.KINDS`

    def calls(self, device: Device) -> dict[str, timing.Call]:
        if isinstance(self.job, str):
            return tiny.KINDS[self.job](device)
        if isinstance(self.job, sections.Job):
            return ours.calls(device, self.job, inputs.draw(device.name, self.job))
        work = Workload(device, *self.job)
        return {"out": work.bind(out=device.for_numcol(work.out))}


def every(device: str, shrink: int) -> Iterator[Trial]:
    for job in sections.jobs(device, list(sections.NAMES), layers.select(device, list(layers.NAMES), shrink)):
        yield Trial("conv", job.label, job)
    relu = sections.Section("relu", "float16" if device == "cuda" else "float32", operation="relu")
    for name in networks.NAMES:
        for batch in dict.fromkeys(max(1, batch // shrink) for batch in networks.BATCHES[device].values()):
            for layer in networks.counted(name, batch):
                yield Trial("networks", f"{name} batch {batch} {layer.name}", sections.Job(relu, layer))
    for operation in cases.OPERATIONS:
        for case in cases.select(device, list(cases.NAMES), ["first", "last"], shrink):
            for dtype in "float32", "float16":
                yield Trial("columns", f"{operation} {case.label} {dtype}", Columns(case, operation, dtype))
    for kind in tiny.KINDS:
        yield Trial("host", f"tiny {kind}", kind)


def call_once(device: Device, trial: Trial) -> None:
    for call in trial.calls(device).values():
        call()


def seconds(device_name: str, trial: Trial) -> dict[str, float]:
    device = DEVICES[device_name]()
    device.release()
    calls = trial.calls(device)
    for call in calls.values():
        call()
    if trial.section == "host":
        return timing.host_times(calls, device.synchronize, repeats=50, rounds=10)
    return device.time_evenly(calls)


def package() -> Path:
    return Path(numcol.__file__).parent
