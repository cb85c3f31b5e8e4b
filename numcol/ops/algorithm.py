"""An operation's algorithm: plain loops, which every backend compiles as its general path.

An algorithm is a function from a plan to loop nests, which run one after the other:

    def scale_one(index, source, result, factor):
        result[index] = factor * source[index]

    def scale(plan):
        source = Array(IMAGE, plan.shape, plan.source_strides, plan.dtype)
        result = Array(RESULT, plan.shape, plan.result_strides, plan.dtype)
        return [LoopNest(scale_one, plan.shape, (source, result, np.float32(plan.factor)))]

The body, dtypes and lengths of tuples are compiled in. Shapes, strides and numbers are run-time values.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from numcol.jit import tables
from numcol.jit.arguments import Group, Index, Stored
from numcol.jit.arithmetic import working
from numcol.jit.scalars import Conversion
from numcol.ops.program import FIRST_OPERAND, Addresses, Program

Axis = TypeVar("Axis")


class Array(NamedTuple):
    """An array of the call. The body indexes it as in NumPy: see `jit.arguments`."""

    slot: int  # of its address: see `ops.program`
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    dtype: np.dtype
    start: int = 0  # bytes from its address to its first element
    conversion: Conversion | None = None  # to the body's numbers: by default, small floats become float32
    scalar: bool = False  # a further input that is a number in host memory. The body gets that number
    literal: bool = False  # the same for an int64 that the call passes in place of an address


class Signature(NamedTuple):
    """What is compiled into the kernel of a loop nest."""

    body: Callable[..., None]
    kind: Group  # of its arguments, the index first

    @property
    def is_ours(self) -> bool:
        """The disk cache notices changes in this package only, so it must not keep other code."""
        return self.body.__module__.startswith("numcol.")

    def __repr__(self) -> str:
        return f"{self.body.__module__}.{self.body.__qualname__}{self.kind}"


class LoopNest(NamedTuple):
    """Calls `body(index, *arguments)` for each index of `shape`, in parallel and in any order.

    The body is Python that Numba compiles for the CPU and the GPU, and that the simulator runs as it is.
    Its helpers need `register_jitable`. No two indices may write the same element.
    """

    body: Callable[..., None]
    shape: tuple[Any, ...]  # of integers, or of tuples of them. The index is nested alike
    arguments: tuple[Any, ...]  # `Array`s, integers, NumPy scalars, and tuples or NamedTuples of these
    steps: int = 0  # of the body's own loops, all together: they tell how many threads are worth waking
    strides: Sequence[int] = ()  # of each loop, so that neighbouring threads touch neighbouring memory

    @property
    def size(self) -> int:
        return math.prod(tables.flatten(self.shape))

    @property
    def arrays(self) -> list[Array]:
        return list(_arrays(self.arguments))

    @property
    def operands(self) -> list[Array]:
        """The further inputs, each of which must be among the arguments."""
        by_slot = {array.slot: array for array in self.arrays}
        return [by_slot[slot] for slot in range(FIRST_OPERAND, max(by_slot) + 1)]

    def encoded(self) -> tuple[Signature, list[int]]:
        """What is compiled in, and the words of the table."""
        words: list[int] = []
        kind = encode((indices(self.shape, self.strides), *self.arguments), words)
        return Signature(self.body, kind), words


Algorithm = Callable[[Any], Sequence[LoopNest]]


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, Array):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _arrays(part)


def indices(shape: tuple[Any, ...], strides: Sequence[int] = ()) -> tuple[Any, ...]:
    """An `Index` for each extent. The loop of the shortest stride counts fastest, and by default the last."""
    extents, digits, place = list(tables.flatten(shape)), {}, 1
    for loop in sorted(range(len(extents)), key=lambda loop: (abs(strides[loop]) if strides else 0, -loop)):
        digits[loop] = Index(place, extents[loop])
        place *= extents[loop]
    found = (digits[loop] for loop in range(len(extents)))
    return tuple(
        tuple(next(found) for _ in part) if isinstance(part, tuple) else next(found) for part in shape
    )


def encode(value: Any, words: list[int]) -> Any:
    """Appends a value's words, and returns its kind."""
    if isinstance(value, int | Index):
        words += tables.flatten(value)
        return int if isinstance(value, int) else Index
    if isinstance(value, Array):
        conversion = value.conversion or Conversion(value.dtype, working(value.dtype))
        words.append(address_place(value.slot))
        if value.scalar or value.literal:
            return Stored(conversion, None)
        words += value.start, *value.strides
        return Stored(conversion, len(value.strides))
    if isinstance(value, tuple):
        return Group(type(value), tuple(encode(part, words) for part in value))
    number = np.asarray(value)
    words += tables.element_words(number.tobytes())
    return Conversion(number.dtype, working(number.dtype))


def in_threes(axes: Sequence[Axis], unit: Axis) -> tuple[Axis, ...]:
    """Puts axes of one pixel in front, so that ranks up to 3 share one kernel, and 4 to 6 another."""
    return (unit,) * (-len(axes) % 3 if axes else 3) + tuple(axes)


def address_count(operands: int) -> int:
    return FIRST_OPERAND + 2 * operands


def address_place(slot: int) -> int:
    """Of a slot's address, in `address_words`."""
    return slot + max(slot - FIRST_OPERAND, 0)


def address_words(operands: Sequence[Any], addresses: Addresses) -> list[int]:
    """The addresses as kernels read them: a further input has two words, so that a scalar goes by value."""
    words = list(addresses[:FIRST_OPERAND])
    for array, address in zip(operands, addresses[FIRST_OPERAND:], strict=False):
        by_value = array.scalar and tables.element_words(ctypes.string_at(address, array.dtype.itemsize))
        words += by_value or (address, 0)
    return words


def in_turn(
    nests: Sequence[LoopNest], bind: Callable[[LoopNest], Callable[[Addresses, int], None]]
) -> Program:
    """`bind` makes a nest's kernel, which is called with `address_words` and a stream."""
    kernels = [(bind(nest), nest.operands) for nest in nests if nest.size]

    def run(addresses: Addresses, stream: int) -> None:
        for kernel, operands in kernels:
            kernel(address_words(operands, addresses), stream)

    return Program(run)
