"""Finds what has been prepared for an eager call, by its options and the form of its tensors."""

import contextlib
import marshal
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from numcol.internals.torch_guards import guard_of
from numcol.interop.torch.registry import Tensor
from numcol.runtime import dispatch

PLAIN = torch.Tensor, torch.nn.Parameter
WIDEST = 16  # bytes of an element
_WITHOUT_REFERENCES = 2  # the last version of `marshal` that writes equal objects alike
_MOST_GUARDS = 8  # for the same options and number of elements


def _described(tensor: Any) -> tuple[Any, ...] | None:
    """All that a program depends on. None unless it is a plain tensor whose memory holds its values."""
    try:
        # A tensor without memory has no address, or its offset for one.
        if type(tensor) in PLAIN and tensor.data_ptr() > WIDEST * tensor.storage_offset():
            return None if tensor.is_neg() else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    except RuntimeError:  # sparse, nested or batched
        pass
    return None


def fingerprint(options: Any) -> bytes | None:
    """A key for options, which may hold lists. In a tuple, 3.0 and True would pass for 3 and 1."""
    try:
        return marshal.dumps(options, _WITHOUT_REFERENCES)
    except ValueError:  # it takes no subclass, such as `torch.Size`
        options = [tuple(each) if isinstance(each, list | tuple) else each for each in options]
    with contextlib.suppress(ValueError):
        return marshal.dumps(options, _WITHOUT_REFERENCES)
    return None


def are_builtin(options: Any) -> bool:
    """Only these have fingerprints of their own: NumPy's numbers leave their bytes alone."""
    if isinstance(options, list | tuple):
        return all(map(are_builtin, options))
    return options is None or type(options) in (int, bool, str)


class Store:
    """A guard tests tensors in a quarter of the time that describing them takes, so guards come first."""

    def __init__(self) -> None:
        self._by_guards, self._by_descriptions = dispatch.Plans(), dispatch.Plans()

    def get(self, key: Hashable, tensors: Sequence[Tensor], prepare: Callable[..., Any], *given: Any) -> Any:
        """What `prepare(*given)` returns, once for such tensors. None if it does, or they are not plain.

        The tensors that pass a guard may have had their memory freed.
        """
        if type(tensors[0]) in PLAIN:
            for passes, found in self._by_guards.get((key, tensors[0].numel()), ()):
                if passes(*tensors):
                    return found
        if None in (descriptions := tuple(map(_described, tensors))):
            return None
        if (found := self._by_descriptions.get((key, descriptions))) is None:
            found = self._by_descriptions.keep((key, descriptions), prepare(*given) or False)
        if found and (guard := guard_of(tensors)):
            others = self._by_guards.get(place := (key, tensors[0].numel()), ())
            self._by_guards.keep(place, ((guard, found), *others[: _MOST_GUARDS - 1]))
        return found or None
