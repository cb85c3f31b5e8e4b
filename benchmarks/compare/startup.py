"""What a new process pays: the import, and first calls. `folder` holds the numcol package to measure."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import new_process

_IMPORTS = 5


def _import(device: str, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        runs = [
            new_process.figures_of("benchmarks.imports", device, "", cache, folder) for _ in range(_IMPORTS)
        ]
    return {name: min(run[name] for run in runs) for name in runs[0]}


def _cold_then_cached(module: str, device: str, folder: Path) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as cache:
        return {
            state: new_process.figures_of(module, device, state, cache, folder)
            for state in ("cold", "cached")
        }


def _columns(device: str, folder: Path) -> dict[str, float]:
    return {
        f"{state}, {step}, {operation}": seconds
        for state, steps in _cold_then_cached("benchmarks.first_calls", device, folder).items()
        for step, operations in steps.items()
        for operation, (seconds, _) in operations.items()
    }


def _conv(device: str, folder: Path) -> dict[str, float]:
    states = _cold_then_cached("benchmarks.conv.first_calls", device, folder)
    times = {
        f"{state}, {step}": seconds
        for state, figures in states.items()
        for step, (seconds, _) in figures["steps"].items()
    }
    return times | {"new sizes, together": sum(seconds for seconds, _ in states["cold"]["new sizes"])}


# Section, label, and what gives the seconds of each step.
TRIALS: list[tuple[str, str, Callable[[str, Path], dict[str, float]]]] = [
    ("import", "import", _import),
    ("first-calls", "first columns", _columns),
    ("first-calls", "first conv", _conv),
]
SECTIONS = ("import", "first-calls")
