"""An eager max pool that keeps its winning taps for the backward pass, as PyTorch's keeps their indices."""

import math
from typing import Any

import torch

from numcol.internals.torch import in_forward_mode
from numcol.interop.torch.observers import is_unobserved
from numcol.interop.torch.operators import Namespace
from numcol.interop.torch.registry import Tensor
from numcol.ops.windows import pooling
from numcol.ops.windows.gradient import ReduceWindowsGrad
from numcol.runtime import dispatch

_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16


def _is_eager(tensor: Tensor) -> bool:
    return not in_forward_mode() and is_unobserved([tensor])


def keeps_taps(spec: Any, image: Tensor) -> bool:
    """Only on the CPU: a GPU has kernels of its own that find the winners again."""
    kernel, stride, _, dilation = spec.sliding[:4]
    return (
        torch.is_grad_enabled()
        and _is_eager(image)
        and image.is_cpu
        and image.dtype in _FLOATS
        and math.prod(kernel) < pooling.MOST_TAPS
        and max(*image.shape, *stride, max(kernel) * max(dilation)) < pooling.MOST_SIZE
    )


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, spec: Any, backend: str | None) -> Tensor:
        values, taps = dispatch.run(pooling.MaxPoolWithTaps, spec, (image,), None, None, backend)
        ctx.save_for_backward(image, taps)
        ctx.spec, ctx.backend = spec, backend
        return values.data  # no view of the taps' tensor, so that it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        image, taps = ctx.saved_tensors
        if torch.is_grad_enabled() or not _is_eager(grad):  # only the operator has derivatives and batches
            return Namespace(ctx.backend).apply(ReduceWindowsGrad, ctx.spec, grad, image), None, None
        spec = ctx.spec, tuple(image.shape)
        return dispatch.run(pooling.GradFromTaps, spec, (grad, taps), None, None, ctx.backend), None, None
