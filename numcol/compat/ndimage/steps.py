"""A filter is a few *steps*: calls of numcol's operations, with all but the image settled."""

import sys
from typing import Any, NamedTuple, Protocol

import numpy as np

from numcol.compat.ndimage import precision
from numcol.compat.ndimage.arguments import Spans
from numcol.compat.ndimage.arrangement import Arrangement, arranged
from numcol.compat.ndimage.precision import Task
from numcol.core.arguments import as_number, is_tracer
from numcol.core.window import Shape
from numcol.internals.numpy import address_of
from numcol.interop import routing
from numcol.ops.operation import Operation
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.reduce import ReduceSpec, ReduceWindows
from numcol.runtime import arrays, dispatch, selector, transfer
from numcol.runtime.arrays import HOST, NUMPY
from numcol.runtime.workspace import Weights


class Step(Protocol):
    @property
    def shape(self) -> Shape:
        """In which it takes the image."""

    @property
    def dtype(self) -> np.dtype:
        """Of its result."""

    def __call__(self, image: Any, out: Any, live: Any) -> Any:
        """`live` is the argument that no cache can keep: a user's function, or weights that require grad."""


class Call:
    """Of one operation. It keeps any weights on each device, and skips the dispatcher for a NumPy array."""

    def __init__(
        self,
        kind: type[Operation],
        spec: Any,
        shape: Shape,
        dtype: np.dtype,
        weights: np.ndarray | None = None,
    ) -> None:
        self.kind, self.spec, self.shape, self.dtype, self.weights = kind, spec, shape, dtype, weights
        self._copies: dict[int, Weights] = {}
        self._shortcuts: dict[Any, Any] = {}

    def __call__(self, image: Any, out: Any, live: Any = None) -> Any:
        if type(image) is not np.ndarray or out is not None:
            return self._routed(image, out)
        address = address_of(image)
        key = image.strides, address % 16, selector.select(None, dispatch.ON_HOST)
        if (shortcut := self._shortcuts.get(key)) and (result := shortcut.run_on_numpy(address)) is not None:
            return result
        result = self._routed(image, None)
        if key not in self._shortcuts and image.dtype.isnative:
            others = self._other_inputs(image)
            signatures = map(dispatch.signature, (NUMPY.view(image, "input"), *others))
            call = dispatch.prepared(self.kind, self.spec, self.dtype, key[-1], None, *signatures)
            transfer.remember(self._shortcuts, key, call.shortcut(list(others[:1])))
        return result

    def _routed(self, image: Any, out: Any) -> Any:
        return routing.call(self.kind, self.spec, (image, *self._other_inputs(image)), self.dtype, out)

    def _other_inputs(self, image: Any) -> tuple[Any, ...]:
        """The weights, and no bias."""
        if self.weights is None:
            return ()
        if arrays.is_dask(image):
            return self.weights, None
        if not routing.is_direct(image, ()) and not is_tracer(image):
            from numcol.runtime.arrays.torch import as_tensor

            return as_tensor(self.weights, "weights").to(image.device), None
        device = HOST if type(image) is np.ndarray or is_tracer(image) else arrays.view(image, "input").device
        if device not in self._copies:
            self._copies[device] = Weights(NUMPY.view(self.weights, "weights"), "weights", device)
        return self._copies[device], None


def runs_on_gpu(image: Any) -> bool:
    """Or on its simulator."""
    if routing.is_direct(image, ()):
        return selector.select(None, arrays.view(image, "input")).is_gpu
    on_gpu = (
        sys.modules["jax"].default_backend() == "gpu"
        if is_tracer(image)
        else getattr(image, "is_cuda", False)
    )
    return on_gpu or selector.select(None, dispatch.ON_HOST).is_gpu


def reduction(
    arrangement: Arrangement, reduce: str, cval: Any, mask: np.ndarray | None, dtype: np.dtype, **options: Any
) -> Call:
    footprint = None if mask is None else (arrangement.kernel, Footprint.pack(mask))
    spec = ReduceSpec(arrangement.sliding, reduce, as_number("cval", cval), footprint, False, 1, (), False)
    return Call(ReduceWindows, spec._replace(**options), arrangement.shape, dtype)


def cast(shape: Shape, dtype: np.dtype) -> Call:
    """The sum of one tap."""
    return reduction(arranged(shape, {}), "sum", 0, None, dtype)


class Empty(NamedTuple):
    """For an array without elements, along which no window can slide."""

    shape: Shape
    dtype: np.dtype

    def __call__(self, image: Any, out: Any, live: Any) -> Any:
        if arrays.is_dask(image) or is_tracer(image):
            return image.astype(self.dtype)
        if arrays.is_tensor(image):
            from numcol.runtime.arrays.torch import torch_dtype

            return image.to(torch_dtype(self.dtype), copy=True)
        return dispatch.deliver(arrays.allocate(*self, arrays.view(image, "input")), None)


def padded_with(task: Task, spans: Spans, cval: Any) -> tuple[list[Step], Task, Any]:
    """Any step that makes the input hold `cval`, the task that is then left, and its pad value."""
    if not any(span.pad_mode == "constant" and span.size > 1 for span in spans.values()):
        return [], task, 0
    dtype = precision.for_padding(task, cval)
    return [cast(task.shape, dtype)] if dtype != task.dtype else [], task._replace(dtype=dtype), cval
