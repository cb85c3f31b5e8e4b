"""One job's figures. Nothing is timed until it has been checked."""

import math
from typing import NamedTuple

import torch

from benchmarks.conv import inputs, ours, peers
from benchmarks.conv.sections import Job
from benchmarks.devices import Device
from benchmarks.report import say

# Of the largest output. Both sides round, and the peer may use Winograd's algorithm; TF32 would not pass.
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}


class Figures(NamedTuple):
    seconds: dict[str, float]  # of our calls
    ways: dict[str, float]  # the seconds of each way that a peer has
    memory: float
    error: float

    @property
    def peer(self) -> str:
        return min(self.ways, key=self.ways.__getitem__)

    @property
    def peer_seconds(self) -> float:
        return self.ways[self.peer]

    def speed(self, call: str) -> float | None:
        return self.peer_seconds / self.seconds[call] if call in self.seconds else None


def checked_error(who: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(
            f"{who} gave {result.dtype} {result.shape} for {expected.dtype} {expected.shape}"
        )
    error = float((result.float() - expected.float()).abs().max() / expected.float().abs().max())
    if not error <= tolerance:  # NaN fails too
        raise AssertionError(f"{who} differs from the peer by {error:.2g} of the largest output")
    return error


def measure(device: Device, job: Job) -> Figures:
    section, data = job.section, inputs.draw(device.name, job)
    our_calls, their_calls = ours.calls(device, job, data), peers.calls(job, data)
    # The peer is timed on the data as it is, but can only confirm a `compute_dtype` on rounded data.
    judges = peers.calls(job, data.rounded(section.compute_dtype)) if section.compute_dtype else their_calls
    eager = judges.get("last", judges["first"])
    expected, tolerance = peers.with_pytorchs_axes(job, eager()), TOLERANCE[section.dtype]
    for name, call in list(judges.items()):
        torch.zeros_like(expected)  # cuDNN's fused kernels multiply their result's old values by zero
        try:
            verdict = peers.with_pytorchs_axes(job, call())
            checked_error(f'the peer\'s "{name}"', verdict, expected, 2 * tolerance)
        except (AssertionError, RuntimeError) as error:
            if name not in peers.MAY_REFUSE:
                raise
            say(f'LEFT OUT, the peer\'s "{name}" on {job.label}: {str(error).strip()[:200]}')
            del their_calls[name]

    errors = []
    for name, call in our_calls.items():
        torch.full_like(expected, math.nan)  # the next result is likely to get this memory
        errors.append(checked_error(name, ours.with_pytorchs_axes(job, call()), expected, tolerance))

    extra_bytes = device.peak_bytes(our_calls["plain"]) - expected.nbytes
    memory = extra_bytes / sum(tensor.nbytes for tensor in data.read_by(section.operation))
    times = device.time_evenly(our_calls | their_calls)
    seconds, ways = ({name: times[name] for name in calls} for calls in (our_calls, their_calls))
    return Figures(seconds, ways, memory, max(errors))
