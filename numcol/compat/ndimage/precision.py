"""The dtypes in which a filter reads, sums and answers."""

import cmath
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.dtypes import FLOAT32, FLOAT64
from numcol.core.window import Shape
from numcol.jit.arithmetic import promote

_MOST_ROUNDED = 2**12  # a float32 sum up to this errs by under a thousandth
_MOST_EXACT = 2**24  # float32 holds every integer up to this
_MOST_NUDGED = 8


class Task(NamedTuple):
    """What a filter is told of its input and its output."""

    shape: Shape
    dtype: np.dtype
    result: np.dtype
    widest: np.dtype  # float64, or float32 for JAX in its 32-bit mode

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_complex_result(self, is_complex: bool) -> "Task":
        if not is_complex or dtypes.is_complex(self.result):
            return self
        return self._replace(
            result=promote(self.result if self.widest == FLOAT64 else FLOAT32, np.dtype("c8"))
        )

    @property
    def is_narrow(self) -> bool:
        """Whether float32 holds every value of both the input and the result."""
        return all(promote(dtypes.real_part(each), FLOAT32) == FLOAT32 for each in (self.dtype, self.result))

    @property
    def between_passes(self) -> np.dtype:
        real = FLOAT32 if self.is_narrow and not dtypes.is_integer(self.result) else self.widest
        return promote(real, np.dtype("c8")) if dtypes.is_complex(self.dtype) else real


def holds(dtype: np.dtype, value: Any) -> bool:
    """Exactly, or for floats once it is rounded."""
    try:
        dtypes.scalar_bytes("cval", value, dtype)
    except ValueError:
        return False
    return True


def for_padding(task: Task, cval: Any) -> np.dtype:
    """The dtype to read the input in: its own, unless the result would show that this cannot hold `cval`."""
    for dtype in task.dtype, task.between_passes:
        if holds(dtype, cval):
            is_fine = not dtypes.is_integer(task.result) and promote(dtype, task.result) == dtype
            if is_fine or not cmath.isfinite(cval) or np.array(cval, dtype).item() == cval:
                return dtype
    return promote(task.widest, task.between_passes)


def saturated(value: Any, dtype: np.dtype) -> Any:
    """As a result of that dtype would have it."""
    if not dtypes.is_integer(dtype) or value != value:
        return value
    low, high = dtypes.integer_range(dtype)
    return round(min(max(value, low), high))


def largest_sum(task: Task, weights: list[np.ndarray]) -> float:
    """Of an integer image, filtered with each of them in turn."""
    gain = np.prod([np.abs(each).sum() for each in weights])
    return float(gain * max(map(abs, dtypes.integer_range(task.dtype))))


def _suits_float32(task: Task, weights: list[np.ndarray]) -> bool:
    if not task.is_narrow:
        return False
    if dtypes.is_integer(task.dtype) and dtypes.is_integer(task.result):
        are_whole = all((each == each.round()).all() for each in weights)
        return largest_sum(task, weights) <= (_MOST_EXACT if are_whole else _MOST_ROUNDED)
    peaks = [np.abs(each).max() for each in weights]
    return all(peak == 0 or 1e-12 < peak < 1e12 for peak in peaks)  # so that their products stay in range


def _in_float32(weights: np.ndarray) -> np.ndarray:
    """A smoothing filter keeps its sum: its largest weights round up or down to make up for the rest."""
    rounded = weights.astype(np.complex64 if weights.dtype.kind == "c" else FLOAT32)
    if weights.dtype.kind == "c" or not (weights > 0).all():
        return rounded
    lacking = (weights - rounded).sum()
    for value in np.unique(rounded)[::-1][:_MOST_NUDGED]:  # equal weights stay equal
        alike, nudged = rounded == value, np.nextafter(value, FLOAT32.type(np.copysign(np.inf, lacking)))
        if abs(rest := lacking - (float(nudged) - float(value)) * alike.sum()) < abs(lacking):
            rounded[alike], lacking = nudged, rest
    return rounded


def as_weights(task: Task, weights: list[np.ndarray]) -> list[np.ndarray]:
    """From double precision to the dtype that is to be summed in."""
    if not _suits_float32(task, weights):
        return weights
    return list(map(_in_float32, weights))
