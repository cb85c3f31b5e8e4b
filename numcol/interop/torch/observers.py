"""Whether a call may go round PyTorch's dispatcher, which takes five times as long as numcol's own checks.

It may if the dispatcher would only hand the same tensors to the operator's body, and tell nobody.
"""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.internals.torch import (
    are_transforms_active,
    count_dispatch_modes,
    is_autocasting,
    is_plain_dispatch,
    is_recording,
    is_tracing,
)

_Tensor, _overrides = torch.Tensor, torch.overrides.has_torch_function_variadic


def is_dispatched(first: Any) -> bool:
    """Whether a mode, a transform, a tracer or the tensor's own class takes part in dispatching."""
    return bool(
        count_dispatch_modes() or are_transforms_active() or _has_own_dispatch(first) or is_recording()
    )


def _has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_observed(first: Any, second: Any, third: Any, out: Any, autocasts: bool) -> bool:
    """For a public function whose first argument is a tensor, or `torch.fx`'s stand-in for one."""
    return (
        _overrides(first, second, third)
        or count_dispatch_modes()
        or are_transforms_active()
        or is_tracing()
        or (autocasts and is_autocasting())
        or (type(first) is not _Tensor and _has_own_dispatch(first))
    ) and (out is None or isinstance(out, torch.Tensor | torch.fx.Proxy))


def is_unobserved(tensors: Sequence[Any]) -> bool:
    """For an operator. It takes ten times as long as `is_observed`. An optional tensor may be None."""
    return not torch.overrides.has_torch_function(tensors) and is_plain_dispatch(tensors)
