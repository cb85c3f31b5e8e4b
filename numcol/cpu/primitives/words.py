"""Index arithmetic in LLVM code, with Python's operators. It compiles far sooner than through Numba."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import cgutils

from numcol.jit.memory import emit_store
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import emit_word


def _raw(number: "Word | int") -> Value:
    return number.value if isinstance(number, Word) else I64(number)


def _operator(instruction: str) -> Callable[["Word", "Word | int"], "Word"]:
    return lambda a, b: Word(a.builder, getattr(a.builder, instruction)(a.value, _raw(b)))


class Word:
    """A 64-bit integer, which may be the address of an array of them. Division is unsigned."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")

    def __getitem__(self, index: "Word | int") -> "Word":
        return Word(self.builder, emit_word(self.builder, self.value, _raw(index)))

    def __setitem__(self, index: "Word | int", number: "Word | int") -> None:
        emit_store(self.builder, (self + Word(self.builder, _raw(index)) * 8).value, _raw(number))

    def holds(self, comparison: str, other: "Word | int") -> Value:
        return self.builder.icmp_signed(comparison, self.value, _raw(other))

    def unless(self, condition: Value, other: "Word | int") -> "Word":
        return Word(self.builder, self.builder.select(condition, _raw(other), self.value))

    def at_most(self, other: "Word | int") -> "Word":
        return self.unless(self.holds(">", other), other)

    def at_least(self, other: "Word | int") -> "Word":
        return self.unless(self.holds("<", other), other)

    def in_steps(self, step: "Word") -> "Word":
        """This over `step`, rounded up; 0 if this is negative."""
        return (self.at_least(0) + step - 1) // step


def variables(builder: Any, *values: Word | int) -> Word:
    """The address of an array on the stack, initialised to these values."""
    words = Word(builder, builder.ptrtoint(cgutils.alloca_once(builder, I64, len(values)), I64))
    for index, value in enumerate(values):
        words[index] = value
    return words


@contextlib.contextmanager
def counting(stop: Word, start: Word | int = 0, step: Word | int = 1) -> Iterator[Word]:
    with cgutils.for_range_slice(stop.builder, _raw(start), stop.value, _raw(step)) as (index, _):
        yield Word(stop.builder, index)
