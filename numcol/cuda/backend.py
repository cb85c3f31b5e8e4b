"""The GPU backend. It launches through the driver, which takes a fifth of the time of a `cuda.jit` call."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from numcol.cuda import paths
from numcol.cuda.columns.selection import im2col_at_other_sizes
from numcol.cuda.conv.igemm.tensor_maps import MAP_WORDS
from numcol.cuda.runtime import cufft, driver, graphs, memory, toolkit
from numcol.cuda.runtime.driver import check
from numcol.cuda.runtime.launch import Bound, Launch, Limits, Runtime, Variant, limits_of
from numcol.internals.numba import compiler_lock
from numcol.jit import cache
from numcol.jit.collection import no_garbage_collection
from numcol.ops.algorithm import Algorithm
from numcol.ops.program import Program

# Streams, and sets of addresses, for which a kernel keeps its launch: allocators reuse theirs, and a deep
# network has dozens of layers that share a kernel.
_MOST_READY = 64


def cache_key(variant: Variant, capability: tuple[int, int]) -> str:
    return repr(("cuda", variant, capability, toolkit.installed().key))


def machine_code(variant: Variant, capability: tuple[int, int]) -> bytes:
    key = cache_key(variant, capability)
    code = cache.read(key) if variant.cached else None
    if code is None:
        with compiler_lock, no_garbage_collection():
            from numcol.cuda.runtime import toolchain

            ptx = toolchain.to_ptx(variant.build(), capability, variant.table_words)
            code = toolchain.assemble(toolchain.streaming(ptx) if variant.streams else ptx, capability)
        if variant.cached:
            cache.write(key, code)
    return code


@functools.cache
def _function(variant: Variant, device: int, gpu: driver.Device) -> Any:
    """`gpu` is another after a reset, which unloads every kernel."""
    code = machine_code(variant, gpu.capability)
    with driver.using(device) as cuda:
        function = check(cuda.cuModuleGetFunction(check(cuda.cuModuleLoadData(code)), b"kernel"))
        allowed = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cuda.cuFuncSetAttribute(function, allowed, gpu.most_shared_bytes))
        if variant.carveout:
            preferred = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            check(cuda.cuFuncSetAttribute(function, preferred, variant.carveout))
    return function


def limits(device: int) -> Limits:
    return limits_of(driver.device(device))


def bind(launch: Launch, device: int) -> Bound:
    gpu = toolkit.usable(device)
    function = _function(launch.variant, device, gpu)
    threads, shared, context_id = launch.threads, launch.shared_bytes, gpu.context_id
    with driver.using(device) as cuda:
        resident = check(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
    grid = launch.blocks(resident * gpu.multiprocessors), threads, shared, launch.early and gpu.overlaps
    on_stream = functools.lru_cache(_MOST_READY)(functools.partial(driver.configuration, *grid))
    words = launch.table()[: -len(launch.maps) * MAP_WORDS or None]
    records = struct.pack(f"<{len(words)}q", *words)
    pack_addresses = struct.Struct(f"<{launch.first_record}q").pack
    id_of, is_capturing, launch_kernel = cuda.cuCtxGetId, cuda.cuStreamIsCapturing, cuda.cuLaunchKernelEx
    has_none_of_ours = memory.blocks.keys().isdisjoint
    after_reset = functools.cache(lambda gpu: bind(launch, device))

    @functools.lru_cache(_MOST_READY)
    def parameters(*addresses: int) -> ctypes.c_char_p:
        maps = [described.encode(addresses) for described in launch.maps]
        return ctypes.c_char_p(b"".join([pack_addresses(*launch.addresses(addresses)), records, *maps]))

    def kernel(addresses: Sequence[int], stream: int) -> None:
        if id_of(None)[1] != context_id:  # of the current context
            with driver.using(device):
                if (now := driver.device(device)) == gpu:
                    return kernel(addresses, stream)
                memory.check_alive(addresses)
                return after_reset(now)(addresses, stream)
        if stream > driver.LEGACY_STREAM and not has_none_of_ours(addresses) and is_capturing(stream)[1]:
            graphs.hold(addresses, device, stream)
        table = parameters(*addresses)  # a name keeps it alive, should another thread evict it
        if (answer := launch_kernel(on_stream(stream), function, ctypes.addressof(table), 0))[0]:
            check(answer)
        return None

    return kernel


class Cuda:
    on_host = False
    is_gpu = True
    needs_alignment = True

    def describe(self) -> str:
        gpu = toolkit.any_usable()
        return (
            f"{gpu.name}, compute capability {gpu.capability[0]}.{gpu.capability[1]}, {toolkit.installed()}"
        )

    def program(self, name: str, plan: Any, algorithm: Algorithm, device: int) -> Program:
        if name == "im2col":
            for variant in im2col_at_other_sizes(plan.loops, plan.alignment):
                _function(variant, device, toolkit.usable(device))
        runtime = Runtime(
            functools.partial(bind, device=device),
            functools.partial(cufft.transform, device),
            lambda source, target, size, stream: memory.download(source, target, size, device, stream),
            lambda source, target, size, stream: memory.upload(source, target, size, device, stream),
        )
        return paths.program(name, plan, algorithm, limits(device), runtime)


BACKEND = Cuda()
