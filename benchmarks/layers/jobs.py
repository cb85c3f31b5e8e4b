"""The layers at the sizes that are timed, and both sides' calls."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

import numcol
from benchmarks.devices import Device
from benchmarks.timing import Call
from tests.real_sizes import networks
from tests.support.conv_problems import Problem

PASSES = ("forward", "image", "weight")
LAYOUTS = ("first", "last")  # by where the channels are
# Kinds of layer that are easy to be slow at, in sizes that the networks lack.
_OTHERS = """30x40 384>96 k1, 30x40 96>384 k1, 336x336 3>1024 k14 s14, 40x40 128>128 k7 p3 g128,
500 768>768 k127 p63 g16, 1280 192>384 k10 s5 p3, 48x48 256>512 k4 s2 p1, 96x96 192>3 k3 p1"""
TABLE = networks.NETWORKS | {"others": _OTHERS}
# The most images and products of a batch, and the products past which one image is cropped.
_LIMITS = {"cpu": (8, 1e9, 2e9), "cuda": (32, 2e10, 1e12)}


class Job(NamedTuple):
    network: str
    text: str  # as in the table
    layer: Problem
    dtype: str
    layout: str
    direction: str  # one of `PASSES`

    @property
    def name(self) -> str:
        return f"{self.layer.batch} of {self.text}"

    @property
    def label(self) -> str:
        return f"{self.name}, {self.dtype} {self.layout} {self.direction}"


def sized(device: str, text: str, shrink: int) -> Problem:
    images, products, products_of_one = _LIMITS[device]
    layer = networks.cropped(networks.parse(text), products_of_one / shrink)
    return networks.batched(layer, images // shrink, products / shrink)


def _tensors(device: str, job: Job) -> list[torch.Tensor]:
    """The image, the weight and the gradient, with PyTorch's axes."""
    generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, job.dtype)

    def normal(shape: tuple[int, ...]) -> torch.Tensor:
        last = job.layout == "last"
        stored = (shape[0], *shape[2:], shape[1]) if last else shape
        tensor = torch.randn(stored, generator=generator, dtype=dtype, device=device)
        return tensor.movedim(-1, 1) if last else tensor

    return [*map(normal, (job.layer.image_shape, job.layer.weight_shape, job.layer.result_shape))]


def _ours(device: Device, job: Job, tensors: list[torch.Tensor]) -> Call:
    last = job.layout == "last"
    image, weight, grad = (device.for_numcol(each.movedim(1, -1) if last else each) for each in tensors)
    options = {name: getattr(job.layer, name) for name in ("stride", "padding", "dilation", "groups")}
    if last:
        options["layout"] = f"N{job.layer.layout[2:]}C"
    return functools.partial(
        *{
            "forward": (numcol.conv, image, weight),
            "image": (numcol.conv_grad_image, grad, weight, tuple(image.shape)),
            "weight": (numcol.conv_grad_weight, grad, image, tuple(weight.shape)),
        }[job.direction],
        **options,
    )


def _pytorchs(job: Job, tensors: list[torch.Tensor]) -> Call:
    """A signal becomes an image of height 1, since PyTorch has no channels-last format for one axis."""
    layer, rank = job.layer, len(job.layer.size)
    geometry = [
        np.broadcast_to(each, rank).tolist() for each in (layer.stride, layer.padding, layer.dilation)
    ]
    if rank == 1:
        geometry = [[unit, *each] for unit, each in zip((1, 0, 1), geometry, strict=True)]
        last = job.layout == "last"
        tensors = [t.movedim(1, -1)[:, None].movedim(-1, 1) if last else t[:, :, None] for t in tensors]
    image, weight, grad = tensors
    options = None, *geometry, False, [0] * (image.ndim - 2), layer.groups
    if job.direction == "forward":
        return functools.partial(torch.convolution, image, weight, *options)
    index = PASSES.index(job.direction) - 1
    wanted = [place == index for place in range(3)]
    backward = torch.ops.aten.convolution_backward.default
    return lambda: backward(grad, image, weight, *options, wanted)[index]


def calls(device: Device, job: Job) -> dict[str, Call]:
    tensors = _tensors(device.name, job)
    return {"numcol": _ours(device, job, tensors), "PyTorch": _pytorchs(job, tensors)}


def call_once(device: Device, job: Job) -> None:
    """cuDNN compiles kernels too, and keeps them on disk."""
    for call in calls(device, job).values():
        call()


def with_pytorchs_axes(job: Job, result: Any) -> torch.Tensor:
    tensor = torch.as_tensor(result)
    tensor = tensor.movedim(-1, 1) if job.layout == "last" else tensor
    return tensor[:, :, None] if len(job.layer.size) == 1 else tensor
