"""Dynamo's graph with numcol's convolutions in place of PyTorch's, under PyTorch's own autograd.

It serves what needs gradients, or changes its inputs, as batch norm does in training.
"""

import copy
import functools
from typing import Any

import torch

from numcol.internals.torch_storage import example_of
from numcol.interop.torch import convolutions
from numcol.interop.torch.compiler import own_operators
from numcol.interop.torch.compiler.nodes import FLOATS
from numcol.interop.torch.observers import is_watched
from numcol.runtime import selector

Tensor = Any
# For the mean convolution on a GPU. Below it the host sets the pace, and PyTorch's own nodes are quicker.
_LEAST_RESULT_BYTES = 24 << 20


def _uses_tf32(image: Tensor) -> bool:
    return image.dtype is torch.float32 and image.is_cuda and allows_tf32()[0]


def allows_tf32() -> tuple[bool, bool]:
    """In convolutions, and in matrix products."""
    backends = torch.backends
    if hasattr(backends.cudnn, "conv"):  # once these are set, reading the older switches may raise
        settings = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        return settings[0] == "tf32", settings[1] == "tf32"
    return backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32


def _convolve(
    rank: int, contiguous: bool, input: Tensor, weight: Tensor, bias: Tensor = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    options = stride, padding, dilation, groups, None, _uses_tf32(input)
    result = convolutions.convolve(rank, input, weight, bias, *options)
    return result.contiguous() if contiguous else result


def _convolve_transposed(
    rank: int, contiguous: bool, input: Tensor, weight: Tensor, bias: Tensor = None, stride: Any = 1,
    padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    options = stride, padding, output_padding, groups, dilation, None, _uses_tf32(input)
    result = convolutions.convolve_transposed(rank, input, weight, bias, *options)
    return result.contiguous() if contiguous else result


CONVOLUTIONS = {
    getattr(torch, f"{name}{rank}d"): (ours, rank)
    for name, ours in (("conv", _convolve), ("conv_transpose", _convolve_transposed))
    for rank in (1, 2, 3)
}


def is_served(node: Any) -> bool:
    """Whether it is a convolution, PyTorch's or numcol's own, of a dtype and on a device that numcol has."""
    is_known = node.op == "call_function" and (
        node.target in CONVOLUTIONS or own_operators.is_convolution(node)
    )
    if not is_known or (result := example_of(node)) is None:
        return False
    return result.dtype in FLOATS and (result.is_cpu or (result.is_cuda and not torch.version.hip))


def _gains(convolutions: list[Any]) -> bool:
    results = [*map(example_of, convolutions)]
    if not results or not all(type(size) is int for each in results for size in each.shape[1:]):
        return False  # each new size of image would be planned, and on a GPU perhaps compiled
    if results[0].is_cpu or not all(type(each.shape[0]) is int for each in results):
        return True
    return sum(each.numel() * each.itemsize for each in results) >= len(results) * _LEAST_RESULT_BYTES


def _replaceable(graph: Any) -> list[Any]:
    return [node for node in graph.nodes if is_served(node) and not own_operators.is_convolution(node)]


def _gpu_limits(device: Any) -> Any:
    """None unless a real GPU will run the kernels."""
    if (
        device.type != "cuda"
        or selector.in_force(None) not in ("auto", "cuda")
        or selector.is_simulated("cuda")
    ):
        return None
    from numcol.cuda.backend import limits

    return limits(device.index)


def _rehearse(graph: Any) -> None:
    """A step needs dozens of kernels, which would otherwise compile one by one."""
    ours = [node for node in graph.nodes if node.target in (_convolve, _convolve_transposed)]
    if is_watched() or (limits := _gpu_limits(device := example_of(ours[0]).device)) is None:
        return
    from numcol.interop.torch.compiler import rehearsal

    calls = [rehearsal.eager_call(node, _uses_tf32(example_of(node))) for node in ours]
    rehearsal.precompile_training([call for call in calls if call and call.device == device], limits)


def with_our_convolutions(module: Any) -> Any:
    """Where they are faster."""
    if not _gains(_replaceable(module.graph)):
        return module.forward
    graph = copy.deepcopy(module.graph)
    for node in _replaceable(graph):
        node.target, rank = CONVOLUTIONS[node.target]
        # The model may view the result as it could PyTorch's.
        node.args = rank, bool(example_of(node).is_contiguous()), *node.args
    forward = torch.fx.GraphModule(module, graph).forward
    rehearse = functools.cache(functools.partial(_rehearse, graph))

    def run(*arguments: Any) -> Any:
        rehearse()
        return forward(*arguments)

    return run
