"""Runs an operation: finds it a target, brings the arrays to the backend, and calls the kernel."""

import functools
from typing import Any, TypeVar

import numpy as np

from numcol.core import dtypes
from numcol.cuda.runtime import driver
from numcol.ops.columns.operation import Operation
from numcol.runtime import arrays, selector, streams, transfer
from numcol.runtime.arrays import HOST, NUMPY, Array
from numcol.runtime.selector import Backend

Kept = TypeVar("Kept")
_MOST_KEPT = 32  # kernels for one operation: each set of strides has its own


def run(
    operation: Operation,
    source: Array,
    out: Any,
    target: Array | None,
    backend_name: object,
    weights: transfer.Constant | None = None,
) -> Any:
    """`target` is the view of `out`, if there is one."""
    chosen = selector.select(backend_name, source)
    target = target_for(operation.shape, operation.dtype, source, target)
    if 0 not in target.shape:
        if chosen.on_host != (source.device == HOST) or not target.dtype.isnative:
            _run_on_copies(operation, chosen, source, target, weights)
        elif source.device != HOST:
            _run_on_gpu(operation, chosen, source, target, weights, fresh=out is None)
        elif chosen.needs_alignment and not (transfer.is_aligned(source) and transfer.is_aligned(target)):
            _run_on_copies(operation, chosen, source, target, weights)
        else:
            if out is not None and target.overlaps(source):
                source = NUMPY.view(source.numpy().copy(), "source")
            _launch(operation, chosen, source, target, weights, 0)
    return deliver(target, out)


def target_for(shape: tuple[int, ...], dtype: np.dtype, source: Array, out: Array | None) -> Array:
    if out is None:
        return arrays.allocate(shape, dtype, source)
    check_out(shape, dtype, source, out)
    return out


def deliver(target: Array, out: Any) -> Any:
    """What a call returns, once its work is queued."""
    if out is None:
        return target.library.export(target)
    target.library.mark_written(target)
    return out


def remember(kept: dict[Any, Kept], key: Any, value: Kept) -> Kept:
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value
    return value


def check_out(shape: tuple[int, ...], dtype: np.dtype, source: Array, out: Array) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {out.shape}")
    if dtypes.native(out.dtype) != dtype:
        raise TypeError(f"out must have dtype {dtype}; got {out.dtype}")
    if out.device != source.device:
        raise ValueError(f"out must be on {source.where}, like the input; got an array on {out.where}")
    out.library.check_writable(out, "out")
    if _repeats_memory(out.shape, out.strides, out.dtype.itemsize):
        raise ValueError(
            "out must have memory of its own for every element; "
            f"got shape {out.shape} with strides {out.strides}"
        )


@functools.lru_cache(maxsize=256)
def _repeats_memory(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """True for broadcast and sliding views. False proves that no two elements meet."""
    covered = itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False


def _launch(
    operation: Operation,
    chosen: Backend,
    source: Array,
    target: Array,
    weights: transfer.Constant | None,
    stream: int,
) -> None:
    addresses = source.address | target.address | 16
    key = chosen, source.strides, target.strides, addresses & -addresses, source.device
    kernel = operation.kernels.get(key) or remember(operation.kernels, key, operation.build(*key))
    kernel(source.address, target.address, weights.address(source.device, stream) if weights else 0, stream)


def _run_on_gpu(
    operation: Operation,
    chosen: Backend,
    source: Array,
    target: Array,
    weights: transfer.Constant | None,
    fresh: bool,
) -> None:
    direct = transfer.is_aligned(source) and (fresh or can_write(chosen, [source], target))

    def launch(stream: int) -> None:
        if direct:
            _launch(operation, chosen, source, target, weights, stream)
        else:
            _run_on_copies(operation, chosen, source, target, weights)

    if fresh:
        launch(source.library.stream(source))
    else:
        streams.run_in_order(source, [target], launch)


def can_write(chosen: Backend, inputs: list[Array], target: Array) -> bool:
    """Whether the backend can write straight into an `out`."""
    if not target.dtype.isnative or (chosen.needs_alignment and not transfer.is_aligned(target)):
        return False
    return not any(map(target.overlaps, inputs))


def _run_on_copies(
    operation: Operation, chosen: Backend, source: Array, target: Array, weights: transfer.Constant | None
) -> None:
    """For arrays that the backend cannot use where they are. It returns when the work is done."""
    if chosen.on_host:
        inputs = NUMPY.view(transfer.to_numpy(source), "source")
        if chosen.needs_alignment and not transfer.is_aligned(inputs):
            inputs = NUMPY.view(inputs.owner.copy(), "source")
        start = transfer.to_numpy(target).astype(operation.dtype) if operation.accumulate else None
        result = NUMPY.view(np.empty(target.shape, operation.dtype) if start is None else start, "result")
        _launch(operation, chosen, inputs, result, weights, 0)
        transfer.copy(result, target)
        return
    device = driver.current_device() if source.device == HOST else source.device
    inputs, result = (
        transfer.empty(array.shape, dtypes.native(array.dtype), device) for array in (source, target)
    )
    transfer.copy(source, inputs)
    if operation.accumulate:
        transfer.copy(target, result)
    _launch(operation, chosen, inputs, result, weights, driver.PER_THREAD_STREAM)
    transfer.copy(result, target)
