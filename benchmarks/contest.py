"""One case beside its peers. Nothing is timed until it has been checked."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from benchmarks import timing
from benchmarks.cases import Shape
from benchmarks.devices import Device
from benchmarks.timing import Call

_LONG = 0.2  # seconds: such a call is not repeated
_SECOND_TRY = 0.1  # a quicker first call may have been mostly page faults


class Rival(NamedTuple):
    peer: str | None  # a peer's fastest rival counts; one without a peer only judges the result
    call: Call
    tolerance: float | None = 0  # None where it computes something else
    region: tuple[slice, ...] = ()  # in which its result is ours
    scale: float = 1  # our windows over its own
    once: bool = False
    compiles: bool = False


@dataclass(frozen=True)
class Job:
    name: str
    dtype: str
    shape: Shape
    width: int  # of the window, along each axis

    @property
    def kernel(self) -> Shape:
        return (self.width,) * len(self.shape)

    @property
    def image_shape(self) -> Shape:
        return self.shape

    @property
    def is_bound_by_memory(self) -> bool:
        return self.kernel == (3, 3)

    @property
    def row(self) -> str:
        return f"{self.name} {self.dtype}" + f" {len(self.shape)}-D" * (len(self.shape) != 2)

    @property
    def column(self) -> str:
        return str(self.width)

    @property
    def label(self) -> str:
        return f"{self.row} {self.column}"

    def image(self, device: Device) -> Any:
        return _picture(device, self.image_shape, self.dtype)

    def ours(self, device: Device, image: Any) -> Call:
        raise NotImplementedError

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        raise NotImplementedError

    def corner(self, most_taps: float, fewest_rows: int) -> Shape:
        """Of the image, for a slow peer. Long rows spread what it spends on each, and on the borders."""
        sizes, least = list(self.shape), [fewest_rows] * (len(self.shape) - 1) + [4 * self.width]
        for axis in range(len(sizes)):
            fitting = int(most_taps * sizes[axis] / math.prod((*sizes, *self.kernel)))
            sizes[axis] = min(sizes[axis], max(fitting, least[axis]))
        return tuple(sizes)

    def clear_of_the_cut(self, corner: Shape) -> tuple[slice, ...]:
        """Where a corner's result is the whole image's, for windows round each pixel."""
        return tuple(
            slice(part - self.width // 2 * (part < size))
            for part, size in zip(corner, self.shape, strict=True)
        )

    def copies(self, device: Device, result_dtype: str) -> list[Rival]:
        """The floor of a small window on the GPU: a copy that moves as many bytes."""
        if device.name != "cuda" or not self.is_bound_by_memory:
            return []
        moved = math.prod(self.image_shape) * (
            np.dtype(self.dtype).itemsize + np.dtype(result_dtype).itemsize
        )
        return [Rival("copy", call, None) for call in device.copies(moved).values()]


def white(dtype: str) -> int:
    return np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1


@functools.lru_cache(maxsize=3)
def _picture(device: Device, shape: Shape, dtype: str) -> Any:
    """Waves under noise, from black to white, since histograms and branches depend on the data."""
    generator = torch.Generator(device.name).manual_seed(0)
    values = torch.rand(shape, generator=generator, device=device.name).mul_(0.5).add_(0.25)
    for axis, size in enumerate(shape):
        wave = torch.arange(size, device=device.name).div(23 + 14 * axis).sin() / (4 * len(shape))
        values += wave.reshape(size, *[1] * (len(shape) - 1 - axis))
    values.mul_(white(dtype))
    return device.xp.asarray(values).astype(dtype)


def call_once(device: Device, job: Job) -> None:
    """Fills the disk caches. Other processes do so too, and need the other cores."""
    numba.set_num_threads(min(2, numba.get_num_threads()))
    torch.set_num_threads(1)
    image = job.image(device)
    job.ours(device, image)()
    for rival in job.rivals(device, image):
        if rival.compiles:
            rival.call()


def _check(device: Device, ours: Any, theirs: Any, rival: Rival) -> None:
    xp: Any = device.xp
    ours, theirs = (
        xp.asarray(each.detach() if isinstance(each, torch.Tensor) else each)[rival.region]
        for each in (ours, theirs)
    )
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype) or not ours.size:
        raise AssertionError(f"{ours.dtype} {ours.shape}, but {rival.peer} has {theirs.dtype} {theirs.shape}")
    gaps = xp.maximum(ours, theirs) - xp.minimum(ours, theirs)
    wrong = ~((gaps <= rival.tolerance) | ((ours != ours) & (theirs != theirs)))
    if count := int(wrong.sum()):
        example = f"{ours[wrong][0]} for {theirs[wrong][0]}"
        raise AssertionError(
            f"{count} of {wrong.size} values differ from {rival.peer or 'SciPy'}'s: {example}"
        )


class Figures(NamedTuple):
    seconds: float
    speeds: dict[str, float]  # by peer
    cropped: set[str | None]


def _times(device: Device, calls: list[Call]) -> list[float]:
    if device.name == "cuda":
        return [timing.queued_time(call) for call in calls]
    times = [timing.seconds(call) for call in calls]
    brief = timing.even_race({str(at): call for at, call in enumerate(calls) if times[at] < _LONG})
    return [min(seconds, brief.get(str(at), math.inf)) for at, seconds in enumerate(times)]


def measure(device: Device, job: Job) -> Figures:
    image = job.image(device)
    ours, rivals = job.ours(device, image), job.rivals(device, image)
    result, timed = ours(), []
    for rival in rivals:
        judge: Callable[[object], None] = functools.partial(_check, device, result, rival=rival)
        first = timing.Peer(rival.call, (lambda _: None) if rival.tolerance is None else judge).first
        if rival.peer and rival.once:
            timed.append((rival, first if first > _SECOND_TRY else min(first, timing.seconds(rival.call))))
    repeated = [rival for rival in rivals if rival.peer and not rival.once]
    seconds, *theirs = _times(device, [ours, *(rival.call for rival in repeated)])
    speeds: dict[str, float] = {}
    for rival, taken in [*timed, *zip(repeated, theirs, strict=True)]:
        speeds[rival.peer] = min(speeds.get(rival.peer, math.inf), taken * rival.scale / seconds)
    return Figures(seconds, speeds, {rival.peer for rival in rivals if rival.scale > 1})
