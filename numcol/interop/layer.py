"""What a `Conv` holds: its options and private copies of its weights, under a handle for PyTorch's graphs."""

import copy
from collections.abc import Sequence
from typing import Any

from numpy import array, ndarray

from numcol.core import dtypes
from numcol.core.arguments import Number
from numcol.internals.numpy import address_of
from numcol.interop import handles, routing
from numcol.jit import epilogue
from numcol.ops.conv import operation
from numcol.ops.conv.spec import ConvSpec, Options, as_epilogue, as_operands
from numcol.ops.operation import UserFunction
from numcol.runtime import arrays, dispatch, selector, transfer
from numcol.runtime.arrays import NUMPY
from numcol.runtime.workspace import Weights


def private(value: Any, name: str) -> Any:
    if name == "bias" and dispatch.is_number(value):
        return copy.copy(value)
    given = arrays.read(value, name)
    return Weights(given, name, given.device)


class Layer:
    def __init__(
        self,
        weight: Weights,
        bias: Any,
        options: Options,
        pad_value: Number,
        epilogue: Any,
        dtype: Any,
        backend: Any,
    ) -> None:
        self.parameters, self.options, self.epilogue = (weight, bias), options, epilogue
        self.pad_value = pad_value
        self.dtype, self.backend, self.handle = dtype, backend, handles.issue(self)
        # A function is looked at in every call, since what it captures may change.
        self._spec = None if callable(epilogue) else ConvSpec(options, as_epilogue(epilogue), pad_value)
        self._shortcuts: dict[Any, Any] = {}  # each with the dtypes of the numbers that the epilogue captures
        self._numpy_shortcuts: dict[Any, Any] = {}

    def call(self, image: Any, operands: Any, out: Any, autocast: str | None = None) -> Any:
        spec = self._spec or ConvSpec(self.options, as_epilogue(self.epilogue), self.pad_value)
        dtype = self.dtype
        if (
            autocast
            and dtype is None
            and dtypes.is_float(own := self.parameters[0].dtype)
            and own != dtypes.FLOAT64
        ):
            rounding = self.options.compute_dtype or (None if autocast == "float32" else autocast)
            spec, dtype = spec._replace(options=self.options._replace(compute_dtype=rounding)), autocast
        given = (image, *self.parameters, *as_operands(operands)) if operands else (image, *self.parameters)
        return routing.call(operation.Conv, spec, given, dtype, out, self.backend)

    def call_on_numpy(self, image: ndarray) -> Any:
        """With nothing else."""
        address = address_of(image)
        key = (
            image.shape,
            image.strides,
            image.dtype,
            address % 16,
            selector.select(self.backend, dispatch.ON_HOST),
        )
        if (shortcut := self._numpy_shortcuts.get(key)) and (
            result := shortcut.run_on_numpy(address)
        ) is not None:
            return result
        result = self.call_directly(image, (), None)
        if self._spec and image.dtype.isnative:
            known = self._shortcuts.get(
                (key[-1], self.epilogue, None, NUMPY.view(image, "image").signature())
            )
            transfer.remember(self._numpy_shortcuts, key, known and known[0])
        return result

    def call_directly(self, image: Any, given: Sequence[Any], out: Any) -> Any:
        """For arrays that no other library watches. A call like an earlier one skips the dispatcher."""
        if given and any(map(dispatch.is_number, given)):
            return self.call(image, given, out)
        first, target = arrays.read(image, "image"), None if out is None else arrays.view(out, "out")
        taken, backend = (
            self.epilogue if self._spec else epilogue.take(self.epilogue),
            selector.select(self.backend, first),
        )
        key: tuple[Any, ...] = backend, taken, target and target.signature(), first.signature()
        operands: list[Any] = []
        for value in given:
            operands.append(operand := arrays.read(value, f"operands[{len(operands)}]"))
            key += (operand.signature(),)
        if known := self._shortcuts.get(key):
            for at, dtype in enumerate(known[1]):
                operands.append(NUMPY.view(array(taken.values[at], dtype), "number"))
            if (result := known[0].run(first, operands, target, out)) is not None:
                return result
        spec = self._spec or ConvSpec(self.options, UserFunction(taken, self.epilogue), self.pad_value)
        result = dispatch.run(
            operation.Conv,
            spec,
            (first, *self.parameters, *operands[: len(given)]),
            self.dtype,
            out,
            self.backend,
        )
        signatures = key[3], *map(dispatch.signature, self.parameters), *key[4:]
        call = dispatch.prepared(operation.Conv, spec, self.dtype, backend, key[2], *signatures)
        if shortcut := call.shortcut([each for each in self.parameters if each is not None]):
            numbers = [each.dtype for each in call.operation.captured(spec)]
            transfer.remember(self._shortcuts, key, (shortcut, numbers))
        return result


@routing.public(autocast=("image",))
def call_layer(image: Any, *, handle: str, operands: Any, out: Any, autocast: str | None = None) -> Any:
    """A call of a `Conv`, with arguments that PyTorch's graphs can hold."""
    return handles.find(handle).call(image, operands, out, autocast)
