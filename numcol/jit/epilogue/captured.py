"""Takes the numbers out of a snapshot, so that the kernel gets them at run time, like scalar operands."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numcol.jit.epilogue.snapshot import Constant, Function, Module, Record, names_in_nested_code

# Each takes some 200 bytes of the 4,096 that a GPU kernel's parameters may have.
MOST_NUMBERS = 8
_FLOAT32_RANGE = 2.0**-126, 2.0**127
_NUMPY_KINDS = {
    np.dtype(code).type: np.dtype(code).name for code in np.typecodes["AllInteger"] + "fdFD"
}  # fmt: skip
WEAK_FLOAT = "float"  # Python's, where it may count as a float32


class Number(NamedTuple):
    place: int  # among the values
    kind: str  # a dtype's name, or `WEAK_FLOAT`


@dataclass(frozen=True)
class WithNumbers:
    """Equal to every snapshot that differs from it in their values alone."""

    function: Function
    kinds: tuple[str, ...]
    values: tuple[Any, ...] = field(compare=False, repr=False)
    whole: Function = field(compare=False, repr=False)  # with the values as constants

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.function)

    def __hash__(self) -> int:
        return self._hash


def fits_float32(value: float) -> bool:
    low, high = _FLOAT32_RANGE
    return not (0 < abs(value) < low or high < abs(value) < np.inf)


def _kind(value: Any) -> str | None:
    """None for what stays a constant. A flag has too few values to matter, and may switch code off."""
    if type(value) is float:
        return WEAK_FLOAT if fits_float32(value) else "float64"
    if type(value) is int:
        return "int64" if -(2**63) <= value < 2**63 else None
    return "complex128" if type(value) is complex else _NUMPY_KINDS.get(type(value))


class _Taker:
    def __init__(self, integers: bool) -> None:
        self.integers, self.sequences, self.met_sequence = integers, False, False
        self.kinds: list[str] = []
        self.values: list[Any] = []

    def part(self, part: Any, outermost: bool = False) -> Any:
        if type(part) is Constant:
            kind = _kind(part.value)
            if kind is None or len(self.kinds) == MOST_NUMBERS or ("int" in kind and not self.integers):
                return part
            self.kinds.append(kind)
            self.values.append(part.value)
            return Number(len(self.kinds) - 1, kind)
        if type(part) is Function and outermost:  # the GPU's compiler has no closures to give a helper
            shared = names_in_nested_code(part.code.value)
            cells = self.named(zip(part.code.value.co_freevars, part.cells, strict=True), shared)
            return Function(
                part.code, self.named(part.globals, shared), tuple([cell for _, cell in cells]),
                self.named(part.defaults), part.by_position,
            )  # fmt: skip
        if type(part) is Record and len(part.entries) <= MOST_NUMBERS - len(self.kinds):
            self.met_sequence = True
            return Record(part.kind, tuple(map(self.part, part.entries))) if self.sequences else part
        if type(part) is Module and not part.stable:
            return Module(self.named(part.attributes), False)
        return part

    def named(self, pairs: Any, kept: frozenset[str] = frozenset()) -> tuple[tuple[str, Any], ...]:
        return tuple([(name, part if name in kept else self.part(part)) for name, part in pairs])


@functools.lru_cache(maxsize=256)
def separated(whole: Function, integers: bool) -> WithNumbers | Function:
    """Single numbers come first, and sequences get the room that is left."""
    taker = _Taker(integers)
    function = taker.part(whole, True)
    if taker.met_sequence:
        taker.sequences = True
        function = taker.part(function, True)
    return WithNumbers(function, tuple(taker.kinds), tuple(taker.values), whole) if taker.kinds else whole


def holds_numbers(part: Any) -> bool:
    return type(part) is Number or (isinstance(part, tuple) and any(map(holds_numbers, part)))
