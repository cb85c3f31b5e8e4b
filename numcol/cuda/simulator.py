"""The simulator backend: the GPU's planners and kernel source, run in Python on host memory.

Every access is checked against the bounds of its array and for alignment. By default the blocks are tiny, and
Numba's simulator runs them. With NUMCOL_SIMULATE they are a real GPU's, and `twins` runs them.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Container, Iterator, Sequence
from typing import Any

from numcol.core.errors import BackendError, check_choice
from numcol.cuda import paths
from numcol.cuda.conv.igemm.tensor_maps import MAP_WORDS
from numcol.cuda.runtime.launch import Bound, Launch, Limits, Runtime, limits_of
from numcol.cuda.twins import block, cufft
from numcol.cuda.twins.gpus import GPUS, Gpu
from numcol.jit import memory
from numcol.ops.algorithm import Algorithm, Array
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import FIRST_OPERAND, PACKED, RESULT, WEIGHT, WORKSPACE, Addresses, Program
from numcol.ops.separable.plan import SeparablePlan

# Each simulated thread is a Python thread, so blocks are small; and small tiles give small tests several.
LIMITS = Limits(threads=16, warp=4, shared_bytes=1024, multiprocessors=1)
CONV_LIMITS = LIMITS._replace(multiprocessors=3)  # so that sums are split
_RESIDENT_BLOCKS = 2
_VARIABLE = "NUMCOL_SIMULATE"

_one_launch = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_one_launch.acquire, after_in_parent=_one_launch.release, after_in_child=_one_launch.release
    )

Range = tuple[int, int]


def _toolchain() -> Any:
    try:
        from numcol.cuda.runtime import toolchain
    except ImportError as error:
        raise BackendError(f'backend "simulator" needs numba.cuda ({error}): install numba-cuda') from error
    return toolchain


def _range(array: Array) -> Range:
    """The bytes of an array, from its address."""
    if 0 in array.shape:
        return 0, 0
    ends = [(count - 1) * step for count, step in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
    return array.start + low, array.start + high + array.dtype.itemsize


def _arrays(plan: Any, algorithm: Algorithm) -> list[Array]:
    """What any path may touch. A convolution's fast paths may read taps that are in none of its passes."""
    if not isinstance(plan, ConvPlan | SeparablePlan):
        return [array for nest in algorithm(plan) for array in nest.arrays]
    views = [*enumerate(plan[:3]), *enumerate(plan.operands, FIRST_OPERAND)]
    return [Array(slot, *view[:3]) for slot, view in views]


@contextlib.contextmanager
def confined(
    addresses: Addresses, ranges: Sequence[tuple[int, Range]], written: Container[int]
) -> Iterator[None]:
    """Lets kernels read a range of bytes from the address in each slot, and write those in some slots."""
    placed = [(slot, (addresses[slot] + low, addresses[slot] + high)) for slot, (low, high) in ranges]
    with _one_launch:
        memory.readable[:] = [each for _, each in placed]
        memory.writable[:] = [each for slot, each in placed if slot in written]
        yield


def _copy(source: int, target: int, size: int, stream: int) -> None:
    ctypes.memmove(target, source, size)


class Simulator:
    """With the quick, portable kernels."""

    on_host = True
    is_gpu = True
    needs_alignment = True
    limits, conv_limits = LIMITS, CONV_LIMITS

    def describe(self) -> str:
        _toolchain()
        return "the GPU kernels' source, run by Numba's CUDA simulator"

    def execute(self, launch: Launch, addresses: Sequence[int]) -> None:
        block.running = block.Block(0, 1, 1, launch.shared_bytes, self.limits.capability)
        table = [*launch.addresses(addresses), *launch.table()]
        _toolchain().simulate(launch.variant.build(), launch.blocks(_RESIDENT_BLOCKS), launch.threads, table)

    def _bind(self, launch: Launch) -> Bound:
        return lambda words, stream: self.execute(launch, words)

    def program(self, name: str, plan: Any, algorithm: Algorithm, device: int) -> Program:
        convolves = isinstance(plan, ConvPlan | SeparablePlan)
        if convolves and plan.output_stage.epilogue:
            plan.output_stage.epilogue.compile()  # here, and not in a simulated thread while the others spin
        runtime = Runtime(self._bind, cufft.transform, _copy, _copy)
        made = paths.program(name, plan, algorithm, self.conv_limits if convolves else self.limits, runtime)
        ranges = [(array.slot, _range(array)) for array in _arrays(plan, algorithm)]
        ranges += (
            (PACKED, (0, made.packing.size if made.packing else 0)),
            (WORKSPACE, (0, made.workspace_bytes)),
        )
        written = WEIGHT if name == "conv_grad_weight" else RESULT, PACKED, WORKSPACE

        def checked(run: Bound, addresses: Addresses, stream: int) -> None:
            with confined(addresses, ranges, written):
                run(addresses, stream)

        packing = made.packing and made.packing._replace(run=functools.partial(checked, made.packing.run))
        unpacked = made.unpacked and functools.partial(checked, made.unpacked)
        return made._replace(run=functools.partial(checked, made.run), packing=packing, unpacked=unpacked)


class SimulatedGpu(Simulator):
    """With the kernels and tiles of a real one."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.limits = self.conv_limits = limits_of(gpu)

    def describe(self) -> str:
        _toolchain()
        major, minor = self.gpu.capability
        return (
            f"the GPU kernels' source, run in Python as on the {self.gpu.name} ({_VARIABLE}={major}.{minor})"
        )

    def prepare(self, launch: Launch, addresses: Sequence[int]) -> tuple[int, list[Any]]:
        """The grid and the table, if the driver would accept them."""
        table: list[Any] = [*launch.addresses(addresses), *launch.table()]
        for index, described in enumerate(launch.maps, -len(launch.maps)):
            table[index * MAP_WORDS] = described.simulated(addresses)
        blocks = launch.blocks(self.gpu.resident_blocks(launch.threads, launch.shared_bytes))
        self.gpu.check_launch(blocks, launch.threads, launch.shared_bytes, 8 * len(table))
        return blocks, table

    def execute(self, launch: Launch, addresses: Sequence[int]) -> None:
        blocks, table = self.prepare(launch, addresses)
        for index in range(blocks):
            block.running = block.Block(
                index, blocks, launch.threads, launch.shared_bytes, self.gpu.capability
            )
            block.running.run(_toolchain().source_of(launch.variant.build(), cuda=block.running), table)


BACKEND, _simulated_gpu = Simulator(), functools.cache(SimulatedGpu)


def chosen() -> Simulator:
    """The same object for each GPU, since programs are cached by backend."""
    name = os.environ.get(_VARIABLE)
    return _simulated_gpu(GPUS[check_choice(_VARIABLE, name, tuple(GPUS))]) if name else BACKEND
