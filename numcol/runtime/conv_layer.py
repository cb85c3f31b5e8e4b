"""What a `Conv` keeps between calls, so that one like an earlier one goes straight to its program.

All that the checks and the plan depend on is in the arrays' signatures, the backend and the epilogue's
snapshot less its numbers. What can differ between two calls that agree in those
is looked at every time.
"""

from typing import Any

import numpy as np

from numcol.jit import epilogue
from numcol.ops.conv.geometry import Options
from numcol.ops.conv.operation import FORWARD
from numcol.ops.program import FIRST_OPERAND, IMAGE, PACKED, RESULT, WORKSPACE, Program
from numcol.runtime import arrays, conv_calls, conv_dispatch, dispatch, selector, streams
from numcol.runtime.arrays import HOST, NUMPY, Array
from numcol.runtime.arrays.numpy import address_of, on_a_line
from numcol.runtime.selector import Backend

_ON_HOST = NUMPY.view(np.empty(0), "image")


class _Repeat:
    """A program, and the addresses that stay."""

    numbers: tuple[np.dtype, ...] = ()  # of the epilogue's run-time numbers

    def __init__(self, program: Program, parameters: list[Array], packed: int, target: Array) -> None:
        self._run, self._workspace_bytes = program.run, program.workspace_bytes
        self._shape, self._dtype, self._alignment = target.shape, target.dtype, target.alignment
        self._parameters = parameters  # keeps alive the array that a scalar bias has become
        weight, *bias = (parameter.address for parameter in parameters)
        self._addresses = [0, weight, *[0] * (FIRST_OPERAND - 2), *bias]
        self._addresses[PACKED] = packed

    def run(self, image: Array, operands: list[Array], taken: Any, out: Any, target: Array | None) -> Any:
        """None, with nothing done, where the call must go the long way after all."""
        if target is None:
            try:
                target = image.library.empty(self._shape, self._dtype, image)
            except MemoryError:
                return None
            if target.address % self._alignment:
                return None
        else:
            target.library.check_writable(target, "out")
            if target.overlaps(image) or (operands and any(map(target.overlaps, operands))):
                return None
        addresses = self._addresses.copy()
        addresses[IMAGE], addresses[RESULT] = image.address, target.address
        for operand in operands:
            addresses.append(operand.address)
        if self.numbers:
            numbers = list(map(np.array, taken.values, self.numbers))
            addresses += map(address_of, numbers)
        if self._workspace_bytes:
            _block, addresses[WORKSPACE] = conv_dispatch.borrow(self._workspace_bytes, image)
        self._run(addresses, 0 if image.device == HOST else image.library.stream(image))
        return dispatch.deliver(target, out)


class _NumPyRepeat(_Repeat):
    """For a NumPy image alone, and no workspace. Making `Array`s would show in a small layer's time."""

    def __init__(
        self, program: Program, parameters: list[Array], packed: int, target: Array, chosen: Backend
    ) -> None:
        super().__init__(program, parameters, packed, target)
        self.backend = chosen
        self._empty: Any = np.empty if target.owner.base is None else on_a_line

    def result(self, image: int) -> np.ndarray | None:
        """Of the image at that address. None as for `run`."""
        try:
            result: np.ndarray = self._empty(self._shape, self._dtype)
        except MemoryError:
            return None
        addresses = self._addresses.copy()
        addresses[IMAGE], addresses[RESULT] = image, address_of(result)
        self._run(addresses, 0)
        return result


class Layer:
    def __init__(self, parameters: list[Any], options: Options, function: Any, dtype: Any, name: Any) -> None:
        """`parameters` are private copies of the weight and perhaps a bias; `name` is the backend's."""
        self._parameters, self._options, self._dtype, self._backend = parameters, options, dtype, name
        self._function = function if callable(function) else None
        self._named = None if callable(function) else epilogue.take(function)
        self._packed = conv_dispatch.PackedWeights()
        self._repeats: dict[Any, _Repeat] = {}
        self._numpy_repeats: dict[Any, _NumPyRepeat] = {}

    def call(self, given: Any, extras: tuple[Any, ...], out: Any) -> Any:
        if type(given) is np.ndarray and out is None and not extras:
            bare = self._numpy_repeats.get((given.shape, given.strides, given.dtype))
            if (
                bare is not None
                and bare.backend is selector.select(self._backend, _ON_HOST)
                and (result := bare.result(address_of(given))) is not None
            ):
                return result
        image, operands = arrays.read(given, "image"), conv_calls.read_operands(extras) if extras else []
        target = None if out is None else arrays.view(out, "out")
        taken = self._named if self._function is None else epilogue.take(self._function)
        chosen = selector.select(self._backend, image)
        key = chosen, taken, image.signature(), target and target.signature()
        for operand in operands:
            key += (type(operand) is Array and operand.signature(),)  # type: ignore[assignment]
        repeat = self._repeats.get(key)
        if repeat is not None and (result := repeat.run(image, operands, taken, out, target)) is not None:
            return result

        inputs, count = [image, *self._parameters, *operands], len(self._parameters)
        operation = conv_calls.checked(
            FORWARD, inputs, count > 1, self._options, None, taken, self._dtype, target
        )
        target = dispatch.target_for(operation.shape, operation.dtype, image, target)
        program = conv_dispatch.fill(operation, chosen, inputs, target, out is None, self._packed)
        numbers = operation.output_stage.epilogue.numbers if operation.output_stage.epilogue else ()
        as_taken = len(numbers) == len(getattr(taken, "values", ()))  # or some have just become constants
        if program and as_taken and _is_self_contained(image, [*operands, target]):
            packed = self._packed.find(program.packing, image.device) if program.packing else 0
            if packed is not None:
                kept = program, inputs[1 : 1 + count], packed, target
                repeat = _Repeat(*kept)
                repeat.numbers = numbers
                dispatch.remember(self._repeats, key, repeat)
                alone = out is None and not (operands or self._function or program.workspace_bytes)
                if alone and image.library is NUMPY and not chosen.needs_alignment:
                    layout = image.shape, image.strides, image.dtype
                    dispatch.remember(self._numpy_repeats, layout, _NumPyRepeat(*kept, chosen))
        return dispatch.deliver(target, out)


def _is_self_contained(image: Array, others: list[Any]) -> bool:
    """Whether the call has no number to convert, no stream to join and nothing to wait for."""
    if image.library.waits or any(type(other) is not Array or 0 in other.shape for other in (image, *others)):
        return False
    return image.device == HOST or all(streams.shares_stream(image, other) for other in others)
