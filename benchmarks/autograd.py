"""Times numcol.compat.torch beside PyTorch, forward and backward.

columns  fold(unfold(x)) on the channels-first column cases. A signal is an image of height 1 to PyTorch,
         which has no 3-D case. On the GPU the speed is that of CUDA-graph replays, which spare PyTorch a
         launch for each image; "eager" is the speed with the host's time
host     the modules on one 8x8 image, where the time is the host's: float16 with 64 channels on the GPU, and
         float32 with 4 on the CPU
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import cases, command, timing
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from numcol.compat import torch as ours

_LAYERS: dict[str, Callable[[Any, int], torch.nn.Module]] = {
    "3x3": lambda nn, c: nn.Conv2d(c, c, 3, padding=1, bias=False),
    "3x3 with bias": lambda nn, c: nn.Conv2d(c, c, 3, padding=1),
    "3x3, channels first": lambda nn, c: nn.Conv2d(c, c, 3, padding=1, bias=False),
    "3x3 under autocast": lambda nn, c: nn.Conv2d(c, c, 3, padding=1, bias=False),
    "1x1": lambda nn, c: nn.Conv2d(c, c, 1, bias=False),
    "depthwise": lambda nn, c: nn.Conv2d(c, c, 3, padding=1, groups=c, bias=False),
    "transposed": lambda nn, c: nn.ConvTranspose2d(c, c, 4, 2, 1, bias=False),
    "max pool": lambda nn, c: nn.MaxPool2d(3, 2, 1),
    "average pool": lambda nn, c: nn.AvgPool2d(2),
    "unfold, channels first": lambda nn, c: nn.Unfold(3),
}


def _round_trip(module: Any, case: cases.Case, image: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    sizes = (case.kernel, 1), (case.dilation, 1), (case.padding, 0), (case.stride, 1)
    window = [(value if case.rank == 2 else neutral, value) for value, neutral in sizes]
    result = module.fold(module.unfold(image, *window), image.shape[2:], *window)
    return torch.autograd.grad(result, image, grad)[0]


def _columns(device: Device, options: argparse.Namespace, report: Report) -> None:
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


def _steps(layer: torch.nn.Module, image: torch.Tensor) -> dict[str, timing.Call]:
    inputs, grad = [image, *layer.parameters()], torch.ones_like(layer(image))
    return {
        "inference": lambda: layer(image),
        "forward": lambda: layer(image),
        "and backward": lambda: torch.autograd.grad(layer(image), inputs, grad),
    }


def _host_row(device: Device, name: str) -> list[tuple[float, ...]]:
    """numcol's and PyTorch's seconds, for each of `_steps`."""
    channels, dtype = (64, torch.float16) if device.name == "cuda" else (4, torch.float32)
    order = torch.contiguous_format if "first" in name else torch.channels_last
    image = torch.randn(1, channels, 8, 8).to(device.name, dtype, memory_format=order).requires_grad_()
    autocasts = "autocast" in name
    mine, theirs = (
        _LAYERS[name](nn, channels).to(
            device.name, torch.float32 if autocasts else dtype, memory_format=order
        )
        for nn in (ours, torch.nn)
    )
    mine.load_state_dict(theirs.state_dict())
    row = []
    with torch.autocast(device.name, enabled=autocasts):  # PyTorch then casts each weight only once
        torch.testing.assert_close(mine(image), theirs(image), atol=0.03, rtol=0.02)
        steps = {"numcol": _steps(mine, image), "PyTorch": _steps(theirs, image)}
        for step in steps["numcol"]:
            with torch.set_grad_enabled(step != "inference"):
                calls = {side: its[step] for side, its in steps.items()}
                row.append(tuple(timing.host_times(calls, device.synchronize, 30, 8).values()))
    return row


def _host(device: Device, report: Report) -> None:
    say(
        f"\n{device.name + ': us, numcol and PyTorch':30}{'inference':>16}{'forward':>16}{'and backward':>16}"
    )
    for name in _LAYERS:
        with report.attempt(name), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            row = _host_row(device, name)
            say(f"{name:30}" + "".join(cell(1e6 * time, 8, 1) for pair in row for time in pair))
            report.add(
                f"{device.name} {name} host time",
                ", ".join(f"{1e6 * mine:.0f} us (PyTorch {1e6 * theirs:.0f})" for mine, theirs in row),
            )


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    if "columns" in options.sections:
        _columns(device, options, report)
    if "host" in options.sections:
        _host(device, report)


if __name__ == "__main__":
    lists = {"--sections": ("columns", "host"), "--cases": cases.NAMES}
    sys.exit(command.run(command.parser("benchmarks.autograd", __doc__, lists), _measure))
