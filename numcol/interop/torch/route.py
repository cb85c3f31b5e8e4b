"""A call whose first array is a tensor. It goes round PyTorch's dispatcher unless that has work to do."""

from collections.abc import Sequence
from typing import Any

import torch

from numcol.internals.torch import in_forward_mode, is_autocasting
from numcol.interop.torch.observers import is_dispatched
from numcol.runtime import dispatch
from numcol.runtime.arrays.torch import tracks_gradients

_Tensor, _overrides = torch.Tensor, torch.overrides.has_torch_function


def is_intercepted(values: tuple[Any, ...], autocasts: bool) -> bool:
    return _overrides(values) or (autocasts and is_autocasting())


def any_tracked(values: Sequence[Any]) -> bool:
    forward = in_forward_mode()
    for value in values:  # `isinstance` is slow to refuse, and a generator slower still
        may_be = forward or getattr(value, "requires_grad", False)
        if may_be and isinstance(value, _Tensor) and tracks_gradients(value):
            return True
    return False


def is_direct(first: Any, others: Sequence[Any]) -> bool:
    given = first, *others
    return not (_overrides(given) or is_autocasting() or any_tracked(given) or is_dispatched(first))


def call(kind: Any, spec: Any, given: Sequence[Any], dtype: Any, out: Any, backend: Any) -> Any:
    tracked = any_tracked(given)
    if (tracked or is_dispatched(given[0])) and (out is None or isinstance(out, _Tensor)):
        from numcol.interop.torch import calls

        return calls.call(kind, spec, given, dtype, out, backend, tracked)
    return dispatch.run(kind, spec, given, dtype, out, backend)
