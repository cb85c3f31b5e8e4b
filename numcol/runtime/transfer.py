"""Copies between arrays of any strides, on the host or on a GPU. Each is over when it returns."""

import functools
import math
from typing import Any, TypeVar

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.window import Shape
from numcol.cuda.runtime import driver, graphs, memory
from numcol.ops.columns.operation import Im2col
from numcol.ops.columns.plan import Im2colPlan, copy_plan
from numcol.ops.operation import Operation
from numcol.ops.program import Program
from numcol.runtime.arrays import HOST, NUMPY, Array, Library


class _OwnMemory(Library):
    idle = True

    def stream(self, array: Array) -> int:
        memory.check_alive([array.address])
        return driver.PER_THREAD_STREAM

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, like: Array) -> Array:
        return empty(shape, dtype, like.device)


OWN = _OwnMemory()
Kept = TypeVar("Kept")
_MOST_KEPT = 32


def remember(kept: dict[Any, Kept], key: Any, value: Kept) -> Kept:
    """Keeps a small cache small."""
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value
    return value


def empty(shape: tuple[int, ...], dtype: np.dtype, device: int) -> Array:
    """A contiguous array for numcol's own use."""
    if device == HOST:
        return NUMPY.view(np.empty(shape, dtype), "copy")
    size = math.prod(shape) * dtype.itemsize
    graphs.release_ended()
    try:
        block = memory.DeviceBlock(size, device)
    except MemoryError:
        raise MemoryError(f"cuda:{device} has no room for {dtype} of shape {shape}, {size:,} bytes") from None
    return Array(block, OWN, block.address, shape, contiguous_strides(shape, dtype.itemsize), dtype, device)


def is_aligned(array: Array) -> bool:
    """Whether a GPU can load its elements whole."""
    bits = array.address
    for stride in array.strides:
        bits |= stride
    return bits % array.dtype.itemsize == 0


@functools.lru_cache(maxsize=64)
def copy_program(
    shape: Shape, source: Shape, target: Shape, itemsize: int, alignment: int, device: int
) -> Program:
    """Between two sets of strides. Elements that are not aligned go byte by byte."""
    from numcol.cuda import backend as gpu  # the real one, even where "cuda" names the simulator

    unit = 1 if math.gcd(alignment, *source, *target) % itemsize else itemsize
    loops = copy_plan((*shape, itemsize // unit), (*source, unit), (*target, unit), unit)
    return gpu.BACKEND.program(
        Im2col.name, Im2colPlan(loops, bytes(unit), alignment), Im2col.algorithm, device
    )


def queue_copy(source: Array, target: Array, stream: int) -> None:
    """Within the host, or one GPU. There, unlike the others, it returns at once."""
    if target.device == HOST:
        np.copyto(target.numpy(), source.numpy())
        return
    sizes = source.dtype.itemsize, min(source.alignment, target.alignment)
    program = copy_program(source.shape, source.strides, target.strides, *sizes, source.device)
    program.run([source.address, 0, target.address, 0, 0], stream)


def _copy_on_gpu(source: Array, target: Array) -> None:
    stream = target.library.stream(target)
    for each in {stream, source.library.stream(source)}:
        driver.synchronize(source.device, each)
    queue_copy(source, target, stream)
    driver.synchronize(target.device, stream)


def _is_contiguous(array: Array) -> bool:
    return array.numpy().flags.c_contiguous and array.dtype.isnative


def copy(source: Array, target: Array) -> None:
    """The two have the same shape, and the same dtype but for byte order."""
    if 0 in source.shape:
        return
    if source.device == target.device == HOST:
        queue_copy(source, target, 0)
    elif source.device == target.device:
        _copy_on_gpu(source, target)
    elif not (_is_contiguous(source) and _is_contiguous(target)):
        loose = target if _is_contiguous(source) else source
        shape, dtype = loose.shape, dtypes.native(loose.dtype)
        packed = empty(shape, dtype, loose.device)
        copy(source, packed)
        copy(packed, target)
    else:
        size = math.prod(source.shape) * source.dtype.itemsize
        there, move = (target, memory.upload) if source.device == HOST else (source, memory.download)
        move(source.address, target.address, size, there.device, there.library.stream(there))


def copied(array: Array, device: int) -> Array:
    """A contiguous copy, which no library's stream has a claim on."""
    duplicate = empty(array.shape, dtypes.native(array.dtype), device)
    copy(array, duplicate)
    return duplicate


def beside(array: Array, first: Array) -> Array:
    """A copy on the device of `first`, from the pool of its library, which frees it in stream order."""
    shape, dtype = array.shape, array.dtype
    dtypes.check_movable("at", dtype)
    if first.device == HOST:
        return copied(array, HOST)
    block = first.library.empty((math.prod(shape) * dtype.itemsize,), np.dtype(np.uint8), first)
    strides = contiguous_strides(shape, dtype.itemsize)
    moved = Array(block.owner, block.library, block.address, shape, strides, dtype, first.device)
    copy(array if array.device == HOST else copied(array, HOST), moved)
    return moved


def to_numpy(array: Array) -> np.ndarray:
    """An array's values on the host: the array itself if it is there."""
    if array.library is NUMPY:
        return array.owner
    return (array if array.device == HOST else copied(array, HOST)).numpy()


class Constant:
    """A small host array, with a copy on each GPU that has used it."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = NUMPY.view(values, "values")
        self._copies: dict[int, Array] = {}  # by the id of the GPU's context, which a reset changes

    def on(self, device: int) -> Array:
        if device == HOST:
            return self._values
        key = driver.device(device).context_id
        if key not in self._copies:
            self._copies.setdefault(key, copied(self._values, device))
        return self._copies[key]


def constant(operation: Operation, given: np.ndarray | None) -> Constant:
    """Recent ones are kept, so that a loop checks and uploads its values once."""
    return _constant_of(operation, None if given is None else (given.shape, given.dtype, given.tobytes()))


def kept_copy(array: Array, device: int) -> Array:
    """Of a small 1-D array. Recent ones are kept, by their values."""
    return _constant(to_numpy(array).tobytes(), array.dtype).on(device)


@functools.lru_cache(maxsize=16)
def _constant_of(operation: Any, given: Any) -> Constant:
    values = operation.constant(given and np.ndarray(*given))
    return _constant(values.tobytes(), values.dtype)


@functools.lru_cache(maxsize=16)
def _constant(data: bytes, dtype: np.dtype) -> Constant:
    return Constant(np.frombuffer(data, dtype).copy())
