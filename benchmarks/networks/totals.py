"""A network's table of layers, and its sums."""

import math
from typing import NamedTuple

from benchmarks.conv.layers import Layer
from benchmarks.conv.measure import measure
from benchmarks.conv.peers import CUDNN_FUSED, EAGER, ONNX_RUNTIME
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say

_OURS = ("Conv", "plain")
_PEERS = ("PyTorch", "cuDNN", "eager", "ONNX")
Times = dict[str, float]


class Run(NamedTuple):
    section: Section
    network: str
    batch: int
    layers: dict[Layer, int]

    @property
    def label(self) -> str:
        return f"{self.network} batch {self.batch} {self.section.name}"


def _times(device: Device, job: Job) -> Times:
    device.release()
    figures = measure(device, job)
    ways = dict(figures.ways)
    times = figures.seconds | {"eager": min(ways[way] for way in EAGER)}
    if device.name == "cuda":
        times["cuDNN"] = min(times["eager"], ways.get(CUDNN_FUSED, math.inf))
    else:
        times["ONNX"] = ways.pop(ONNX_RUNTIME)
    return times | {"PyTorch": min(ways.values())}


def _speed(times: Times, call: str = "Conv") -> float:
    return min(times[peer] for peer in _PEERS if peer in times) / times[call]


def _row(name: str, times: Times) -> str:
    cells = [cell(times[who] * 1e6 if who in times else None, 10, 1) for who in _OURS + _PEERS]
    return f"{name:28}{''.join(cells)}{''.join(cell(_speed(times, call), 7) for call in _OURS)}"


def _sum(rows: list[Times], counts: list[int]) -> Times:
    return {who: sum(row[who] * count for row, count in zip(rows, counts, strict=True)) for who in rows[0]}


def run(device: Device, chosen: Run, report: Report) -> None:
    titles = "".join(f"{who:>10}" for who in _OURS + _PEERS) + "".join(f"{who:>7}" for who in _OURS)
    say(f"\n{device.name} {chosen.label}: microseconds, then speeds\n{'':28}{titles}")
    rows = []
    for layer, count in chosen.layers.items():
        with report.attempt(f"{device.name} {chosen.label} {layer.name}"):
            rows.append(_times(device, Job(chosen.section, layer)))
            say(_row(f"{count} x {layer.name}", rows[-1]))
    if not rows or len(rows) < len(chosen.layers):  # a sum without a layer would mislead
        return
    whole, distinct = _sum(rows, list(chosen.layers.values())), _sum(rows, [1] * len(rows))
    say(f"{_row('the network', whole)}\n{_row('each layer once', distinct)}")
    worst = min(map(_speed, rows))
    measured = f"{_speed(whole):.2f} over the best peer; each layer once {_speed(distinct):.2f}"
    measured += f"; worst layer {worst:.2f}; plain {_speed(whole, 'plain'):.2f}"
    measured += "".join(f"; over {who} {whole[who] / whole['Conv']:.2f}" for who in _PEERS if who in whole)
    report.add(f"{device.name} {chosen.label}", measured)
