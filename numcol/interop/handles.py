"""Names for objects that a PyTorch graph must refer to, since it holds only tensors and plain values."""

import itertools
import os
import weakref
from typing import Any

_PROCESS = os.urandom(8).hex()  # a graph from another process must not find one of ours
_numbers = itertools.count()
_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_kept: dict[Any, str] = {}


def issue(value: Any) -> str:
    """The handle is good while the value lives."""
    handle = f"{_PROCESS}-{next(_numbers)}"
    _named[handle] = value
    return handle


def keep(handle: str) -> str:
    """For good, since a graph may be run at any time. Returns the handle that equal values share."""
    return _kept.setdefault(find(handle), handle)


def find(handle: str) -> Any:
    if (value := _named.get(handle)) is None:
        raise ValueError(
            "a graph with a Conv or an epilogue function runs only in the process that traced it: "
            "trace numcol.conv, with a named epilogue, for a graph that can be saved"
        )
    return value
