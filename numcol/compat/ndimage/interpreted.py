"""Calls a function that cannot be compiled on each window in turn, from Python."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.compat.ndimage import steps
from numcol.compat.ndimage.arrangement import Arrangement
from numcol.core.layout import PLAIN_LETTERS
from numcol.runtime import arrays, transfer

_BATCH = 1 << 16  # taps that are copied at once
_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_void_p
)
_SIGNATURES = [
    f"int (double *, {size}, double *, void *)".encode()
    for size in ("intptr_t", "npy_intp", "long", "long long")
]


def is_low_level(function: Any) -> bool:
    """Whether it is a `scipy.LowLevelCallable`: a tuple that starts with a capsule."""
    return isinstance(function, tuple) and type(next(iter(function), None)).__name__ == "PyCapsule"


def from_low_level(function: Any) -> Callable[[np.ndarray], float]:
    def ask(what: str, returns: Any, *names: bytes) -> Any:
        prototype = ctypes.PYFUNCTYPE(returns, ctypes.py_object, *[ctypes.c_char_p] * len(names))
        return prototype((f"PyCapsule_Get{what}", ctypes.pythonapi))(next(iter(function)), *names)

    if (signature := ask("Name", ctypes.c_char_p)) not in _SIGNATURES:
        raise ValueError(f"function must have the signature {_SIGNATURES[0]!r}; got {signature!r}")
    callback, user_data = (
        _CALLBACK(ask("Pointer", ctypes.c_void_p, signature)),
        ask("Context", ctypes.c_void_p),
    )

    def call(buffer: np.ndarray, keep_alive: Any = function) -> float:
        result = ctypes.c_double()
        if not callback(buffer.ctypes.data, buffer.size, ctypes.addressof(result), user_data):
            raise RuntimeError("function returned 0, which reports a failure")
        return result.value

    return call


def _on_windows(windows: np.ndarray, function: Callable[..., Any], mask: np.ndarray) -> np.ndarray:
    """`windows` ends in the mask's axes. They are visited in row-major order."""
    shape = windows.shape[: windows.ndim - mask.ndim]
    result, count = np.empty(math.prod(shape)), max(_BATCH // mask.size, 1)
    for start in range(0, result.size, count):
        index = np.unravel_index(np.arange(start, min(start + count, result.size)), shape)
        taps = windows[index].reshape(-1, mask.size).compress(mask.ravel(), axis=1)
        buffers = np.ascontiguousarray(taps, np.float64)
        result[start : start + count] = list(map(float, map(function, buffers)))
    return result.reshape(shape)


class Interpreted:
    """A step whose `live` takes a window's buffer and nothing else."""

    def __init__(
        self, arrangement: Arrangement, mask: np.ndarray | None, cval: Any, source: np.dtype, dtype: np.dtype
    ) -> None:
        self.shape, self.dtype, self._source = arrangement.shape, dtype, source
        self._mask = np.ones(arrangement.kernel, bool) if mask is None else arrangement.laid_out(mask)
        self._axes = tuple(at for at, letter in enumerate(arrangement.layout) if letter not in PLAIN_LETTERS)
        # The greatest of one tap, which is the image with its padding.
        self._pad = steps.reduction(
            arrangement, "max", cval, None, source, sliding=arrangement.sliding._replace(kernel_size=1)
        )
        self._cast = steps.cast(self.shape, dtype)

    def __call__(self, image: Any, out: Any, live: Any) -> Any:
        padded, each = self._pad(image, None), functools.partial(_on_windows, function=live, mask=self._mask)
        if arrays.is_dask(padded):
            windows = np.lib.stride_tricks.sliding_window_view(padded, self._mask.shape, self._axes)
            taps = range(padded.ndim, windows.ndim)
            values = windows.map_blocks(each, drop_axis=list(taps), meta=np.empty((0,) * padded.ndim))  # type: ignore[attr-defined]
            return self._cast(values, out)
        like = arrays.read(padded, "input")
        values = each(
            np.lib.stride_tricks.sliding_window_view(transfer.to_numpy(like), self._mask.shape, self._axes)
        )
        if type(padded) is not np.ndarray:
            target = arrays.allocate(self.shape, self._source, like)
            transfer.copy(arrays.view(values.astype(self._source, copy=False), "result"), target)
            values = target.library.export(target)
        return self._cast(values, out)
