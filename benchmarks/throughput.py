"""The main section: every case beside the floor and the peers."""

import statistics
from typing import NamedTuple

from benchmarks.cases import OPERATIONS, Case
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from benchmarks.workload import Workload


class Comparison(NamedTuple):
    """The time of `top` over that of `bottom`."""

    top: str
    bottom: str

    @property
    def name(self) -> str:
        return f"{self.top}/{self.bottom}"

    @property
    def lower_is_better(self) -> bool:
        return self.bottom == "floor"

    def ratio(self, times: dict[str, float]) -> float | None:
        return times[self.top] / times[self.bottom] if self.top in times else None


_COMPARISONS = {
    "cpu": [
        Comparison("best", "fresh"),
        Comparison("out", "floor"),
        Comparison("unfold", "fresh"),
        Comparison("NumPy", "fresh"),
    ],
    "cuda": [
        Comparison("best", "out"),
        Comparison("out", "floor"),
        Comparison("unfold", "out"),
        Comparison("CuPy", "out"),
    ],
}
_TIMES = {"cpu": ("floor", "out", "fresh"), "cuda": ("floor", "out")}


class Result(NamedTuple):
    case: Case
    dtype: str
    operation: str
    times: dict[str, float]


def _measure(work: Workload, rivals: str) -> dict[str, float]:
    ours = {"out": work.into_out()}
    if "fresh" in _TIMES[work.device.name]:
        ours["fresh"] = work.fresh()
    peers = {} if rivals == "none" else work.peers(compiled=rivals == "compiled")
    copies = work.floors()
    times = work.device.time(copies | ours, peers)
    if peers:
        times["best"] = min(times[name] for name in peers)
    return times | {"floor": min(times[name] for name in copies)}


def _cells(device: Device, times: dict[str, float]) -> str:
    cells = [cell(times[name] * 1e6, 7, 0) for name in _TIMES[device.name]]
    for comparison in _COMPARISONS[device.name]:
        cells.append(cell(comparison.ratio(times), 7, 2 if comparison.lower_is_better else 1))
    return "".join(cells)


def _mean_and_worst(comparison: Comparison, results: list[Result]) -> tuple[float, float, str] | None:
    ratios = [
        (ratio, f"{result.case.label} {result.dtype}")
        for result in results
        if (ratio := comparison.ratio(result.times)) is not None
    ]
    if not ratios:
        return None
    worst = (max if comparison.lower_is_better else min)(ratios)
    return statistics.geometric_mean(ratio for ratio, _ in ratios), *worst


def _summarise(device: Device, results: list[Result], dtypes: list[str]) -> None:
    say(f"\n{device.name}: geometric mean, and worst case")
    for comparison in _COMPARISONS[device.name]:
        for operation in OPERATIONS:
            for dtype in dtypes if len(dtypes) == 1 else [*dtypes, "all"]:
                chosen = [r for r in results if r.operation == operation and dtype in (r.dtype, "all")]
                if (figures := _mean_and_worst(comparison, chosen)) is None:
                    continue
                mean, worst, where = figures
                say(f"{comparison.name:14}{operation} {dtype:8}{cell(mean, 7)}{cell(worst, 7)}  {where}")


def run(device: Device, cases: list[Case], dtypes: list[str], rivals: str, report: Report) -> None:
    comparisons = _COMPARISONS[device.name]
    titles = [*_TIMES[device.name], "best", "/floor", "unfold", device.array_peer]
    heading = "".join(f"{title:>7}" for title in titles)
    say(f"\n{device.name}: microseconds, then the ratios {', '.join(each.name for each in comparisons)}")
    say(f"{'':16}" + " |".join(f"{operation:^{len(heading)}}" for operation in OPERATIONS))
    results = []
    for dtype in dtypes:
        say(f"{dtype:16}{heading} |{heading}")
        for case in cases:
            halves = []
            for operation in OPERATIONS[:1] if dtype == "uint8" else OPERATIONS:
                halves.append(f"{'failed':>{len(heading)}}")
                with report.attempt(f"{device.name} {operation} {case.label} {dtype}"):
                    device.release()
                    times = _measure(Workload(device, case, operation, dtype), rivals)
                    results.append(Result(case, dtype, operation, times))
                    halves[-1] = _cells(device, times)
            say(f"{case.label:16}" + " |".join(halves))
    _summarise(device, results, dtypes)
