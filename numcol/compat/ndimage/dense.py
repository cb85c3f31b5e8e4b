"""The steps of a filter with one weight for each tap of its window."""

import cmath
import functools
import sys
from typing import Any

import numpy as np

from numcol.compat.ndimage import precision, steps
from numcol.compat.ndimage.arguments import Spans
from numcol.compat.ndimage.arrangement import Arrangement, arranged
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.steps import Step
from numcol.core import dtypes
from numcol.core.arguments import as_number, is_tracer
from numcol.core.layout import spatial_letters
from numcol.cuda.runtime import driver
from numcol.interop import routing
from numcol.ops.conv.operation import Conv
from numcol.ops.conv.spec import ConvSpec, Options
from numcol.ops.windows.map import FunctionOfWindows, MapSpec, MapWindows
from numcol.runtime import arrays

_LEAST_WEIGHT = np.finfo(np.float64).eps  # SciPy skips any that is no larger
_MOST_FAST_SUM = {4: 2**9, 8: 2**32}  # by the sums' bytes: `fastmath` then errs by under a thirtieth
_LEAST_CHECKED = 64  # taps, from which waiting for a GPU to check the image pays


def _conv(
    arrangement: Arrangement, weights: np.ndarray, cval: Any, dtype: np.dtype, fastmath: bool
) -> steps.Call:
    options = Options(
        **arrangement.options, groups=1, weight_layout=spatial_letters(arrangement.layout), flip=False,
        compute_dtype=None, fastmath=fastmath,
    )  # fmt: skip
    spec = ConvSpec(options, pad_value=as_number("cval", cval))
    return steps.Call(Conv, spec, arrangement.shape, dtype, arrangement.laid_out(weights))


def _is_known_finite(image: Any, taps: int) -> bool:
    """False where looking would take too long, or compute a lazy array."""
    if type(image) is np.ndarray:
        return bool(np.count_nonzero(np.isfinite(image)) == image.size)
    if not (routing.is_direct(image, ()) and hasattr(image, "sum") and image.dtype.itemsize > 1):
        return False
    array = arrays.view(image, "input")
    if array.device != arrays.HOST and (
        taps < _LEAST_CHECKED or driver.is_capturing(array.device, array.library.stream(array))
    ):
        return False
    return cmath.isfinite(image.sum().item())


class _SkippingZeros:
    """`conv` multiplies every tap, which makes NaN of a zero times a NaN or an infinity. So an image that may
    hold one goes through a function of the other taps."""

    def __init__(self, arrangement: Arrangement, weights: np.ndarray, cval: Any, dtype: np.dtype) -> None:
        self.shape, self.dtype, self._pads_finite = arrangement.shape, dtype, cmath.isfinite(cval)
        self._arrangement, self._weights, self._cval = arrangement, weights, cval
        self._all_taps = _conv(arrangement, weights, cval, dtype, False)

    @functools.cached_property
    def _other_taps(self) -> steps.Call:
        mask, kept = self._weights != 0, self._weights[self._weights != 0]
        function = FunctionOfWindows.of(
            (lambda w: (w.ravel()[mask] * kept).sum()) if kept.size else lambda w: 0.0
        )
        spec = MapSpec(self._arrangement.sliding, function, as_number("cval", self._cval), 1, ())
        return steps.Call(MapWindows, spec, self.shape, self.dtype)

    def _differentiable(self, image: Any, out: Any) -> Any:
        """Only `conv` has a derivative. The two agree wherever the result is finite."""
        conv = (
            self._all_taps
            if self._pads_finite
            else _conv(self._arrangement, self._weights, 0, self.dtype, False)
        )
        xp = sys.modules["jax.numpy" if is_tracer(image) else "torch"]
        plain = conv(xp.nan_to_num(image, nan=0, posinf=0, neginf=0), None)
        exact = self._other_taps(routing.without_gradient(image), None)
        result = xp.where(xp.isfinite(exact), plain, exact)
        return result if out is None else out.copy_(result)

    def __call__(self, image: Any, out: Any, live: Any) -> Any:
        if self._pads_finite and _is_known_finite(image, self._weights.size):
            return self._all_taps(image, out)
        if dtypes.is_complex(self.dtype) and steps.runs_on_gpu(
            image
        ):  # `map_windows` needs the CPU for these
            return self._all_taps(image, out)
        is_traced = is_tracer(image) and out is None and not dtypes.is_integer(self.dtype)
        if is_traced or (arrays.is_tensor(image) and not routing.is_direct(image, ())):
            return self._differentiable(image, out)
        return self._other_taps(image, out)


def dense(task: Task, spans: Spans, weights: np.ndarray, cval: Any) -> list[Step]:
    """`weights` are flat, and in double precision."""
    found, task, cval = steps.padded_with(task, spans, cval)
    parts = weights.view(np.float64)  # complex ones are skipped a part at a time
    (weights,) = precision.as_weights(
        task, [np.where(abs(parts) > _LEAST_WEIGHT, parts, 0).view(weights.dtype)]
    )
    arrangement, is_integer = arranged(task.shape, spans), dtypes.is_integer(task.dtype)
    if not is_integer and not weights.all():
        return [*found, _SkippingZeros(arrangement, weights, cval, task.result)]
    # The FFT's error goes with the largest result. Small floats would show it, but rounded integers do not.
    rounds = is_integer and dtypes.is_integer(task.result)
    fastmath = rounds and precision.largest_sum(task, [weights]) <= _MOST_FAST_SUM[weights.itemsize]
    return [*found, _conv(arrangement, weights, cval, task.result, fastmath)]


class _Learned:
    """Takes the weights as a tensor, so that they get their gradient."""

    def __init__(self, conv: steps.Call, flip: bool) -> None:
        self.shape, self.dtype, self._conv, self._flip = conv.shape, conv.dtype, conv, flip

    def __call__(self, image: Any, out: Any, live: Any) -> Any:
        from numcol.runtime.arrays.torch import refuse_tracked, torch_dtype

        if not arrays.is_tensor(image):
            refuse_tracked(live, "weights")
        like: Any = self._conv.weights
        weights = live.flatten().flip(0) if self._flip else live.conj()
        weights = weights.reshape(like.shape).to(image.device, torch_dtype(like.dtype))
        return routing.call(Conv, self._conv.spec, (image, weights, None), self.dtype, out)


def learned(task: Task, spans: Spans, weights: np.ndarray, cval: Any, flip: bool) -> list[Step]:
    found, task, cval = steps.padded_with(task, spans, cval)
    (weights,) = precision.as_weights(task, [weights])
    return [*found, _Learned(_conv(arranged(task.shape, spans), weights, cval, task.result, False), flip)]
