"""Other orders, pad modes and reductions, each over the plain case, in float32."""

from dataclasses import replace
from typing import Any

from benchmarks.cases import OPERATIONS, Case
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from benchmarks.timing import Call
from benchmarks.workload import Workload

CASES = ("resnet3x3", "stem7x7", "late7x7")

# scikit-learn's "L *K C" and NumPy's "*L *K" gain the letters that a batch of images needs.
ORDERS = ("N (C K) L", "N L (K C)", "(C K) (N L)", "G (N L) (K C)", "(N L) *K C", "N C *L *K", "N *L C *K")
_SHARED: dict[str, dict[str, Any]] = {order: {"order": order} for order in ORDERS} | {
    mode: {"pad_mode": mode} for mode in ("edge", "reflect", "symmetric", "wrap")
}
REDUCTIONS: dict[str, dict[str, Any]] = {name: {"reduce": name} for name in ("mean", "max", "min")} | {
    "hann mean": {"reduce": "mean", "weights": "hann"}
}
_VARIANTS = {"im2col": _SHARED, "col2im": _SHARED | REDUCTIONS}


def _ratios(device: Device, case: Case, operation: str, report: Report) -> dict[str, float]:
    plain = Workload(device, case, operation)
    calls: dict[str, Call] = {"plain": plain.into_out()}
    for name, options in _VARIANTS[operation].items():
        with report.attempt(f"{device.name} {operation} {case.label} {name}"):
            calls[name] = plain.varied(replace(case, **options)).into_out()
    times = device.time(calls, {})
    return {name: time / times["plain"] for name, time in times.items()}


def run(device: Device, cases: list[Case], report: Report) -> None:
    cases = [case for case in cases if case.name in CASES]
    if not cases:
        return
    for operation in OPERATIONS:
        ratios: dict[Case, dict[str, float]] = {case: {} for case in cases}
        for case in cases:
            with report.attempt(f"{device.name} {operation} {case.label} variants"):
                device.release()
                ratios[case] = _ratios(device, case, operation, report)
        say(f"\n{device.name} {operation}: time over the plain case")
        say(f"{'':14}" + "".join(f"{case.name:>10}" for case in cases))
        say(f"{'':14}" + "".join(f"{case.layout:>10}" for case in cases) + f"{'worst':>10}")
        worst_of_kind: dict[str, tuple[float, str]] = {}
        for name, options in _VARIANTS[operation].items():
            row = [(ratios[case][name], f"{name}, {case.label}") for case in cases if name in ratios[case]]
            cells = "".join(cell(ratios[case].get(name), 10) for case in cases)
            say(f"{name:14}{cells}{cell(max(row)[0] if row else None, 10)}")
            if row:
                kind = next(iter(options))
                worst_of_kind[kind] = max(*row, worst_of_kind.get(kind, row[0]))
        for kind, (worst, where) in worst_of_kind.items():
            report.add(f"{device.name} {operation} other {kind}/plain", f"worst {worst:.2f} ({where})")
