"""Pooling layers of well-known networks, through numcol.compat.torch and through PyTorch."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

import numcol.compat.torch
from benchmarks.contest import Job, Rival
from benchmarks.devices import Device
from benchmarks.timing import Call

# The reduction, the image's shape on the CPU, the window, the stride and the padding.
_LAYERS = {
    "resnet": ("max", (16, 64, 112, 112), 3, 2, 1),
    "vgg": ("max", (16, 256, 56, 56), 2, 2, 0),
    "yolo": ("max", (16, 256, 20, 20), 5, 1, 2),
    "audio": ("max", (16, 128, 4096), 4, 4, 0),
    "unet": ("max", (2, 32, 64, 64, 64), 2, 2, 0),
    "densenet": ("avg", (16, 128, 56, 56), 2, 2, 0),
    "inception": ("avg", (16, 256, 35, 35), 3, 1, 1),
    "global": ("avg", (16, 2048, 7, 7), 7, 7, 0),
    "speech": ("avg", (16, 512, 1500), 2, 2, 0),
    "video": ("avg", (2, 64, 16, 56, 56), 3, 2, 1),
}
_GPU_BATCHES = 8  # times the CPU's
_PASSES = "forward", "backward", "both"  # "forward" records nothing for a backward pass
_TOLERANCE = {"float32": 1e-5, "float16": 4e-3}  # of a mean of numbers under 1


@dataclass(frozen=True)
class Pooling(Job):
    peer = "PyTorch"

    channels_last: bool
    direction: str

    @property
    def row(self) -> str:
        return f"{_LAYERS[self.name][0]} {self.name} {self.dtype} {'last' if self.channels_last else 'first'}"

    @property
    def column(self) -> str:
        return self.direction

    def _in_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last else tensor

    def _random(self, device: Device, shape: Any) -> torch.Tensor:
        generator = torch.Generator(device.name).manual_seed(0)
        values = torch.rand(shape, generator=generator, device=device.name)
        return self._in_memory(values.to(getattr(torch, self.dtype)))

    def image(self, device: Device) -> Any:
        """With the gradient of the result."""
        _, _, _, stride, padding = _LAYERS[self.name]
        windows = [(size + 2 * padding - self.width) // stride + 1 for size in self.shape[2:]]
        return self._random(device, self.shape), self._random(device, (*self.shape[:2], *windows))

    def _call(self, library: Any, image: torch.Tensor, grad: torch.Tensor) -> Call:
        reduce, _, *window = _LAYERS[self.name]
        image = image.detach().requires_grad_(self.direction != "forward")
        forward = functools.partial(getattr(library, f"{reduce}_pool{len(self.shape) - 2}d"), image, *window)
        if self.direction == "backward":
            result = forward()
            return lambda: torch.autograd.grad(result, image, grad, retain_graph=True)[0]
        return (
            forward if self.direction == "forward" else lambda: torch.autograd.grad(forward(), image, grad)[0]
        )

    def ours(self, device: Device, image: Any) -> Call:
        return self._call(numcol.compat.torch, *image)

    def rivals(self, device: Device, image: Any) -> list[Rival]:
        """A pixel can win all its windows, and PyTorch may round its gradient after each.

        Its result with the channels first is the judge: on the GPU, PyTorch 2.11 has a wrong gradient for
        a padded average with the channels last.
        """
        reduce, _, _, stride, _ = _LAYERS[self.name]
        wins = (self.direction != "forward") * (self.width / stride) ** (len(self.shape) - 2)
        tolerance = _TOLERANCE[self.dtype] * (wins if reduce == "max" else 1)
        judge = self._call(torch.nn.functional, *(tensor.contiguous() for tensor in image))
        return [
            Rival(self.peer, self._call(torch.nn.functional, *image), None),
            Rival(None, judge, tolerance),
        ]


def jobs(device: str, shrink: int) -> list[Pooling]:
    found = []
    for dtype in ("float32", "float16") if device == "cuda" else ("float32",):
        for name, (_, (batch, channels, *sizes), width, _, _) in _LAYERS.items():
            batch *= _GPU_BATCHES if device == "cuda" else 1
            shape = max(batch // shrink, 1), max(channels // max(shrink // batch, 1), 2), *sizes
            for last in (False, True) if len(sizes) > 1 else (False,):  # PyTorch has no such format in 1-D
                found += [Pooling(name, dtype, shape, width, last, direction) for direction in _PASSES]
    return found
