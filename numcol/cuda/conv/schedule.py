"""A convolution as launches, and its binding to the GPU or to the simulator."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numcol.core.tiles import Unsuitable
from numcol.cuda.runtime.launch import INDEX_LIMIT, Launch
from numcol.ops.algorithm import address_words
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import IMAGE, RESULT, WEIGHT, WORKSPACE_ALIGNMENT, Addresses, Packing, Program

Bound = Callable[[Sequence[int], int], None]  # called with the words of the addresses, and a stream


class Schedule(NamedTuple):
    launches: Sequence[Launch]
    workspace_bytes: int = 0
    packing: Sequence[Launch] = ()
    packed_bytes: int = 0


def aligned(size: int) -> int:
    return size + -size % WORKSPACE_ALIGNMENT


def check_short(*numbers: int) -> None:
    """The fast kernels hold counts, positions and spatial steps in 32 bits."""
    if any(abs(number) >= INDEX_LIMIT for number in numbers):
        raise Unsuitable


def program(plan: ConvPlan, schedule: Schedule, bind: Callable[[Launch], Bound], gradient: bool) -> Program:
    """A weight gradient's kernels get the addresses of `ConvPlan.weight_gradient_as_forward`."""

    def in_turn(launches: Sequence[Launch]) -> Callable[[Addresses, int], None]:
        kernels, operands = [bind(launch) for launch in launches], plan.operands

        def run(addresses: Addresses, stream: int) -> None:
            if gradient:
                addresses = addresses[IMAGE], addresses[RESULT], addresses[WEIGHT], *addresses[RESULT + 1 :]
            words = address_words(operands, addresses)
            for kernel in kernels:
                kernel(words, stream)

        return run

    key = tuple((launch.variant, launch.ends, *launch.table()) for launch in schedule.packing)
    packing = Packing(repr(key), schedule.packed_bytes, in_turn(schedule.packing)) if key else None
    return Program(in_turn(schedule.launches), schedule.workspace_bytes, packing)
