"""The dispatcher: runs any operation on arrays in memory.

It views the arrays, selects the backend, and finds the `Call` that has been prepared for such arrays.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import recent
from numcol.internals.numpy import address_of
from numcol.ops.operation import Operation, checked
from numcol.ops.program import WEIGHT, Program
from numcol.runtime import arrays, selector, transfer
from numcol.runtime.arrays import HOST, NUMPY, Array
from numcol.runtime.call import Call, compiled
from numcol.runtime.shortcut import FRESH_ALIGNMENT
from numcol.runtime.workspace import Weights

_PYTHON_NUMBERS = bool, int, float, complex
_NUMBERS = *_PYTHON_NUMBERS, np.generic
ON_HOST = NUMPY.view(np.empty(0), "any array")
prepared = recent(Call)
_MOST_PLANS = 512
_stores: weakref.WeakValueDictionary[int, "Plans"] = weakref.WeakValueDictionary()


def _numpy_arrays(given: Sequence[Any]) -> tuple[list[int], list[Any]] | None:
    """The addresses and the signatures, if every input is absent or a NumPy array that serves as it is."""
    addresses: list[int] = []
    signatures: list[Any] = []
    for value in given:
        if type(value) is np.ndarray and (dtype := value.dtype).isnative and (shape := value.shape):
            bits = (address := address_of(value)) | FRESH_ALIGNMENT
            addresses.append(address)
            signatures.append((NUMPY, bits & -bits, shape, value.strides, dtype, HOST))
        elif value is None and len(addresses) > WEIGHT:
            signatures.append(None)
        else:
            return None
    return addresses, signatures


def run(kind: type[Operation], spec: Any, given: Sequence[Any], dtype: Any, out: Any, backend: Any) -> Any:
    """`given` has the inputs as the user passed them, and `backend` is the argument of that name."""
    if out is None and len(given) == 1 and type(value := given[0]) is np.ndarray and value.dtype.isnative:
        bits = (address := address_of(value)) | FRESH_ALIGNMENT  # the commonest calls make no `Array`
        key = NUMPY, bits & -bits, value.shape, value.strides, value.dtype, HOST
        known = prepared(kind, spec, dtype, selector.select(backend, ON_HOST), None, key).repeated
        if known and (done := known.run_on_numpy(address)) is not None:
            return done
    elif out is None and type(given[0]) is np.ndarray and (on_numpy := _numpy_arrays(given)):
        known = prepared(kind, spec, dtype, selector.select(backend, ON_HOST), None, *on_numpy[1]).repeated
        if known and (done := known.run_on_numpy(*on_numpy[0])) is not None:
            return done
    inputs = [first := arrays.read(given[0], kind.arrays[0])]
    signatures: list[Any] = [first.signature()]
    for value in given[1:]:
        if type(value) is Weights:
            signatures.append(value.known_signature)
        elif value is None and len(inputs) >= len(kind.arrays):
            signatures.append(None)
        else:
            value = read(kind, len(inputs), value)
            if kind.has_places and len(inputs) == 1 and value.device != first.device:
                value = transfer.beside(value, first)
            signatures.append(value.signature() if type(value) is Array else signature(value))
        inputs.append(value)
    target = None if out is None else arrays.view(out, "out")
    chosen = selector.select(backend, first)
    call = prepared(kind, spec, dtype, chosen, target and target.signature(), *signatures)
    if len(given) == 1 and call.repeated and (done := call.repeated.run(first, (), target, out)) is not None:
        return done
    if call.is_indirect:
        if results := call.operation.results:
            return tuple(run(kind, each, given, dtype, out, backend) for each in results)
        return run(kind, call.operation.revised(spec), given, dtype, out, backend)
    result = call.fill(spec, inputs, target)
    if len(given) == 1 or (call.repeated is None and first.device == HOST):
        call.repeated = call.shortcut([])
    return deliver(result, out)


def run_into(
    kind: type[Operation], spec: Any, given: Sequence[Any], out: Any, backend: Any
) -> Program | None:
    """As `run`, for arrays and None. It returns the program, if like arrays need only a launch."""
    run(kind, spec, given, None, out, backend)
    first, *others = (None if each is None else arrays.read(each, "input") for each in (*given, out))
    assert first
    if (chosen := selector.select(backend, first)).is_gpu and chosen.on_host:
        return None  # which GPU is simulated may change
    *signatures, target = map(signature, (first, *others))
    program: Program | None = prepared(kind, spec, None, chosen, target, *signatures).repeatable()
    return program


def read(kind: type[Operation], index: int, value: Any) -> Any:
    """An `Array`; or as it is, None or a single number, which goes with arrays on any device."""
    if index < len(kind.arrays):
        return arrays.read(value, kind.arrays[index])
    return value if not kind.on_host and is_number(value) else arrays.read(value, kind.input_name(index))


def is_number(value: Any) -> bool:
    return not value.ndim if type(value) is np.ndarray else value is None or isinstance(value, _NUMBERS)


def signature(value: Any) -> Any:
    """Of what `read` yields. A number has no library, and a Python number has its class for a dtype."""
    if value is None or isinstance(value, Array):
        return value and value.signature()
    if hasattr(value, "dtype"):
        return None, 0, (), (), dtypes.native(value.dtype), HOST
    return None, 0, (), (), next(kind for kind in _PYTHON_NUMBERS if isinstance(value, kind)), HOST


def deliver(target: Array, out: Any) -> Any:
    """What a call returns, once its work is queued."""
    if out is None:
        return target.library.export(target)
    target.library.mark_written(target)
    return out


class Plans(dict[Any, Any]):
    """A caller's own store of what it has prepared, which `forget_plans` empties too."""

    def __init__(self) -> None:
        _stores[id(self)] = self

    def keep(self, key: Any, value: Any) -> Any:
        if len(self) >= _MOST_PLANS:
            for oldest in list(self)[: _MOST_PLANS // 4]:
                self.pop(oldest, None)
        self[key] = value
        return value


def forget_plans() -> None:
    """Later calls are checked and planned anew. Compiled kernels stay."""
    for store in list(_stores.values()):
        store.clear()
    for cache in prepared, compiled, checked, transfer.copy_program:
        cache.cache_clear()
