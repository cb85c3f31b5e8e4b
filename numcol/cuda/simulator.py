"""The simulator backend: the GPU's planners and kernel source, run in Python on host memory.

Every access is checked against the bounds of its array and for alignment. By default the blocks are tiny, and
Numba's simulator runs them. With NUMCOL_SIMULATE they are a real GPU's, and `twins` runs them.
"""

import functools
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from numcol.core.dtypes import Reduction
from numcol.core.errors import BackendError, check_choice
from numcol.cuda import paths
from numcol.cuda.conv.igemm.tensor_maps import MAP_WORDS
from numcol.cuda.conv.schedule import Schedule, program
from numcol.cuda.runtime.launch import Launch, Limits, limits_of
from numcol.cuda.twins import block
from numcol.cuda.twins.gpus import GPUS, Gpu
from numcol.jit import memory
from numcol.ops.columns.plan import Kernel, Plan
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import FIRST_OPERAND, PACKED, RESULT, Program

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


def _range(start: int, itemsize: int, digits: Iterable[tuple[int, int]]) -> Range:
    ends = [(count - 1) * step for count, step in digits]
    return start + sum(min(end, 0) for end in ends), start + sum(max(end, 0) for end in ends) + itemsize


def _ranges(plan: Plan, weight_bytes: int = 0) -> tuple[Range, Range, Range]:
    """Of the image, the columns and the weights, from their addresses."""
    counts = [count for axis in plan.axes for count in (axis.windows, axis.kernel)]
    cols = [step for axis in plan.axes for step in (axis.window_step, axis.tap_step)]
    weights = [step for axis in plan.axes for step in (axis.window_weight_step, axis.tap_weight_step)]
    return (
        _range(0, plan.pixel_bytes, [(axis.size, axis.pixel_step) for axis in plan.axes]),
        _range(plan.cols_start, plan.cols_bytes, zip(counts, cols, strict=True)),
        _range(plan.weights_start, weight_bytes, zip(counts, weights, strict=True)),
    )


def _placed(addresses: Sequence[int], ranges: Sequence[Range]) -> list[Range]:
    return [(at + low, at + high) for at, (low, high) in zip(addresses, ranges, strict=True)]


class Simulator:
    """With the quick, portable kernels."""

    on_host = True
    needs_alignment = True
    limits, conv_limits = LIMITS, CONV_LIMITS

    def describe(self) -> str:
        _toolchain()
        return "the GPU kernels' source, run by Numba's CUDA simulator"

    def execute(self, launch: Launch, addresses: Sequence[int]) -> None:
        block.running = block.Block(0, 1, 1, launch.shared_bytes, self.limits.capability)
        table = [*launch.addresses(addresses), *launch.table()]
        _toolchain().simulate(launch.variant.build(), launch.blocks(_RESIDENT_BLOCKS), launch.threads, table)

    def _run(self, launch: Launch, addresses: Sequence[int], readable: list[Range], writable: slice) -> None:
        with _one_launch:
            memory.readable[:], memory.writable[:] = readable, readable[writable]
            self.execute(launch, addresses)

    def bind(self, launch: Launch, *ranges: Range) -> Kernel:
        def kernel(source: int, target: int, weights: int, stream: int) -> None:
            addresses = source, target, weights
            self._run(launch, addresses, _placed(addresses, ranges), slice(1, 2))

        return kernel

    def _program(self, plan: ConvPlan, schedule: Schedule, gradient: bool) -> Program:
        seen = plan.weight_gradient_as_forward() if gradient else plan
        ranges = [
            _range(0, view.dtype.itemsize, zip(view.shape, view.strides, strict=True))
            if view.size
            else (0, 0)
            for view in (seen.image, seen.weight, seen.result, *seen.operands)
        ]
        ranges[PACKED:PACKED] = (0, schedule.packed_bytes), (0, schedule.workspace_bytes)

        if plan.output_stage.epilogue:
            plan.output_stage.epilogue.compile()  # here, and not in a simulated thread while the others spin

        def kernel(launch: Launch, words: Sequence[int], stream: int) -> None:
            readable = _placed([*words[:FIRST_OPERAND], *words[FIRST_OPERAND::2]], ranges)
            self._run(launch, words, readable, slice(RESULT, FIRST_OPERAND))

        return program(plan, schedule, lambda launch: functools.partial(kernel, launch), gradient)

    def program(self, name: str, plan: Any, algorithm: Any, device: int) -> Program:
        if name == "conv":
            return self.conv(plan, device)
        if name == "conv_grad_weight":
            return self.weight_gradient(plan, device)
        kernel = getattr(self, name)(*plan, device)
        return Program(lambda addresses, stream: kernel(addresses[0], addresses[2], addresses[1], stream))

    def im2col(self, plan: Plan, pad: bytes, alignment: int, device: int) -> Kernel:
        launch = paths.choose("im2col", plan, pad, alignment, self.limits)
        return self.bind(launch, *_ranges(plan))

    def col2im(self, plan: Plan, reduction: Reduction, fill: bytes, alignment: int, device: int) -> Kernel:
        image, cols, weights = _ranges(plan, reduction.accumulator.itemsize)
        launch = paths.choose("col2im", plan, reduction, fill, alignment, self.limits)
        return self.bind(launch, cols, image, weights)

    def conv(self, plan: ConvPlan, device: int) -> Program:
        return self._program(plan, paths.choose("conv", plan, self.conv_limits), False)

    def weight_gradient(self, plan: ConvPlan, device: int) -> Program:
        schedule = paths.choose("conv_grad_weight", plan, self.conv_limits)
        return self._program(plan, schedule, True)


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
