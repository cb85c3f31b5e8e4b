"""The same results as a user of PyTorch, ONNX Runtime, OpenCV or SciPy gets them, in each promising way."""

import functools
from typing import Any

import numba
import torch
import torch.nn.functional as F
from scipy import ndimage

from benchmarks.conv import onnx_runtime
from benchmarks.conv.inputs import Inputs
from benchmarks.conv.layers import Layer
from benchmarks.conv.sections import Job
from benchmarks.timing import Call

EAGER = ("first", "last")  # by where the channels are
CUDNN_FUSED, ONNX_RUNTIME = "fused", "onnx"
MAY_REFUSE = (CUDNN_FUSED, "cublas", "triton")  # not every layer, GPU or installation has these


def stored(inputs: Inputs, channels_last: bool) -> Inputs:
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


def eager(job: Job, inputs: Inputs) -> Call:
    image, weight, bias, like_result = inputs
    operation, groups, geometry = job.section.operation, job.layer.groups, _geometry(job.layer)
    convolve = F.conv3d if job.layer.rank == 3 else F.conv2d
    if operation in ("forward", "filter"):
        return functools.partial(convolve, image, weight, None, *geometry, groups)
    if operation == "relu":
        return lambda: convolve(image, weight, bias, *geometry, groups).relu_()
    if operation == "fused":
        return lambda: convolve(image, weight, bias, *geometry, groups).add_(like_result).relu_()
    index = ("grad-image", "grad-weight").index(operation)
    wanted = [place == index for place in range(3)]
    arguments = like_result, image, weight, None, *geometry, False, [0] * (image.ndim - 2), groups, wanted
    return lambda: torch.ops.aten.convolution_backward(*arguments)[index]


def prepacked(job: Job, inputs: Inputs) -> Call:
    """What `torch.compile` makes of a frozen layer."""
    layer = job.layer
    bias, epilogue = (inputs.bias, "relu") if job.section.operation == "relu" else (None, "none")
    stride, padding, dilation = _geometry(layer)
    geometry, onednn = (padding, stride, dilation, layer.groups), torch.ops.mkldnn
    weight = onednn._reorder_convolution_weight(inputs.weight, *geometry, inputs.image.shape)
    return lambda: onednn._convolution_pointwise(inputs.image, weight, bias, *geometry, epilogue, [], "")


def _cudnn_fused(job: Job, inputs: Inputs) -> Call:
    image, weight, bias, residual = inputs
    options = *_geometry(job.layer), job.layer.groups
    if job.section.operation == "relu":
        return functools.partial(torch.cudnn_convolution_relu, image, weight, bias, *options)
    return functools.partial(torch.cudnn_convolution_add_relu, image, weight, residual, 1, bias, *options)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    """A channels-last tensor as a matrix, with a row for each pixel."""
    return tensor.movedim(1, -1).view(-1, tensor.shape[1])


def _cublas(job: Job, inputs: Inputs) -> Call:
    """A 1x1 layer as the matrix product that it is. cuBLASLt fuses a bias and a ReLU."""
    factors, like = (_rows(inputs.image), _rows(inputs.weight).T), inputs.like_result.movedim(1, -1)
    relu = job.section.operation == "relu"
    multiply = functools.partial(torch._addmm_activation, inputs.bias) if relu else torch.mm
    return lambda: multiply(*factors).view(like.shape).movedim(-1, 1)


def _finish(sums: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return (sums + bias if residual is None else sums + bias + residual).relu()


@functools.cache
def _compiled_finish() -> Any:
    return torch.compile(_finish, dynamic=True, fullgraph=True)


def _triton(job: Job, inputs: Inputs) -> Call:
    """What `torch.compile` makes of a layer on a GPU: cuDNN's bare convolution, and one pass for the rest."""
    bare = eager(job._replace(section=job.section._replace(operation="forward")), inputs)
    residual = _rows(inputs.like_result).detach() if job.section.operation == "fused" else None
    shape = inputs.like_result.movedim(1, -1).shape
    # Detached, a matrix has no base whose rank would call for another compile.
    return lambda: (
        _compiled_finish()(_rows(bare()).detach(), inputs.bias, residual).view(shape).movedim(-1, 1)
    )


def _filters(inputs: Inputs) -> dict[str, Call]:
    import cv2

    cv2.setNumThreads(numba.get_num_threads())
    photo, blur = inputs.image[0, 0].numpy(), inputs.weight[0, 0].numpy()
    return {
        "opencv": lambda: cv2.filter2D(photo, -1, blur, borderType=cv2.BORDER_CONSTANT)[None, None],
        "scipy": lambda: ndimage.correlate(photo, blur, mode="constant")[None, None],
    }


def _on_cpu(job: Job, inputs: Inputs, first: Inputs, last: Inputs) -> dict[str, Call]:
    ways: dict[str, Call] = {}
    if job.section.operation in ("grad-image", "grad-weight"):
        return ways
    if torch.backends.mkldnn.is_available():
        packed = prepacked(job, last if job.section.channels_last else first)
        ways["packed"] = packed if job.section.channels_last else lambda: packed().contiguous()
    ways[ONNX_RUNTIME] = onnx_runtime.Layer(job, inputs)
    return ways | (_filters(inputs) if job.section.operation == "filter" else {})


def _on_gpu(job: Job, last: Inputs) -> dict[str, Call]:
    ways: dict[str, Call] = {}
    operation, layer = job.section.operation, job.layer
    if operation in ("relu", "fused"):
        ways |= {CUDNN_FUSED: _cudnn_fused(job, last), "triton": _triton(job, last)}
    if operation in ("forward", "relu") and layer.kernel == layer.stride == layer.groups == 1:
        ways["cublas"] = _cublas(job, last)
    return ways


def calls(job: Job, inputs: Inputs) -> dict[str, Call]:
    first, last = stored(inputs, channels_last=False), stored(inputs, channels_last=True)
    ways = {"first": eager(job, first)}
    if job.section.channels_last:
        ways["last"] = eager(job, last)
    if inputs.image.is_cpu:
        return ways | _on_cpu(job, inputs, first, last)
    return ways | (_on_gpu(job, last) if job.section.channels_last else {})


def with_pytorchs_axes(job: Job, result: Any) -> torch.Tensor:
    tensor = torch.as_tensor(result.unblocked() if isinstance(result, onnx_runtime.Layer) else result)
    return tensor.squeeze(2) if job.layer.rank == 1 else tensor
