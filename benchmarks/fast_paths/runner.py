"""Checks and measures each case of each path, with the path on and off."""

import argparse
import contextlib
import functools
import importlib
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import warm
from benchmarks.devices import Device
from benchmarks.fast_paths.cases import Case, FastPath
from benchmarks.report import Report, cell, say, stopwatch
from benchmarks.timing import Call
from numcol.runtime import dispatch

# Of the largest output. Other dtypes must agree exactly.
_TOLERANCE = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_TOLERANCE |= {"complex128": _TOLERANCE["float64"], "complex64": _TOLERANCE["float32"]}
_LruCache = type(functools.cache(len))


class _Trial(NamedTuple):
    """Names one case of one path, for another process."""

    part: str
    path: str
    position: int
    label: str


def paths_of(part: str) -> dict[str, FastPath]:
    return {path.name: path for path in importlib.import_module(f"benchmarks.fast_paths.{part}").PATHS}


def _forget_plans() -> None:
    """numcol keeps its plans in bounded caches, and its compiled kernels in unbounded ones."""
    dispatch.forget_plans()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "numcol":
            for value in list(vars(module).values()):
                if type(value) is _LruCache and value.cache_info().maxsize is not None:
                    value.cache_clear()


@contextlib.contextmanager
def _ready(device: Device, path: FastPath, case: Case, on: bool) -> Iterator[Call]:
    """A call that has no plan yet. It is valid only in the block: it looks its plan up as it runs."""
    _forget_plans()
    with contextlib.nullcontext() if on else path.off():
        torch.manual_seed(0)
        call = case.make(device)
        for _ in range(case.measure.warm_calls):
            call()
        yield call


def _copy(result: Any) -> tuple[torch.Tensor, str]:
    """A result as a tensor of its own, and the name of its dtype."""
    dtype = str(result.dtype).removeprefix("torch.")
    if isinstance(result, np.ndarray) and dtype == "bfloat16":  # which PyTorch does not take from NumPy
        result = result.astype(np.float32)
    return torch.as_tensor(result).clone(), dtype


def _check(device: Device, path: FastPath, case: Case) -> None:
    results = []
    for on in True, False:
        with _ready(device, path, case, on) as call:
            results.append(_copy(call()))
    (with_path, dtype), (without, _) = results
    if not torch.equal(with_path, without):
        tolerance = _TOLERANCE.get(dtype, 0) if case.tolerance is None else case.tolerance
        largest = float(without.abs().nan_to_num(0, 0).max()) if tolerance else 0
        torch.testing.assert_close(with_path, without, rtol=0, atol=tolerance * largest, equal_nan=True)


def _check_trial(device: Device, trial: _Trial) -> None:
    path = paths_of(trial.part)[trial.path]
    _check(device, path, path.cases[trial.position])


def _gain(device: Device, path: FastPath, case: Case, rounds: int) -> float:
    best = {True: math.inf, False: math.inf}
    for _ in range(rounds):
        for on in best:
            with _ready(device, path, case, on) as call:
                best[on] = min(best[on], case.measure.take(device, call))
    gain = best[False] / best[True] if best[True] else math.inf if best[False] else 1.0
    figures = cell(best[True], 11, 1) + cell(best[False], 11, 1) + cell(gain, 8)
    say(f"  {case.label:64}{figures}  {case.measure.unit}")
    return gain


def run(options: argparse.Namespace, device: Device, report: Report) -> None:
    paths, trials = paths_of(options.part), []
    for name, path in paths.items():
        if any(text in name for text in options.only):
            if reason := path.why_not():
                say(f"{name} cannot be measured: {reason}")
            else:
                trials += [
                    _Trial(options.part, name, position, f"{name}: {case.label}")
                    for position, case in enumerate(path.cases)
                ]
    if options.parallel and trials:
        with stopwatch("compiling"):
            trials = warm.survivors(device.name, _check_trial, trials, report)
    say(f"\n{'':66}{'on':>11}{'off':>11}{'gain':>8}")
    gains: dict[str, list[tuple[float, str]]] = {}
    for trial in trials:
        if trial.path not in gains:
            say(trial.path)
        path, each = paths[trial.path], gains.setdefault(trial.path, [])
        case = path.cases[trial.position]
        with report.attempt(f"{device.name} {trial.label}"):
            device.release()
            _check(device, path, case)
            if options.rounds:
                each.append((_gain(device, path, case, options.rounds), case.label))
    if any(gains.values()):
        say("\nThe best gain of each path")
        for name, each in gains.items():
            gain, label = max(each, default=(None, ""))
            say(f"{name:40}{cell(gain, 8)}  {label}")
