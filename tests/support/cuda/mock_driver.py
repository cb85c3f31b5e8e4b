"""The CUDA driver's rules for contexts, memory and capture, and CuPy's pool on top. No kernel runs."""

import contextlib
import ctypes
import itertools
import math
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from numcol.core.axes import contiguous_strides

_ids = itertools.count(1 << 20)  # of contexts and captures: no real driver gets this far
_HEAP_BYTES = 1 << 32
_ADDRESS_WORDS = 8  # a kernel's table starts with its addresses
_PAGE = 512


class Graph:
    def __init__(self, stream, blocking):
        self.id, self.stream, self.blocking = next(_ids), stream, blocking
        self.valid, self.used, self.owned = True, set(), []

    def destroy(self):
        for pointer, destructor in self.owned:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)(pointer)


class Driver:
    """Stands for `cuda.bindings.driver`, whose types it lends. It has one thread, and one GPU."""

    def __init__(self, bindings):
        self._bindings, self._heap = bindings, next(_ids) * _HEAP_BYTES
        self.version, self.capability = 13000, (8, 0)
        self.context_id, self.depth, self.graph = None, 0, None
        self.mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.allocations, self.pinned, self.launches = {}, [], 0  # an allocation is a range, and a name

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(self._bindings, name)
        raise AttributeError(f"the mock lacks {name}")

    def _ok(self, *values):
        return self.CUresult.CUDA_SUCCESS, *values

    def _error(self, name):
        return getattr(self.CUresult, f"CUDA_ERROR_{name}"), None

    def _invalidate(self):
        self.graph.valid = False
        return self._error("STREAM_CAPTURE_UNSUPPORTED")

    def _unsafe(self):
        """The error of a call that only a thread in the relaxed mode may make during a capture."""
        relaxed = self.mode == self.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        return self.graph and not relaxed and self._invalidate()

    def _is_implicit(self, stream):
        return self.graph and self.graph.blocking and stream <= 1

    def _captures(self, stream):
        return bool(self.graph and self.graph.stream == stream)

    def _nothing(self, *arguments):
        return self._ok(0)

    cuDeviceGet = cuFuncSetAttribute = cuEventCreate = cuEventRecord = _nothing
    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = _nothing

    def cuInit(self, flags):
        return self._ok()

    def cuDriverGetVersion(self):
        return self._ok(self.version)

    def cuDeviceGetCount(self):
        return self._ok(1)

    def cuDeviceGetName(self, length, device):
        return self._ok(b"Mock GPU\0")

    def cuDeviceGetAttribute(self, attribute, device):
        values = {"MAJOR": self.capability[0], "MINOR": self.capability[1], "COUNT": 108, "OPTIN": 163 << 10}
        return self._ok(values[attribute.name.split("_")[-1]])

    def cuDevicePrimaryCtxRetain(self, device):
        self.context_id = self.context_id or next(_ids)
        return self._ok(0)  # the one handle that is safe in a real driver, should a block outlive the mock

    def cuCtxGetId(self, context):
        if context or (context is None and not self.depth):
            return self._error("INVALID_CONTEXT")
        return self._ok(self.context_id) if self.context_id else self._error("CONTEXT_IS_DESTROYED")

    def cuCtxGetDevice(self):
        return self._ok(0) if self.depth else self._error("INVALID_CONTEXT")

    def cuCtxPushCurrent(self, context):
        self.depth += 1
        return self._ok()

    def cuCtxPopCurrent(self):
        self.depth -= 1
        return self._ok(0)

    def cuCtxSynchronize(self):
        return self._invalidate() if self.graph else self._ok()

    def cuStreamSynchronize(self, stream):
        if self._captures(stream) or self._is_implicit(stream):
            return self._invalidate()
        return self._unsafe() or self._ok()

    def cuEventSynchronize(self, event):
        return self._unsafe() or self._ok()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode = mode, self.mode
        return self._ok(mode)

    def cuMemAlloc(self, size):
        if error := self._unsafe():
            return error
        return self._ok(self.allocate(size))

    def cuMemFree(self, address):
        if error := self._unsafe():
            return error
        del self.allocations[address]
        return self._ok()

    def cuMemHostAlloc(self, size, flags):
        self.pinned.append(np.zeros(size, np.uint8))
        return self._unsafe() or self._ok(self.pinned[-1].ctypes.data)

    def cuModuleLoadData(self, code):
        return self._unsafe() or self._ok(self.context_id)

    def cuModuleGetFunction(self, module, name):
        return self._ok(module)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self._ok(2)

    def cuLaunchKernelEx(self, configuration, function, table, extra):
        if function != self.context_id:
            return self._error("INVALID_HANDLE")
        stream = int(configuration.hStream)
        if self._is_implicit(stream):
            return self._invalidate()
        words = (ctypes.c_int64 * _ADDRESS_WORDS).from_address(ctypes.c_size_t.from_address(table).value)
        used = {self.allocation_at(word) for word in words if 0 <= word - self._heap < _HEAP_BYTES}
        assert None not in used, "a kernel was given freed memory"
        if self._captures(stream):
            self.graph.used |= used
        self.launches += 1
        return self._ok()

    def cuStreamIsCapturing(self, stream):
        if self._is_implicit(stream):
            return self._error("STREAM_CAPTURE_IMPLICIT")
        return self._ok(self.CUstreamCaptureStatus(self._captures(stream) * (1 if self.valid else 2)))

    def cuStreamGetCaptureInfo(self, stream):
        return self._ok(self.cuStreamIsCapturing(stream)[1], self.graph.id, self.graph, [], [], 0)

    def cuUserObjectCreate(self, pointer, destructor, count, flags):
        assert (count, flags) == (1, self.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        return self._ok((pointer, destructor))

    def cuGraphRetainUserObject(self, graph, owned, count, flags):
        assert (count, flags) == (1, self.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        graph.owned.append(owned)
        return self._ok()

    @property
    def valid(self):
        return not self.graph or self.graph.valid

    def allocate(self, size):
        """The first gap that fits, so that freed addresses come back at once."""
        start, size = self._heap, size + -size % _PAGE
        for taken, _ in sorted(self.allocations.values(), key=lambda each: each[0].start):
            if start + size <= taken.start:
                break
            start = taken.stop
        self.allocations[start] = range(start, start + size), next(_ids)
        return start

    def allocation_at(self, address):
        return next((each for each in self.allocations.values() if address in each[0]), None)

    @property
    def live(self):
        return set(self.allocations.values())

    def reset(self):
        self.context_id, self.allocations = None, {}

    @contextlib.contextmanager
    def capture(self, stream, blocking=False):
        """In the global mode, which is the strictest."""
        self.graph = graph = Graph(stream, blocking)
        try:
            yield graph
        finally:
            self.graph = None
        assert graph.valid, "the capture was invalidated"


def cupy_on(driver):
    """Its pool gives a freed block to the next array of that size, whatever graph has used it."""
    pool, stream = defaultdict(list), SimpleNamespace(ptr=0)

    class Device(contextlib.nullcontext):
        id = 0

    class ndarray:
        device = Device()

        def __init__(self, shape, dtype, memptr):
            self.shape, self.dtype, self.data = shape, np.dtype(dtype), memptr
            self.strides = contiguous_strides(shape, self.dtype.itemsize)

    def empty(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = pool[size].pop() if pool[size] else driver.allocate(size)
        array = ndarray(shape, dtype, SimpleNamespace(ptr=address))
        weakref.finalize(array, pool[size].append, address)
        return array

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(is_hip=False),
        get_current_stream=lambda device=None: stream,
        UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, owner=owner),
        MemoryPointer=lambda memory, offset: SimpleNamespace(ptr=memory.ptr + offset, mem=memory),
    )

    def pooled():
        return {driver.allocation_at(address) for addresses in pool.values() for address in addresses}

    return SimpleNamespace(ndarray=ndarray, empty=empty, cuda=cuda, stream=stream, pool=pool, pooled=pooled)
