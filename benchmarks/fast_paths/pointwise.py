"""The fast paths of what lies between a network's convolutions, on both devices."""

from typing import Any
from unittest import mock

from benchmarks.devices import Device
from benchmarks.fast_paths import Case, FastPath
from benchmarks.pointwise import job_on
from benchmarks.timing import Call
from numcol.cpu import backend
from numcol.cpu.pointwise import vectors as cpu_vectors
from numcol.cuda import paths
from numcol.cuda.pointwise import vectors
from numcol.ops.normalize import operation, steps


def _case(name: str, batch: int) -> Case:
    def make(device: Device) -> Call:
        job, out = job_on(device, name, batch)
        return job.ours(device, out)

    return Case(f"{name}, batch {batch}", make)


def _with(name: str, module: Any, constant: str, value: Any, *cases: Case) -> FastPath:
    return FastPath(f"pointwise: {name}", lambda: mock.patch.object(module, constant, value), cases)


def _shared(table: dict[str, Any], batch: int) -> list[FastPath]:
    def without(name: str, case: str) -> FastPath:
        return FastPath(
            f"pointwise: {name}", lambda: mock.patch.dict(table, {name: []}), [_case(case, batch)]
        )

    return [
        without("pointwise", "squeeze-excite"),
        without("mean", "mean of 196 x 480"),
        without("normalize", "layer norm of 384"),
        _with("rows in one pass", operation, "_LONGEST_ROW", 0, _case("layer norm of 96", batch)),
    ]


ON_CPU = [
    *_shared(backend.PATHS, 32),
    _with("statistics by channel", steps, "_LEAST_RUN", 0, _case("group norm of 4096 x 32 x 2", 32)),
    _with("short loops unrolled", cpu_vectors, "_MOST_MEMBERS", 0, _case("3 channels to last", 32)),
    _with("short runs to transpose", cpu_vectors, "_CROSSING_RUN", 4096, _case("256 channels to first", 32)),
]
ON_GPU = [
    *_shared(paths.PATHS, 128),
    _with("transposed tiles", vectors, "_transposing", lambda _: None, _case("256 channels to first", 128)),
    _with("repeats", vectors, "_RESIDENT", 2**30, _case("upsampling", 128)),
    _with("small calls without repeats", vectors, "_RESIDENT", 0, _case("GELU", 1)),
]
