"""What a backend makes of a plan: a program, which the dispatcher calls with addresses."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

# The order of the addresses. The first two inputs are called as in a convolution; any others come last.
IMAGE, WEIGHT, RESULT, PACKED, WORKSPACE, FIRST_OPERAND = range(6)
Addresses = Sequence[int]
WORKSPACE_ALIGNMENT = 256  # of PACKED too


class Packing(NamedTuple):
    """Rearranges the weights. A `Conv` does it once for each `key`, and a function at every call."""

    key: Hashable  # equal keys make equal bytes of the same weights
    size: int
    run: Callable[[Addresses, int], None]  # reads WEIGHT and fills PACKED, on a stream


class Program(NamedTuple):
    """A plan, ready to run. Several threads may run it at once."""

    run: Callable[[Addresses, int], None]  # on a stream
    workspace_bytes: int = 0
    packing: Packing | None = None
    # The same result straight from WEIGHT, where that beats packing for a single call.
    unpacked: Callable[[Addresses, int], None] | None = None
    # If it may meet a fault, its workspace starts with an int64 of zero. This raises for any other value.
    on_fault: Callable[[int], None] | None = None


def input_slot(index: int) -> int:
    """The place of an input's address, from its place among the inputs."""
    return (IMAGE, WEIGHT)[index] if index < 2 else FIRST_OPERAND + index - 2


def aligned(size: int) -> int:
    return size + -size % WORKSPACE_ALIGNMENT


def self_contained(program: Program) -> Program:
    """The program for weights that may change: it packs them into its workspace at every call."""
    packing, start = program.packing, aligned(program.workspace_bytes)
    if program.unpacked or packing is None:
        return Program(program.unpacked or program.run, program.workspace_bytes, on_fault=program.on_fault)

    def run(addresses: Addresses, stream: int) -> None:
        addresses = [*addresses[:PACKED], addresses[WORKSPACE] + start, *addresses[PACKED + 1 :]]
        packing.run(addresses, stream)
        program.run(addresses, stream)

    return Program(run, start + packing.size)


Place = tuple[int, int]  # which of a call's addresses, and how many bytes further


class Chain:
    """Makes one program of several, which run in turn and hand each other arrays in the workspace."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[Addresses, int], None], list[Place]]] = []
        self._size = 0

    def scratch(self, size: int) -> Place:
        start, self._size = self._size, self._size + aligned(size)
        return WORKSPACE, start

    def add(self, program: Program, first: Place, second: Place, result: Place, *operands: Place) -> None:
        run, size, *_ = self_contained(program)
        own = self.scratch(size) if size else (WORKSPACE, 0)  # not the address past the workspace's end
        self._steps.append((run, [first, second, result, (PACKED, 0), own, *operands]))

    def program(self) -> Program:
        def run(addresses: Addresses, stream: int) -> None:
            for step, places in self._steps:
                step([addresses[slot] + offset for slot, offset in places], stream)

        return Program(run, self._size)
