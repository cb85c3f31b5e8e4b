"""Where patches are cut and blended: a device, the backend that runs there, and memory to work in."""

import functools
import math
import operator
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.window import Shape
from numcol.cpu.runtime import threads
from numcol.cuda.runtime import driver, memory
from numcol.ops.program import Program
from numcol.runtime import arrays, call, dispatch, selector, streams, transfer
from numcol.runtime.arrays import HOST, Array
from numcol.runtime.workspace import BYTE
from numcol.tiling import views

_MOST_HEAP_BYTES = 64 << 20  # a larger slab on the host is a temporary file


class Site:
    """It is the device of the batches, unless a backend that is named cannot work there."""

    def __init__(self, like: Array, backend: Any) -> None:
        self.like, self.name, self.backend = like, backend, selector.select(backend, like)
        if self.backend.on_host == (like.device == HOST):
            anchor = like
        else:
            anchor = (
                dispatch.ON_HOST
                if self.backend.on_host
                else transfer.empty((1,), BYTE, driver.current_device())
            )
        self.anchor, self.device = views.whole(anchor), anchor.device
        self.compiler = call.BackendCompiler(self.backend, self.device)
        self._call: Callable[..., Any] = operator.call

    def make_way(self) -> None:
        """For a store's codecs: from now on, the CPU's kernels stay on the calling thread."""
        self._call = threads.without_pool

    def reaches(self, array: Array) -> bool:
        """Whether kernels can use an array where it is."""
        aligned = not self.backend.needs_alignment or transfer.is_aligned(array)
        return array.device == self.device and array.dtype.isnative and aligned

    def taken(self, array: Array) -> Array:
        """The array, or a copy that kernels can use."""
        if self.reaches(array):
            return views.whole(array)
        there = self.empty(array.shape, dtypes.native(array.dtype))
        transfer.copy(array, there)
        return there

    def empty(self, shape: Sequence[int], dtype: np.dtype, may_page: bool = False) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if may_page and self.device == HOST and size > _MOST_HEAP_BYTES:
            with tempfile.TemporaryFile() as file:
                block = views.of_numpy(np.memmap(file, BYTE, "w+", shape=size))
        else:  # as bytes, since a library may lack the dtype
            arrays.check_room("a region", tuple(shape), dtype, self.anchor)
            block = self.anchor.library.empty((max(size, 1),), BYTE, self.anchor)
        return views.reshaped(views.retyped(block, dtype), shape)

    def for_user(self, shape: Shape, dtype: np.dtype) -> Array:
        """Memory that kernels fill, and that is then `handed` to a function of the user's."""
        arrays.check_room("a batch", shape, dtype, self.like)
        is_there = self.like.device == self.device
        return arrays.allocate(shape, dtype, self.like) if is_there else self.empty(shape, dtype)

    def handed(self, array: Array) -> Any:
        if array.device != self.like.device:
            transfer.copy(array, array := arrays.allocate(array.shape, array.dtype, self.like))
        return array.library.export(array)

    def table(self, values: np.ndarray) -> Array:
        """For kernels to read. The host does not wait for a GPU's earlier work."""
        source = views.of_numpy(np.ascontiguousarray(values))
        if self.device == HOST:
            return source
        there = self.empty(source.shape, values.dtype)
        upload = functools.partial(
            memory.queue_upload, source.address, there.address, values.nbytes, self.device
        )
        streams.run_in_order(self.anchor, [there], upload)
        return there

    def run(self, program: Program, addresses: Sequence[int], *others: Array) -> None:
        """`others` are the arrays that may belong to another stream."""
        if self.device == HOST:
            self._call(program.run, addresses, 0)
        else:
            streams.run_in_order(self.anchor, others, functools.partial(program.run, addresses))

    def dispatch(self, kind: Any, spec: Any, given: Sequence[Any], out: Array) -> None:
        self._call(dispatch.run, kind, spec, given, None, out, self.name)

    def copy(self, source: Array, target: Array) -> None:
        """Within a GPU the work is only queued."""
        if source.device == target.device != HOST and 0 not in target.shape:
            queue = functools.partial(transfer.queue_copy, source, target)
            streams.run_in_order(self.anchor, [source, target], queue)
        else:
            transfer.copy(source, target)

    def mark(self) -> Any:
        """An event, which is reached when the work that is now queued on a GPU is done."""
        return driver.record(self.device, self.anchor.library.stream(self.anchor))
