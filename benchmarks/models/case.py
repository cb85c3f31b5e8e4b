"""One model at one batch size, prepared and timed in a process of its own."""

import math
import time
from typing import Any, NamedTuple

import torch

from benchmarks import machine
from benchmarks.models import inference, training
from benchmarks.timing import Call

_ROUNDS, _BURST = 3, 0.15  # seconds
_POOL_SPIN = 0.1  # ONNX Runtime's threads spin longest


class Case(NamedTuple):
    section: str
    model: str
    batch: int


def _seconds(call: Call, device: str) -> float:
    """The least. On a GPU, each is the mean of ten calls, with the wait for the last."""
    wait, times, until = (
        torch.cuda.synchronize if device == "cuda" else float,
        [],
        time.perf_counter() + _BURST,
    )
    while time.perf_counter() < until:
        wait()
        start, calls = time.perf_counter(), 10 if device == "cuda" else 1
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return min(times)


def times_of(case: Case, device: str, peers: list[str], alone: Any, ready: Any) -> dict[str, float]:
    machine.keep_freed_memory()
    with torch.set_grad_enabled(case.section == "training"):
        try:
            if case.section == "training":
                calls = training.ways(case.batch, device, alone)
            else:
                calls = inference.ways(case.model, case.batch, device, peers, alone)
        finally:
            ready.wait()
        times: dict[str, float] = {}
        with alone:
            for way in [*calls] * _ROUNDS:
                time.sleep(_POOL_SPIN * (device == "cpu"))
                column = way.partition(",")[0]
                times[column] = min(times.get(column, math.inf), _seconds(calls[way], device))
    return times
