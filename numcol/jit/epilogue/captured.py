"""Makes run-time arguments of the numbers that an epilogue captures, so that a new value needs no compile."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numcol.jit.epilogue.snapshot import Constant, Function, Module, Record, names_in_nested_code

# Each takes some 200 bytes of the 4,096 that a GPU kernel's parameters may have.
MOST_NUMBERS = 8
_FLOAT32_RANGE = 2.0**-126, 2.0**127
_NUMPY_KINDS = {np.dtype(code).type: np.dtype(code).name for code in np.typecodes["AllInteger"] + "fdFD"}
WEAK_FLOAT = "float"  # Python's float, which is a float32 beside a float32 (NumPy's weak typing)


class Number(NamedTuple):
    place: int  # among the values
    kind: str  # a dtype's name, or `WEAK_FLOAT`


@dataclass(frozen=True)
class WithNumbers:
    """A snapshot with a `Number` in place of each of its `values`, which equality and hashing ignore."""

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
    """None for what stays a constant. A bool does: it has only two values, and may switch code off."""
    if type(value) is float:
        return WEAK_FLOAT if fits_float32(value) else "float64"
    if type(value) is int:
        return "int64" if -(2**63) <= value < 2**63 else None
    return "complex128" if type(value) is complex else _NUMPY_KINDS.get(type(value))


class _Extractor:
    """Walks a snapshot, and collects the numbers that it replaces."""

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
        if type(part) is Function and outermost:  # a helper's numbers stay: the GPU has no closures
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
    """Takes out up to `MOST_NUMBERS`: lone numbers first, then the sequences that still fit."""
    extractor = _Extractor(integers)
    function = extractor.part(whole, True)
    if extractor.met_sequence:
        extractor.sequences = True
        function = extractor.part(function, True)
    return (
        WithNumbers(function, tuple(extractor.kinds), tuple(extractor.values), whole)
        if extractor.kinds
        else whole
    )


def holds_numbers(part: Any) -> bool:
    return type(part) is Number or (isinstance(part, tuple) and any(map(holds_numbers, part)))
