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


def _are_ordinary(keys: Any) -> bool:
    bits = keys.raw_repr()
    if bits not in _verdicts:
        _, *names = re.findall(r"\w+", str(keys))
        _verdicts[bits] = all(map(_ORDINARY.fullmatch, names))
    return _verdicts[bits]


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
