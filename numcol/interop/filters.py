"""Joins the 1-D filters of a separable convolution into one array, in their own library."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import is_tracer
from numcol.core.window import MAX_RANK, Shape, is_sequence
from numcol.jit.arithmetic import promote
from numcol.runtime import arrays, transfer

_IDENTITY = np.ones(1, bool)  # it changes no dtype


def _on_host(given: Any, name: str) -> np.ndarray:
    values = transfer.to_numpy(arrays.read(given, name))
    dtypes.check_summable(name, values.dtype)
    return values


def _tensors(parts: dict[str, Any]) -> Any:
    from numcol.runtime.arrays.torch import as_tensor, dtype_of, torch_dtype

    tensors = {name: as_tensor(part, name) for name, part in parts.items()}
    dtype = torch_dtype(functools.reduce(promote, map(dtype_of, tensors.values(), tensors)))
    device = max((tensor.device for tensor in tensors.values()), key=lambda device: device.type != "cpu")
    return sys.modules["torch"].cat([tensor.to(device, dtype) for tensor in tensors.values()])


def _traced(parts: dict[str, Any]) -> Any:
    from numcol.interop.jax.route import as_array

    found = list(map(as_array, parts.values(), parts))
    dtype = arrays.own_dtype(found[0], functools.reduce(promote, (each.dtype for each in found)))
    return sys.modules["jax.numpy"].concatenate([each.astype(dtype) for each in found])


def _concatenated(parts: dict[str, Any]) -> Any:
    first, *others = given = list(parts.values())
    if not others:
        return first
    if any(map(arrays.is_tensor, given)):
        return _tensors(parts)
    if any(map(is_tracer, given)):
        return _traced(parts)
    is_cupy = isinstance(first, getattr(sys.modules.get("cupy"), "ndarray", ()))
    if is_cupy and all(type(part) is type(first) for part in others):
        return np.concatenate(given)  # which NumPy hands to CuPy
    values = list(map(_on_host, given, parts))
    dtype = functools.reduce(promote, (each.dtype for each in values))
    return np.concatenate(values, dtype=dtype, casting="unsafe")


def joined(weights: Sequence[Any]) -> tuple[Any, Shape, Shape]:
    """The array, and the start and length of each axis's filter in it. An axis without one has length 0."""
    if not is_sequence(weights):
        raise TypeError(
            f"weights must be a sequence of 1-D arrays, one for each spatial axis; got {weights!r}"
        )
    if not 1 <= len(weights) <= MAX_RANK:
        raise ValueError(
            f"weights must have one 1-D array for each of 1 to {MAX_RANK} spatial axes, as in (taps, taps); "
            f"got {len(weights)} entries"
        )
    parts: dict[str, Any] = {}
    places: dict[int, tuple[int, int]] = {id(None): (0, 0)}
    weights, total = list(weights), 0  # the list keeps the rows of a 2-D array, and so their ids
    for index, given in enumerate(weights):
        if id(given) not in places:
            name = f"weights[{index}]"
            parts[name] = taps = given if hasattr(given, "shape") else _on_host(given, name)
            if len(taps.shape) != 1 or not taps.shape[0]:
                raise ValueError(
                    f"{name} must be None or a 1-D array with a tap or more, as in weights=(taps, taps); "
                    f"got shape {tuple(taps.shape)}"
                )
            places[id(given)] = total, int(taps.shape[0])
            total += int(taps.shape[0])
    starts, lengths = zip(*[places[id(given)] for given in weights], strict=True)
    return (_concatenated(parts), starts, lengths) if parts else (_IDENTITY, starts, (1, *lengths[1:]))
