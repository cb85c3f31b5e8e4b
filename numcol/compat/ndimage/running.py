"""Runs a filter. A function *translates* SciPy's arguments into steps, which are kept for later calls."""

import functools
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.compat.ndimage import steps
from numcol.compat.ndimage.precision import Task
from numcol.compat.ndimage.steps import Step
from numcol.core import dtypes
from numcol.core.arguments import is_tracer
from numcol.core.dtypes import FLOAT64
from numcol.core.window import Shape
from numcol.interop import routing
from numcol.runtime import arrays, dispatch, transfer

_OWN_KEYS = frozenset({int, str, type(None)})
_MOST_COPIED = 1 << 12  # elements: copying so few to `output` takes less time than checking it for a kernel
_bits = struct.Struct("d").pack


def _key(value: Any) -> Any:
    """Equal only for values that no translation can tell apart. Any unusual value equals no other."""
    kind = type(value)
    if kind is float:
        return _bits(value)
    if kind is tuple or kind is list:
        return tuple([each if type(each) in _OWN_KEYS else _key(each) for each in value])
    if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        return kind, value.dtype, value.shape, value.tobytes()
    return (kind, repr(value)) if kind in (bool, complex, range) else object()


@functools.lru_cache(maxsize=64)
def _kept(*key: Any) -> list[Step]:
    """Empty until a call fills it."""
    return []


def _described(value: Any, name: str) -> tuple[Any, Shape, np.dtype, np.dtype]:
    """An array as its library has it, its shape and dtype, and the widest float of that library."""
    if arrays.is_dask(value := arrays.data_of(value, name)):
        from numcol.interop.dask.inputs import outline

        array = outline(value, name)
    elif arrays.is_tensor(value):
        return value, tuple(map(int, value.shape)), dtypes.as_dtype(value.dtype), FLOAT64
    elif is_tracer(value):
        return value, value.shape, value.dtype, arrays.own_dtype(value, FLOAT64)
    elif (array := arrays.view(value, name)).library is arrays.NUMPY:
        value = array.owner
    return value, array.shape, array.dtype, array.library.default_dtype(FLOAT64)


def _requested(output: Any, shape: Shape) -> tuple[Any, np.dtype]:
    """The array to fill, if there is one, and the dtype."""
    if type(output) is np.ndarray:
        own, dtype = output.shape, dtypes.native(output.dtype)
    elif isinstance(output, type | np.dtype | str) or type(output).__name__ == "dtype":
        return None, dtypes.as_dtype(output)
    elif not hasattr(output, "shape") and not hasattr(output, "__cuda_array_interface__"):
        raise TypeError(f"output must be an array or a dtype; got {type(output).__name__}")
    else:
        _, own, dtype, _ = _described(output, "output")
    if own != shape:
        raise RuntimeError(f"output must have the input's shape {shape}; got {own}")
    return output, dtypes.native(dtype)


def _translated(
    translate: Callable[..., Sequence[Step]], task: Task, arguments: Sequence[Any]
) -> Sequence[Step]:
    for name, dtype in ("input", task.dtype), ("output", task.result):
        try:
            dtypes.check_summable(name, dtype)
        except TypeError as error:
            raise RuntimeError(*error.args) from None
    found = translate(task, *arguments)
    return [steps.Empty(task.shape, found[-1].dtype)] if 0 in task.shape else found


def _note_complex(output: Any, out: Any, wanted: np.dtype) -> None:
    if isinstance(output, str) or out is not None:
        raise RuntimeError(f"output must have a complex dtype, as the input or the weights do; got {wanted}")
    warnings.warn("promoting specified output dtype to complex", UserWarning, stacklevel=4)


def _reshaped(image: Any, shape: Shape) -> Any:
    if not hasattr(image, "bind"):
        return image.reshape(shape)
    # Numba's device arrays reshape without regard to the order of their memory, and forget their stream.
    if not image.is_c_contiguous():
        raise ValueError(f"input, a Numba device array of {image.ndim} axes, must be C-contiguous")
    return image.reshape(shape).bind(image.stream)


def _copy(result: Any, out: Any) -> Any:
    if type(result) is type(out) is np.ndarray and out.flags.writeable:
        np.copyto(out, result)
        return out
    if arrays.is_dask(result):
        raise TypeError("output cannot receive a lazy result: use the result's store or to_zarr")
    source, target = arrays.view(result, "input"), arrays.view(out, "output")
    arrays.check_out(source.shape, source.dtype, source, target)
    transfer.copy(source, target)
    return dispatch.deliver(target, out)


def filtered(
    translate: Callable[..., Sequence[Step]],
    image: Any,
    output: Any,
    arguments: Sequence[Any],
    live: Any = None,
) -> Any:
    """`translate(task, *arguments)` makes every check of the arguments. The steps get `live`."""
    if routing.is_compiling():
        return routing.outside_graph(filtered, translate, image, output, arguments, live)
    if type(image) is np.ndarray:
        shape, dtype, widest = image.shape, image.dtype, FLOAT64
    else:
        image, shape, dtype, widest = _described(image, "input")
    out, wanted = (None, None) if output is None else _requested(output, shape)
    found = _kept(translate, shape, dtype, wanted, widest, _key(arguments))
    if not found:
        dtype = dtypes.native(dtype)
        found[:] = _translated(
            translate, Task(shape, dtype, dtype if wanted is None else wanted, widest), arguments
        )
    last, current = found[-1], shape
    if wanted is not None and wanted != last.dtype:
        _note_complex(output, out, wanted)
    is_copied = out is not None and (
        last.shape != shape or 0 in shape or (type(image) is np.ndarray and image.size <= _MOST_COPIED)
    )
    for step in found:
        if step.shape != current:
            image = _reshaped(image, current := step.shape)
        image = step(image, out if step is last and not is_copied else None, live)
    if current != shape:
        image = _reshaped(image, shape)
    return _copy(image, out) if is_copied else image
