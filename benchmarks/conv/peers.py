"""The same results as a user of PyTorch, ONNX Runtime or SciPy gets them, in each way that may be fastest."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from scipy import ndimage

from benchmarks.conv import onnx_runtime
from benchmarks.conv.inputs import Inputs
from benchmarks.conv.layers import Layer
from benchmarks.conv.sections import Job
from benchmarks.timing import Call

ONNX_RUNTIME = "onnx"


def _stored(inputs: Inputs, channels_last: bool) -> Inputs:
    """A signal becomes an image of height 1, since PyTorch has no channels-last format for one axis."""

    def store(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim == 1:
            return tensor
        tensor = tensor.unsqueeze(2) if tensor.ndim == 3 else tensor
        last = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
        return tensor.clone(memory_format=last if channels_last else torch.contiguous_format)

    return Inputs(*map(store, inputs))


def _geometry(layer: Layer) -> tuple[list[int], list[int], list[int]]:
    """Stride, padding and dilation."""
    if layer.rank == 1:
        return [1, layer.stride], [0, layer.padding], [1, 1]
    return [layer.stride] * layer.rank, [layer.padding] * layer.rank, [1] * layer.rank


def _pytorch(job: Job, inputs: Inputs) -> Call:
    image, weight, bias, like_result = inputs
    operation, groups, geometry = job.section.operation, job.layer.groups, _geometry(job.layer)
    convolve = F.conv3d if job.layer.rank == 3 else F.conv2d
    if operation == "forward":
        return functools.partial(convolve, image, weight, None, *geometry, groups)
    if operation == "relu":
        return lambda: convolve(image, weight, bias, *geometry, groups).relu_()
    if operation == "fused":
        return lambda: convolve(image, weight, bias, *geometry, groups).add_(like_result).relu_()
    index = ("grad-image", "grad-weight").index(operation)
    wanted = [place == index for place in range(3)]
    arguments = like_result, image, weight, None, *geometry, False, [0] * (image.ndim - 2), groups, wanted
    return lambda: torch.ops.aten.convolution_backward(*arguments)[index]


def _prepacked(job: Job, inputs: Inputs) -> Call:
    """What `torch.compile` makes of a frozen layer."""
    layer = job.layer
    bias, epilogue = (inputs.bias, "relu") if job.section.operation == "relu" else (None, "none")
    stride, padding, dilation = _geometry(layer)
    geometry, onednn = (padding, stride, dilation, layer.groups), torch.ops.mkldnn
    weight = onednn._reorder_convolution_weight(inputs.weight, *geometry, inputs.image.shape)
    return lambda: onednn._convolution_pointwise(inputs.image, weight, bias, *geometry, epilogue, [], "")


def calls(job: Job, inputs: Inputs) -> dict[str, Call]:
    if job.section.operation == "filter":
        photo, blur = inputs.image[0, 0].numpy(), inputs.weight[0, 0].numpy()
        return {"scipy": lambda: ndimage.correlate(photo, blur, mode="constant")[None, None]}
    ways = {"first": _pytorch(job, _stored(inputs, channels_last=False))}
    if job.section.channels_last:
        last = _stored(inputs, channels_last=True)
        ways["last"] = _pytorch(job, last)
        has_onednn = last.image.is_cpu and torch.backends.mkldnn.is_available()
        if has_onednn and job.section.operation in ("forward", "relu"):
            ways["packed"] = _prepacked(job, last)
    if inputs.image.is_cpu and job.section.operation == "relu":
        ways[ONNX_RUNTIME] = onnx_runtime.Layer(job.layer, inputs)
    return ways


def with_pytorchs_axes(job: Job, result: Any) -> torch.Tensor:
    tensor = torch.as_tensor(result.unblocked() if isinstance(result, onnx_runtime.Layer) else result)
    return tensor.squeeze(2) if job.layer.rank == 1 else tensor
