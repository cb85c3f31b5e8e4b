"""`wgmma`: four warps start a product of 64 rows, whose factors *descriptors* locate in shared memory.

It is computed when they wait for it, from what shared memory holds then. Meanwhile the sums are None.
"""

from typing import Any, NamedTuple

import numpy as np

from numcol.cuda.twins import block, mma, require
from numcol.cuda.twins.block import WARPGROUP
from numcol.cuda.twins.shared_memory import swizzled

ROWS = 64
_SWIZZLES = {1: 128, 2: 64, 3: 32}  # bytes, by the descriptor's code
_FIELDS = 0x3FFF | 0x3FFF << 16 | 0x3FFF << 32 | 3 << 62


class Form(NamedTuple):
    types: mma.Types
    columns: int
    transposed: tuple[bool, bool]  # whether each factor is MN-major, and not K-major

    def check(self) -> None:
        self.types.check()
        multiple = 16 if self.types.sums == "s32" and self.columns > 24 else 8
        require(8 <= self.columns <= 256 and self.columns % multiple == 0, f"wgmma has no shape {self}")
        require(not any(self.transposed) or self.types.depth == 16, "wgmma transposes only 16-bit factors")


def _matrix(descriptor: int, count: int, name: str, transposed: bool) -> np.ndarray:
    """`count` rows or columns by the depth, from one of the manual's canonical layouts."""
    descriptor %= 1 << 64
    require(
        descriptor >> 62 and not descriptor & ~_FIELDS, "only swizzled layouts with no base offset exist here"
    )
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if transposed:
        line, byte = np.ogrid[:16, : 2 * count : 16]
        places = start + line % 8 * span + line // 8 * stride + byte % span + byte // span * leading
    else:
        line, byte = np.ogrid[:count, : mma.DEPTH_BYTES : 16]
        places = start + line % 8 * span + line // 8 * stride + byte
    chunks = block.running.shared.load_chunks(swizzled(places, span), True)
    values = mma.numbers(chunks.reshape(len(chunks), -1), name)
    return values.T if transposed else values


class _Accumulator:
    """The registers of a warpgroup's sums, while products are under way in them."""

    def __init__(self, registers: list[list[Any]], at: int, form: Form) -> None:
        self.registers, self.span, self.products = registers, slice(at, at + form.columns // 2), 0
        fragments = [each[self.span] for each in registers]
        require(len(fragments[0]) == form.columns // 2 and None not in fragments[0], "sums overlap others")
        self.values = mma.sums_of(fragments, form.types.sums)
        for each in registers:
            each[self.span] = [None] * (form.columns // 2)

    def release(self) -> None:
        for each, fragment in zip(self.registers, mma.fragments_of(self.values), strict=True):
            require(set(each[self.span]) == {None}, "sums were written while wgmma was under way")
            each[self.span] = fragment


class _TensorCores:
    """Of one warpgroup."""

    def __init__(self) -> None:
        self.fenced = False  # since the registers were last in the threads' hands
        self.groups: list[list[Any]] = [[]]  # the last is still open
        self.accumulators: dict[tuple[int, int], _Accumulator] = {}

    @property
    def busy(self) -> bool:
        return any(self.groups)

    def start(self, form: Form, at: int, a: int | None, b: int, adds: bool, operands: list[Any]) -> None:
        registers, fragments = map(list, zip(*operands, strict=True))
        key = id(registers[0]), at
        require(self.fenced or (key in self.accumulators and a is not None), "wgmma lacks its wgmma.fence")
        if key not in self.accumulators:
            self.accumulators[key] = _Accumulator(registers, at, form)
        self.accumulators[key].products += 1
        self.groups[-1].append(
            (form, key, mma.factor_a(fragments, form.types.a) if a is None else a, b, adds)
        )

    def wait(self, pending: int) -> None:
        while len(self.groups) - 1 > pending:
            for (types, columns, transposed), key, a, b, adds in self.groups.pop(0):
                sums = self.accumulators[key]
                sums.values = mma.multiply_add(
                    a if isinstance(a, np.ndarray) else _matrix(a, ROWS, types.a, transposed[0]),
                    _matrix(b, columns, types.b, transposed[1]),
                    sums.values if adds else np.zeros_like(sums.values),
                )
                sums.products -= 1
                if not sums.products:
                    self.accumulators.pop(key).release()
                    self.fenced = False


def _cores() -> _TensorCores:
    running = block.running
    require(running.capability == (9, 0), "wgmma needs compute capability 9.0, and no later one")
    cores: _TensorCores = running.units.setdefault(
        ("wgmma", running.thread.index // WARPGROUP), _TensorCores()
    )
    return cores


def multiply(form: Form, sums: list[Any], at: int, a: int | list[int], b: int, adds: bool) -> None:
    """`wgmma.mma_async`. `a` is a descriptor, or the thread's fragment."""
    descriptor = None if isinstance(a, list) else a
    common = form, at, descriptor, b, adds
    block.running.meet(WARPGROUP, common, (sums, a), lambda operands: _cores().start(*common, operands))


def fence() -> None:
    block.running.meet(WARPGROUP, "wgmma.fence", None, lambda _: setattr(_cores(), "fenced", True))


def commit_group() -> None:
    block.running.meet(WARPGROUP, "wgmma.commit_group", None, lambda _: _cores().groups.append([]))


def wait_group(pending: int) -> None:
    block.running.meet(WARPGROUP, ("wgmma.wait_group", pending), None, lambda _: _cores().wait(pending))
