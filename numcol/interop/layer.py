"""What a `Conv` holds: its options and private copies of its weights, under a handle for PyTorch's graphs."""

import copy
from typing import Any

from numpy import empty, ndarray

from numcol.core import dtypes
from numcol.internals.numpy import address_of
from numcol.interop import handles, routing
from numcol.ops.conv import operation
from numcol.ops.conv.spec import ConvSpec, Options, as_epilogue, as_operands
from numcol.runtime import arrays, dispatch, selector, transfer
from numcol.runtime.workspace import Weights

_ON_HOST = arrays.read(empty(0), "image")


def private(value: Any, name: str) -> Any:
    if name == "bias" and dispatch.is_number(value):
        return copy.copy(value)
    array = arrays.read(value, name)
    return Weights(array, name, array.device)


class Layer:
    def __init__(
        self, weight: Weights, bias: Any, options: Options, epilogue: Any, dtype: Any, backend: Any
    ) -> None:
        self.parameters, self.options, self.epilogue = (weight, bias), options, epilogue
        self.dtype, self.backend, self.handle = dtype, backend, handles.issue(self)
        # A function is looked at in every call, since what it captures may change.
        self._spec = None if callable(epilogue) else ConvSpec(options, as_epilogue(epilogue))
        self._shortcuts: dict[Any, Any] = {}

    def call(self, image: Any, operands: Any, out: Any, autocast: str | None = None) -> Any:
        spec, dtype = self._spec or ConvSpec(self.options, as_epilogue(self.epilogue)), self.dtype
        if (
            autocast
            and dtype is None
            and dtypes.is_float(own := self.parameters[0].dtype)
            and own != dtypes.FLOAT64
        ):
            rounding = self.options.compute_dtype or (None if autocast == "float32" else autocast)
            spec, dtype = ConvSpec(self.options._replace(compute_dtype=rounding), spec.epilogue), autocast
        given = (image, *self.parameters, *as_operands(operands)) if operands else (image, *self.parameters)
        return routing.call(operation.Conv, spec, given, dtype, out, self.backend)

    def call_on_numpy(self, image: ndarray) -> Any:
        backend, address = selector.select(self.backend, _ON_HOST), address_of(image)
        key = image.shape, image.strides, image.dtype, address % 16, backend
        if shortcut := self._shortcuts.get(key):
            return shortcut(address)
        result = self.call(image, (), None)
        if key not in self._shortcuts and self._spec and image.dtype.isnative:
            signatures = map(dispatch.signature, (arrays.read(image, "image"), *self.parameters))
            call = dispatch.prepared(operation.Conv, self._spec, self.dtype, backend, None, *signatures)
            transfer.remember(
                self._shortcuts, key, call.shortcut([each for each in self.parameters if each is not None])
            )
        return result


@routing.public(autocast=("image",))
def call_layer(image: Any, *, handle: str, operands: Any, out: Any, autocast: str | None = None) -> Any:
    """A call of a `Conv`, with arguments that PyTorch's graphs can hold."""
    return handles.find(handle).call(image, operands, out, autocast)
