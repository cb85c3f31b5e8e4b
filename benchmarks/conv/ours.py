"""numcol's calls for a job."""

import functools
from typing import Any

import torch

import numcol
from benchmarks.conv.inputs import Inputs, draw
from benchmarks.conv.sections import Job
from benchmarks.devices import Device
from benchmarks.timing import Call


def _add_relu(value: float, residual: float) -> float:
    return max(value + residual, 0)


def calls(device: Device, job: Job, inputs: Inputs) -> dict[str, Call]:
    section, layer = job

    def stored(tensor: torch.Tensor) -> Any:
        if section.operation == "filter":
            tensor = tensor[0, 0]
        elif section.channels_last:
            tensor = tensor.movedim(1, -1).contiguous()
        return device.for_numcol(tensor)

    image, weight, like_result = map(stored, (inputs.image, inputs.weight, inputs.like_result))
    options: dict[str, Any] = {name: getattr(layer, name) for name in ("stride", "padding", "groups")}
    options |= {"compute_dtype": section.compute_dtype, "fastmath": section.fastmath}
    if section.channels_last:
        options["layout"] = f"N{'DHW'[-layer.rank :]}C"

    if section.operation == "grad-image":
        arguments = like_result, weight, tuple(image.shape)
        return {"plain": functools.partial(numcol.conv_grad_image, *arguments, **options)}
    if section.operation == "grad-weight":
        arguments = like_result, image, tuple(weight.shape)
        return {"plain": functools.partial(numcol.conv_grad_weight, *arguments, **options)}
    operands: tuple[Any, ...] = ()
    if section.operation == "relu":
        options |= {"bias": device.for_numcol(inputs.bias), "epilogue": "relu"}
    if section.operation == "fused":
        operands = (like_result,)
        options |= {"bias": device.for_numcol(inputs.bias), "epilogue": _add_relu}
    return {
        "plain": functools.partial(numcol.conv, image, weight, operands=operands, **options),
        "Conv": functools.partial(numcol.Conv(weight, **options), image, *operands),
    }


def call_once(device: Device, job: Job) -> None:
    for call in calls(device, job, draw(device.name, job)).values():
        call()


def with_pytorchs_axes(job: Job, result: Any) -> torch.Tensor:
    tensor = torch.as_tensor(result)
    if job.section.operation == "filter":
        return tensor[None, None]
    return tensor.movedim(-1, 1) if job.section.channels_last else tensor
