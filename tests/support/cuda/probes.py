"""Kernels of one block that exercise one primitive, and their launch on a twin or on a GPU."""

import functools
import uuid

import numpy as np

from numcol.cuda import backend as cuda_backend
from numcol.cuda import simulator
from numcol.cuda.conv.igemm.tensor_maps import MAP_WORDS
from numcol.cuda.primitives import dependent_launch, tensor_cores, vectors
from numcol.cuda.primitives.int32 import i32
from numcol.cuda.primitives.loops import rolled
from numcol.cuda.runtime import driver, memory, toolchain
from numcol.cuda.runtime.launch import Launch
from numcol.cuda.runtime.toolchain import cuda
from numcol.cuda.twins.gpus import GPUS
from numcol.jit.primitives import inlined
from numcol.jit.tables import SOURCE, TARGET, WEIGHTS, word

FIRST_NUMBER, MAP_AT = 4, 16  # in the table
_SHARED_BYTES = 3
_load, _store, _load_shared, _store_shared = vectors.accesses(4, 4)
_new_chunk = vectors.unit_registers(4, 4)


@inlined()
def number(table, index):
    return i32(word(table, FIRST_NUMBER + index))


@inlined()
def array_address(table):
    return word(table, WEIGHTS)


@inlined()
def _copy_shared(table, thread, threads, inwards):
    chunk, size = _new_chunk(), i32(word(table, _SHARED_BYTES))
    for turn in rolled((size // 16 - thread + threads - 1) // threads):
        at = (turn * threads + thread) * 16
        if inwards:
            _load(chunk, 0, word(table, SOURCE) + at, True)
            _store_shared(chunk, 0, at)
        else:
            _load_shared(chunk, 0, at)
            _store(chunk, 0, word(table, TARGET) + at, True)


class Probe:
    """Stands for a `Variant`. Between a fill of shared memory and its dump, one thread runs `start(table)`,
    and then all run `body(table, thread)`."""

    table_words, cached = MAP_AT + MAP_WORDS, False

    def __init__(self, body, threads, capability=(9, 0), publishes=True, start=None):
        self.threads, self.capability, self._name = threads, capability, uuid.uuid4().hex
        body, start = inlined(self._name)(body), inlined(self._name, 0)(start or (lambda table: None))
        proxy_fence = (
            tensor_cores.proxy_fence if capability == (9, 0) and publishes else inlined()(lambda: None)
        )

        def kernel(table):
            thread = i32(cuda.threadIdx.x)
            if not dependent_launch.await_earlier_kernels():
                return
            _copy_shared(table, thread, i32(threads), True)
            proxy_fence()
            cuda.syncthreads()
            if thread == 0:
                start(table)
            cuda.syncthreads()
            body(table, thread)
            cuda.syncthreads()
            _copy_shared(table, thread, i32(threads), False)

        self.build = functools.cache(lambda: toolchain.jit(kernel, threads, 1))

    def __repr__(self):
        return self._name


def _aligned(values):
    values = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    raw = np.empty(values.size + 256, np.uint8)
    made = raw[-raw.ctypes.data % 256 :][: values.size]
    made[:] = values
    return made


def run(on_gpu, probe, shared, numbers=(), array=(0,), tensor_map=None):
    """Returns the bytes of shared memory afterwards."""
    arrays = [_aligned(each) for each in (shared, shared, array)]
    size, maps = arrays[SOURCE].size, (tensor_map,) * bool(tensor_map)
    launch = Launch(probe, 1, probe.threads, size, [size, *map(int, numbers)], maps=maps)
    if on_gpu:
        device = driver.current_device()
        blocks = [memory.DeviceBlock(each.size, device) for each in arrays]
        for each, block in zip(arrays, blocks, strict=True):
            memory.upload(each.ctypes.data, block.address, each.size, device, 0)
        cuda_backend.bind(launch, device)([block.address for block in blocks], 0)
        memory.download(blocks[TARGET].address, arrays[TARGET].ctypes.data, size, device, 0)
    else:
        twin = simulator.SimulatedGpu(GPUS["{}.{}".format(*probe.capability)])
        addresses, ranges = [each.ctypes.data for each in arrays], [(0, each.size) for each in arrays]
        with simulator.confined(addresses, [*enumerate(ranges)], [TARGET]):
            twin.execute(launch, addresses)
    return arrays[TARGET]


def swizzle(offsets, span):
    """The manual's patterns: the bits that count rows of 128 bytes flip those that count chunks of 16."""
    return offsets ^ (offsets >> 7 & {32: 1, 64: 3, 128: 7}[span]) << 4
