"""What lies between a network's convolutions, beside PyTorch's eager calls and a copy of as many bytes.

A compiled network runs these operations' programs itself, so that is what is timed.
The norms of large images get only a share of the batch: a 64th for volumes, and a 16th or a 4th for groups.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks import machine
from benchmarks.devices import DEVICES, Device
from benchmarks.report import cell, say
from benchmarks.timing import Call
from numcol.core.dtypes import as_dtype
from numcol.jit.epilogue.formula import Formula, Step
from numcol.ops.normalize.operation import Mean, MeanSpec, Normalize, NormalizeSpec
from numcol.ops.operation import Operation, Placed, checked
from numcol.ops.pointwise.operation import Pointwise, PointwiseSpec
from numcol.runtime import selector
from numcol.runtime.call import BackendCompiler

_EPS = 1e-5
_COPY = PointwiseSpec(Formula(1, ()))
_AFFINE = Formula(3, (Step("mul", (0, 1)), Step("add", (3, 2))))
_LEAKY = Formula(1, (Step("constant", number=0.1), Step("mul", (0, 1)), Step("maximum", (0, 2))))
Random = Callable[..., torch.Tensor]


class Job(NamedTuple):
    kind: type[Operation]
    spec: Any
    inputs: list[torch.Tensor]
    eager: Callable[[], torch.Tensor]  # its result has the layout that ours gets

    def ours(self, device: Device, out: torch.Tensor) -> Call:
        typed = tuple((tuple(each.shape), as_dtype(each.dtype), False) for each in self.inputs)
        placed = [
            Placed(tuple(step * each.itemsize for step in each.stride()), math.gcd(each.data_ptr(), 16))
            for each in (*self.inputs, out)
        ]
        compiler = BackendCompiler(selector.load(device.name), 0)
        program = checked(self.kind, self.spec, typed, as_dtype(out.dtype)).program(compiler, placed)
        workspace = device.empty((program.workspace_bytes,), "uint8")
        first, *others = (each.data_ptr() for each in self.inputs)
        addresses = first, *(others[:1] or [0]), out.data_ptr(), 0, workspace.data_ptr(), *others[1:]

        def call(keep_alive: object = (self, workspace)) -> torch.Tensor:
            program.run(addresses, torch.cuda.current_stream().cuda_stream if out.is_cuda else 0)
            return out

        return call


def _leaky(random: Random, batch: int) -> Job:
    x = random(batch, 8192, 64)
    return Job(Pointwise, PointwiseSpec(_LEAKY), [x], lambda: functional.leaky_relu(x, 0.1))


def _gelu(random: Random, batch: int) -> Job:
    x = random(batch, 196, 512)
    return Job(Pointwise, PointwiseSpec(Formula(1, (Step("gelu", (0,)),))), [x], lambda: functional.gelu(x))


def _excite(random: Random, batch: int) -> Job:
    x, scale = random(batch, 56 * 56, 144), random(batch, 1, 144)
    return Job(Pointwise, PointwiseSpec(Formula(2, _AFFINE.steps[:1])), [x, scale], lambda: x * scale)


def _batch_norm(random: Random, batch: int) -> Job:
    x, scale, shift = random(batch, 56 * 56, 64), random(64), random(64)
    spec = PointwiseSpec(Formula(3, (*_AFFINE.steps, Step("relu", (4,)))))
    return Job(Pointwise, spec, [x, scale.float(), shift.float()], lambda: shift.addcmul(x, scale).relu_())


def _sum_of_three(random: Random, batch: int) -> Job:
    a, b, c = (random(batch, 4096, 64) for _ in range(3))
    spec = PointwiseSpec(Formula(3, (Step("add", (0, 1)), Step("add", (3, 2)))))
    return Job(Pointwise, spec, [a, b, c], lambda: (a + b).add_(c))


def _transposed(rows: int, columns: int, random: Random, batch: int) -> Job:
    x = random(batch, rows, columns).mT
    return Job(Pointwise, _COPY, [x], x.contiguous)


def _upsampled(random: Random, batch: int) -> Job:
    x = random(batch, 40, 1, 40, 1, 64).expand(-1, -1, 2, -1, 2, -1)
    return Job(Pointwise, _COPY, [x], x.contiguous)


def _mean(shape: tuple[int, int], axis: int, random: Random, batch: int) -> Job:
    x = random(batch, *shape)
    return Job(Mean, MeanSpec((axis,)), [x], lambda: x.mean(axis, keepdim=True))


def _layer_norm(pixels: int, channels: int, random: Random, batch: int) -> Job:
    x, weight, bias = random(batch, pixels, channels), random(channels), random(channels)
    eager = functools.partial(functional.layer_norm, x, (channels,), weight, bias, _EPS)
    return Job(Normalize, NormalizeSpec((2,), _EPS, _AFFINE), [x, weight.float(), bias.float()], eager)


def _group_norm(shape: tuple[int, int, int], divisor: int, is_last: bool, random: Random, batch: int) -> Job:
    pixels, groups, each = shape
    batch, weight, bias = max(batch // divisor, 1), random(groups * each), random(groups * each)
    x = random(batch, pixels, groups, each) if is_last else random(batch, groups, each, pixels).movedim(3, 1)
    image = x.flatten(2).mT.unflatten(2, (-1, 8))
    inputs = [x, *(operand.float().view(groups, each) for operand in (weight, bias))]

    def eager() -> torch.Tensor:
        result = functional.group_norm(image, groups, weight, bias, _EPS)
        return result.flatten(2).mT.unflatten(2, (groups, each))

    return Job(Normalize, NormalizeSpec((1, 3), _EPS, _AFFINE), inputs, eager)


JOBS: dict[str, Callable[[Random, int], Job]] = {
    "leaky ReLU": _leaky,
    "GELU": _gelu,
    "squeeze-excite": _excite,
    "batch norm, ReLU": _batch_norm,
    "sum of three": _sum_of_three,
    "3 channels to last": functools.partial(_transposed, 3, 224 * 224),
    "3 channels to first": functools.partial(_transposed, 224 * 224, 3),
    "256 channels to first": functools.partial(_transposed, 32 * 32, 256),
    "1280 channels to first": functools.partial(_transposed, 49, 1280),
    "upsampling": _upsampled,
    "mean of 12544 x 32": functools.partial(_mean, (112 * 112, 32), 1),
    "mean of 3136 x 144": functools.partial(_mean, (56 * 56, 144), 1),
    "mean of 196 x 480": functools.partial(_mean, (196, 480), 1),
    "mean of 49 x 1152": functools.partial(_mean, (49, 1152), 1),
    "mean of rows of 49": functools.partial(_mean, (1152, 49), 2),
    "mean of rows of 3136": functools.partial(_mean, (144, 56 * 56), 2),
    "layer norm of 96": functools.partial(_layer_norm, 56 * 56, 96),
    "layer norm of 384": functools.partial(_layer_norm, 196, 384),
    "layer norm of 768": functools.partial(_layer_norm, 49, 768),
    "layer norm of 4096": functools.partial(_layer_norm, 64, 4096),
    "instance norm of 96**3 x 32": functools.partial(_group_norm, (96**3, 32, 1), 64, True),
    "instance norm of 8**3 x 256": functools.partial(_group_norm, (8**3, 256, 1), 1, True),
    "group norm of 4096 x 32 x 8": functools.partial(_group_norm, (4096, 32, 8), 16, True),
    "group norm of 4096 x 32 x 2": functools.partial(_group_norm, (4096, 32, 2), 4, True),
    "group norm, channels first": functools.partial(_group_norm, (4096, 32, 8), 16, False),
}
BATCHES = {"cpu": (32, 1), "cuda": (128, 1)}


def job_on(device: Device, name: str, batch: int) -> tuple[Job, torch.Tensor]:
    """With room for its result. It is in float32 on the CPU, and in float16 on a GPU."""
    dtype = torch.float32 if device.name == "cpu" else torch.float16
    job = JOBS[name](lambda *shape: torch.randn(shape, dtype=dtype, device=device.name), batch)
    return job, torch.empty_like(job.inputs[0] if job.kind is Normalize else job.eager())


def _row(device: Device, name: str, batch: int) -> str:
    job, out = job_on(device, name, batch)
    ours, tolerance = job.ours(device, out), 1e-4 if device.name == "cpu" else 2e-2
    torch.testing.assert_close(ours(), job.eager(), rtol=tolerance, atol=tolerance)
    moved = sum(each.untyped_storage().nbytes() for each in (*job.inputs, out))
    times = device.time_evenly({"ours": ours, "eager": job.eager, **device.copies(moved)})
    mine, eager = times.pop("ours"), times.pop("eager")
    return f"{name:30}{batch:6}" + "".join(
        cell(1e6 * each, 11, 1) for each in (mine, eager, min(times.values()))
    )


def main() -> int:
    flags = argparse.ArgumentParser(prog="python -m benchmarks.pointwise", description=__doc__)
    flags.add_argument("device", choices=DEVICES)
    flags.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME", help="cases with this in their name"
    )
    options = flags.parse_args()
    if reason := machine.why_not(options.device):
        say(f"{options.device} cannot be measured: {reason}")
        return 1
    machine.keep_freed_memory()
    device = DEVICES[options.device]()
    say("\n".join(machine.describe([device.name])))
    say(f"{'microseconds':30}{'batch':>6}{'numcol':>11}{'eager':>11}{'copy':>11}")
    for batch in BATCHES[device.name]:
        for name in JOBS:
            if any(text in name for text in options.only):
                say(_row(device, name, batch))
    return 0


if __name__ == "__main__":
    sys.exit(main())
