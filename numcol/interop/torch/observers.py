"""Whether a call may go round PyTorch's dispatcher, which takes five times as long as numcol's own checks.

It may if the dispatcher would only hand the same tensors to the operator's body, and tell nobody.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

# The keys of an ordinary tensor and of an ordinary thread. Tracing, a mode, batching or a lazy form adds one.
_ORDINARY = re.compile(r"(Autograd|Autocast)?(CPU|CUDA)|ADInplaceOrView|BackendSelect")
_verdicts: dict[int, bool] = {}
_Tensor = torch.Tensor

# Each takes a tenth of the time of a look at the keys.
_overrides, _count_modes = torch.overrides.has_torch_function_variadic, torch._C._len_torch_dispatch_stack
_is_transformed, _is_tracing = torch._C._are_functorch_transforms_active, torch._C._is_tracing
_is_autocasting = torch._C._is_any_autocast_enabled


def _are_ordinary(keys: Any) -> bool:
    bits = keys.raw_repr()
    if bits not in _verdicts:
        _, *names = re.findall(r"\w+", str(keys))
        _verdicts[bits] = all(map(_ORDINARY.fullmatch, names))
    return _verdicts[bits]


def is_dispatched(first: Any) -> bool:
    """Whether a mode, a transform, a tracer or the tensor's own class takes part in dispatching."""
    return bool(
        _count_modes()
        or _is_transformed()
        or _is_tracing()
        or _has_own_dispatch(first)
        or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


def _has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_observed(first: Any, second: Any, third: Any, out: Any, autocasts: bool) -> bool:
    """For a public function whose first argument is a tensor, or `torch.fx`'s stand-in for one."""
    return (
        _overrides(first, second, third)
        or _count_modes()
        or _is_transformed()
        or _is_tracing()
        or (autocasts and _is_autocasting())
        or (type(first) is not _Tensor and _has_own_dispatch(first))
    ) and (out is None or isinstance(out, torch.Tensor | torch.fx.Proxy))


def is_unobserved(tensors: Sequence[Any]) -> bool:
    """An optional tensor may be None."""
    try:
        if torch.overrides.has_torch_function(tensors) or torch.autograd._profiler_enabled():
            return False
        for tensor in tensors:
            if tensor is not None and not _are_ordinary(torch._C._dispatch_keys(tensor)):
                return False
        return _are_ordinary(torch._C._dispatch_tls_local_include_set())
    except (
        AttributeError,
        TypeError,
    ):  # a PyTorch that lacks these internals, or something that is no tensor
        return False
