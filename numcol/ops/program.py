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
