"""Times ``fold(unfold(x))``, forward and backward, beside PyTorch's, on the channels-first column cases.

A signal is an image of height 1 to PyTorch, which has no 3-D case. On the GPU the speed is that of CUDA-graph
replays, which spare PyTorch a launch for each image; "eager" is the speed with the host's time.
"""

import argparse
import functools
import statistics
import sys
from typing import Any

import torch

from benchmarks import cases, command, timing
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from numcol.compat import torch as ours


def _round_trip(module: Any, case: cases.Case, image: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    sizes = (case.kernel, 1), (case.dilation, 1), (case.padding, 0), (case.stride, 1)
    window = [(value if case.rank == 2 else neutral, value) for value, neutral in sizes]
    result = module.fold(module.unfold(image, *window), image.shape[2:], *window)
    return torch.autograd.grad(result, image, grad)[0]


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    say(f"\n{device.name + ' float32':14}{'numcol us':>12}{'PyTorch us':>12}{'speed':>8}{'eager':>8}")
    speeds, eager = {}, {}
    for case in cases.select(device.name, options.cases, ["first"], options.shrink):
        if case.rank > 2:
            continue
        with report.attempt(case.name):
            shape = case.batch, case.channels, *(1, *case.size)[-2:]
            image, grad = (torch.randn(shape, device=device.name) for _ in range(2))
            mine, theirs = (
                functools.partial(_round_trip, module, case, image.requires_grad_(), grad)
                for module in (ours, torch.nn.functional)
            )
            peer = timing.Peer(
                theirs, functools.partial(torch.testing.assert_close, mine(), atol=1e-3, rtol=1e-4)
            )
            if device.name == "cuda":
                eager[case.name] = timing.event_time(theirs) / timing.event_time(mine)
                times = [timing.graph_time(call) for call in (mine, theirs)]
            else:
                times = list(timing.race({"numcol": mine}, {"PyTorch": peer}).values())
            speeds[case.name] = times[1] / times[0]
            say(
                f"{case.name:14}"
                + "".join(cell(1e6 * time, 12, 0) for time in times)
                + cell(speeds[case.name], 8)
                + cell(eager.get(case.name), 8)
            )
    mean = statistics.geometric_mean(speeds.values())
    measured = f"mean {mean:.2f} of {len(speeds)}, worst {min(speeds.values()):.2f}"
    if eager:
        measured += (
            f"; eager {statistics.geometric_mean(eager.values()):.2f}, worst {min(eager.values()):.2f}"
        )
    report.add(f"{device.name} fold(unfold(x)) with its gradient", measured)


if __name__ == "__main__":
    sys.exit(command.run(command.parser("benchmarks.autograd", __doc__, {"--cases": cases.NAMES}), _measure))
