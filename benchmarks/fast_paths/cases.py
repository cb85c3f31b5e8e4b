"""A fast path, and the calls on which it should gain."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks import cases
from benchmarks.conv import inputs, layers, ours
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.fast_paths.measures import TIME, Measure
from benchmarks.timing import Call
from benchmarks.workload import Workload


class Case(NamedTuple):
    label: str
    make: Callable[[Device], Call]  # a new call on the same values each time; the call returns its result
    measure: Measure = TIME
    tolerance: float | None = None  # of the largest output; by default, by the result's dtype


class FastPath(NamedTuple):
    """`off` must change what a planner chooses. Compiled kernels are cached, and would not see a patch."""

    name: str
    off: Callable[[], AbstractContextManager[object]]
    cases: Sequence[Case]
    why_not: Callable[[], str | None] = lambda: None  # what this machine lacks, such as "no AMX"


def columns(
    operation: str, case: str | cases.Case, dtype: str = "float32", measure: Measure = TIME, **changes: Any
) -> Case:
    """im2col or col2im into `out`. A name means that case of `benchmarks.columns`, with `changes`."""

    def make(device: Device) -> Call:
        chosen = cases.select(device.name, [case], ["first"], 1)[0] if isinstance(case, str) else case
        work = Workload(device, replace(chosen, **changes), operation, dtype)
        return work.bind(out=device.for_numcol(work.out.fill_(127)))  # shows what is left unwritten

    return Case(_label(operation, getattr(case, "name", case), dtype, **changes), make, measure)


def convolution(
    layer: str | layers.Layer,
    dtype: str = "float32",
    call: str = "plain",
    measure: Measure = TIME,
    **section: Any,
) -> Case:
    """A name means that layer of `benchmarks.conv`. `call` is "plain" or "Conv"; `section` has its fields."""

    def make(device: Device) -> Call:
        chosen = layers.select(device.name, [layer], 1)[0] if isinstance(layer, str) else layer
        job = Job(Section("", dtype, **section), chosen)
        return ours.calls(device, job, inputs.draw(device.name, job))[call]

    label = _label("conv" if call == "plain" else call, getattr(layer, "name", layer), dtype, **section)
    return Case(label, make, measure, 2e-2 if section.get("compute_dtype") else None)


def _label(*words: str, **options: Any) -> str:
    return " ".join(
        [*words, *(name if value is True else f"{name}={value}" for name, value in options.items())]
    )
