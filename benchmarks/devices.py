"""What differs between the CPU and the GPU: arrays, the floor, the clock and the memory gauge.

Data is held in PyTorch's tensors on both. On the CPU, numcol gets NumPy's views of them.
"""

import contextlib
import ctypes
import functools
import importlib
import math
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numba
import numpy as np
import torch

from benchmarks import timing
from benchmarks.cases import Shape
from benchmarks.timing import Call, Peer

# Inputs are whole numbers from 1 to this: none looks like padding, and 64 of them sum exactly in float16.
_LARGEST_VALUE = 31
_PERIOD = 1_000_003  # drawing every value would outlast the timing; a prime period matches no stride


@numba.njit(parallel=True)
def _threaded_copy(source: np.ndarray, target: np.ndarray) -> None:
    for index in numba.prange(source.size):
        target[index] = source[index]


_memcpy = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 3)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value
)


@numba.njit(parallel=True)
def _threaded_memcpy(source: np.ndarray, target: np.ndarray, threads: int) -> None:
    """The C library writes a large copy past the cache."""
    for share in numba.prange(threads):
        start, stop = (
            source.nbytes * np.int64(share) // threads,
            source.nbytes * np.int64(share + 1) // threads,
        )
        _memcpy(np.int64(target.ctypes.data) + start, np.int64(source.ctypes.data) + start, stop - start)


class Cpu:
    name = "cpu"
    array_peer = "NumPy"

    def __init__(self) -> None:
        torch.set_num_threads(numba.get_num_threads())
        self.xp: ModuleType | None = np
        self._values = np.random.default_rng(0).integers(1, _LARGEST_VALUE + 1, _PERIOD)

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.from_numpy(np.empty(shape, dtype))

    def random(self, shape: Shape, dtype: str) -> torch.Tensor:
        size = math.prod(shape)
        values = np.empty((math.ceil(size / _PERIOD), min(size, _PERIOD)), dtype)
        values[:] = self._values[:size].astype(dtype)
        return torch.from_numpy(values.reshape(-1)[:size].reshape(shape))

    def for_numcol(self, tensor: torch.Tensor) -> Any:
        return tensor.numpy()

    for_array_peer = for_numcol

    def copies(self, moved_bytes: int) -> dict[str, Call]:
        source = self.random((moved_bytes // 8,), "float32").numpy()
        target = np.empty_like(source)
        copies = {
            "prange": functools.partial(_threaded_copy, source, target),
            "memcpy": functools.partial(_threaded_memcpy, source, target, numba.get_num_threads()),
        }
        for copy in copies.values():
            copy()
        return copies

    def time(self, ours: dict[str, Call], peers: dict[str, Peer]) -> dict[str, float]:
        return timing.race(ours, peers)

    def time_evenly(self, calls: dict[str, Call]) -> dict[str, float]:
        return timing.even_race(calls)

    def peak_bytes(self, call: Call) -> int:
        tracemalloc.start()
        try:
            with ThreadPoolExecutor(1) as fresh:  # a thread that has called before keeps its scratch memory
                fresh.submit(call).result()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def synchronize(self) -> None:
        pass

    def release(self) -> None:
        pass


def _on_pytorchs_stream(call: Call) -> None:
    """For CuPy, so that a graph captures it."""
    with sys.modules["cupy"].cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        call()


class Cuda:
    name = "cuda"
    array_peer = "CuPy"

    def __init__(self) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False

    @functools.cached_property
    def xp(self) -> ModuleType | None:
        with contextlib.suppress(ImportError):
            return importlib.import_module("cupy")
        return None

    def empty(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")

    def random(self, shape: Shape, dtype: str) -> torch.Tensor:
        return self.empty(shape, dtype).random_(1, _LARGEST_VALUE + 1)

    def for_numcol(self, tensor: torch.Tensor) -> Any:
        return tensor

    def for_array_peer(self, tensor: torch.Tensor) -> Any:
        return sys.modules["cupy"].asarray(tensor)

    def copies(self, moved_bytes: int) -> dict[str, Call]:
        source = self.random((moved_bytes // 8,), "float32")
        target = torch.empty_like(source)
        return {"copy_": lambda: target.copy_(source), "mul": lambda: torch.mul(source, 1, out=target)}

    def time(self, ours: dict[str, Call], peers: dict[str, Peer]) -> dict[str, float]:
        calls = ours | {name: peer.call for name, peer in peers.items()}
        if self.array_peer in calls:
            calls[self.array_peer] = functools.partial(_on_pytorchs_stream, calls[self.array_peer])
        return {name: timing.graph_time(call) for name, call in calls.items()}

    def time_evenly(self, calls: dict[str, Call]) -> dict[str, float]:
        return self.time(calls, {})

    def peak_bytes(self, call: Call) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()


Device = Cpu | Cuda
DEVICES = {"cpu": Cpu, "cuda": Cuda}
