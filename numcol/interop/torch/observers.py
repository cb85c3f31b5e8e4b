"""Whether a call may go round PyTorch's dispatcher, which takes five times as long as numcol's own checks.

It may if the dispatcher would only hand the same tensors to the operator's body, and tell nobody.
"""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.internals.torch import (
    are_transforms_active,
    count_dispatch_modes,
    in_forward_mode,
    is_plain_dispatch,
    is_recording,
    is_tracing,
)

_Tensor, _overrides = torch.Tensor, torch.overrides.has_torch_function_unary


def is_dispatched(first: Any) -> bool:
    """Whether a mode, a transform, a tracer or the tensor's own class takes part in dispatching."""
    return bool(
        count_dispatch_modes()
        or are_transforms_active()
        or is_tracing()
        or (type(first) is not _Tensor and type(first).__torch_dispatch__ is not _Tensor.__torch_dispatch__)
        or (_overrides(None) and is_recording())  # export's modes may be on a stack of their own
    )


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer would see this thread's calls on plain tensors."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or _overrides(None)
        or count_dispatch_modes()
        or are_transforms_active()
        or is_tracing()
        or in_forward_mode()
    )


def check_dense(name: str, tensor: Any) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got a nested, sparse or opaque one")


def is_unobserved(tensors: Sequence[Any]) -> bool:
    """For an operator. It takes ten times as long as `is_dispatched`. An optional tensor may be None."""
    return not torch.overrides.has_torch_function(tensors) and is_plain_dispatch(tensors)
