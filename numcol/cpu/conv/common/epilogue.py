"""The epilogue: from sums to the result, through the bias, any activation and one rounding.

A kernel that writes the result itself applies a bias and a clamp in registers (`Fused`). The rest runs on a
tile that is still in the cache. A formula is vector code that takes any strides. A user's function
gets its operands gathered into dense arrays, so that Numba sees one flat loop, which LLVM can vectorise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from numcol.core import dtypes, tiles
from numcol.cpu.conv.common import elementwise, geometry, schedule, vectors
from numcol.cpu.conv.common.elementwise import SIDE, Conversion
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import Box, Commands, Run, Strided, TileGrid, split_axes
from numcol.cpu.primitives.indexing import indexing
from numcol.cpu.primitives.loops import changed_if
from numcol.cpu.primitives.simd import fence, store_streamed
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit import host, memory, scalars
from numcol.jit.arithmetic import OutputStage, working
from numcol.jit.epilogue import emitting
from numcol.jit.epilogue.formula import Clamp
from numcol.jit.primitives import I64, Value, compiled_only, constant, inlined, rename, resize, splat, typed
from numcol.jit.tables import word, words_at
from numcol.ops.conv.plan import ConvPlan, PassDim

_TOGETHER = 4  # vectors that go through a formula side by side
_TILE_NUMBERS = 4096  # where the epilogue runs on its own: a tile stays in the first-level cache


class Fused(NamedTuple):
    """The part of an epilogue that a kernel applies in registers."""

    bias: Strided | None = None  # its vectors lie as the sums' do
    clamp: Clamp = Clamp()
    non_temporal: bool = False  # whole lines go to memory, past the cache

    def bounds(self, dtype: np.dtype) -> list[int]:
        """The words of a `Bounds`."""
        if dtypes.is_complex(dtype):
            return [0] * len(Bounds._fields)
        low, high = self.clamp
        least, most = dtypes.integer_range(dtype) if dtypes.is_integer(dtype) else (-np.inf, np.inf)
        with np.errstate(over="ignore"):
            bits = np.array([max(low, least), min(high, most)], dtype).view(f"i{dtype.itemsize}")
        return [low > -np.inf, high < np.inf, *bits.tolist()]


UNFUSED = Fused()


class Bounds(NamedTuple):
    """As constants, LLVM would take two instructions for each."""

    has_low: Any
    has_high: Any
    low: Any
    high: Any

    def applied(self, builder: Any, sums: list[Value], dtype: np.dtype) -> list[Value]:
        def bounded(beyond: str, bits: Value, sums: list[Value]) -> list[Value]:
            kind = vectors.number_type(dtype, vectors.lanes_of(dtype))
            number = builder.bitcast(resize(builder, bits, 8 * dtype.itemsize), kind.element)
            bound = splat(builder, number, kind.count)
            return [
                vectors.bounded(builder, s, beyond, vectors.cut_to(builder, bound, s), dtype) for s in sums
            ]

        for beyond, flag, bits in zip("<>", self[:2], self[2:], strict=True):
            wanted = builder.icmp_signed("!=", flag, I64(0))
            sums = changed_if(builder, wanted, sums, functools.partial(bounded, beyond, bits, sums))
        return sums


def split(
    stage: OutputStage, outputs: Sequence[Strided], axes: Sequence[int]
) -> tuple[Fused, OutputStage, Sequence[Strided]]:
    """The part that a kernel with vectors along `axes` can fuse; then the rest, and its outputs."""
    result, bias = outputs[0], outputs[1] if stage.biased else None
    if bias and (stage.operands[0] != stage.result or any(bias.steps[a] != result.steps[a] for a in axes)):
        return UNFUSED, stage, outputs
    clamp, rest = stage.epilogue and stage.epilogue.clamp, OutputStage(stage.result, stage.result)
    if clamp:
        return Fused(bias, clamp), rest, [result]
    rest = rest._replace(operands=stage.operands[stage.biased :], epilogue=stage.epilogue)
    return Fused(bias), rest, [result, *outputs[1 + stage.biased :]]


def can_bypass_cache(builder: Any, flag: Value, address: Value) -> Value:
    """Whether the result starts on a cache line is known only at run time."""
    misaligned = builder.and_(address, I64(host.LINE - 1))
    return builder.icmp_unsigned("<", misaligned, flag)


def store(builder: Any, non_temporal: Value, addresses: Sequence[Value], sums: Sequence[Value]) -> None:
    with builder.if_else(non_temporal) as branches:
        for branch, streamed in zip(branches, (True, False), strict=True):
            with branch:
                for at, total in zip(addresses, sums, strict=True):
                    if streamed:
                        store_streamed(builder, at, total, host.VECTOR_BYTES)
                    else:
                        memory.emit_store(builder, at, total)


def fence_if(builder: Any, flag: Value) -> None:
    with builder.if_then(builder.icmp_signed("!=", flag, I64(0))):
        fence(builder)


def is_vector_code(stage: OutputStage) -> bool:
    return stage.epilogue is None or bool(stage.epilogue.formula or stage.epilogue.clamp)


def changes_nothing(stage: OutputStage) -> bool:
    return stage == OutputStage(stage.result, stage.result)


@microkernel
def vector_epilogue(builder: Any, record: Value, cursors: Value, stage: OutputStage) -> None:
    kinds = stage.accumulator, *stage.operands

    def compute(*bits: Value) -> Value:
        value, *others = (
            vectors.decode(builder, *term, stage.value) for term in zip(bits, kinds, strict=True)
        )
        if stage.biased:
            value = vectors.add(builder, value, others.pop(0))
        if stage.epilogue and stage.epilogue.formula:
            value = emitting.emit(builder, stage.epilogue.formula, [value, *others], gpu=False, rough=False)
        elif stage.epilogue and stage.epilogue.clamp:
            for beyond, bound in zip("<>", stage.epilogue.clamp, strict=True):
                if math.isfinite(bound):
                    value = vectors.bounded(builder, value, beyond, constant(value.type, bound), stage.value)
        return vectors.encode(builder, value, stage.value, stage.result)

    operands = elementwise.read_operands(builder, record, cursors, 1 + len(kinds))
    together = _TOGETHER if stage.epilogue and not stage.epilogue.clamp else 1
    elementwise.sweep(
        builder, *operands, (stage.result, *kinds), compute, vectors.lanes_of(stage.value), together
    )


@inlined()
def _nothing(addresses: tuple[int, ...], index: int) -> tuple[Any, ...]:
    return ()


@functools.cache
def _numbers(kinds: tuple[np.dtype, ...], after: int = 0) -> Callable[..., tuple[Any, ...]]:
    """A function that reads one element from each array, of those that follow `addresses[after]`."""
    if not kinds:
        return _nothing
    earlier, array, (load, _) = _numbers(kinds[:-1], after), after + len(kinds), indexing(kinds[-1])

    @inlined(after, *map(str, kinds))
    def numbers(addresses: tuple[int, ...], index: int) -> tuple[Any, ...]:
        return earlier(addresses, index) + (load(addresses[array], index),)  # noqa: RUF005

    return numbers


@functools.cache
def user_epilogue(stage: OutputStage) -> Compiled:
    single = stage.epilogue.numbers if stage.epilogue else ()
    kinds = (stage.accumulator, *map(working, stage.operands))[: 1 + len(stage.operands) - len(single)]
    read, read_single = _numbers(kinds), _numbers(single, len(kinds))
    activate, (_, store) = scalars.activator(stage), indexing(stage.returned)
    count = 2 + len(stage.operands)

    def emit_addresses(builder: Any, cursors: Value) -> Value:
        return cgutils.pack_array(builder, words_at(builder, cursors, count))

    addresses_at = compiled_only(typed(types.UniTuple(types.int64, count), types.int64), emit_addresses)

    def apply_to_all(record: int, cursors: int) -> None:
        addresses = addresses_at(cursors)
        fixed = read_single(addresses, 0)
        for index in range(word(record, 0)):
            numbers = read(addresses, index) + fixed
            store(addresses[0], index, activate(numbers[0], numbers[1:]))

    return compile_function(rename(apply_to_all, stage))


class _DenseArrays:
    """Makes arrays that are dense in the order of the result's memory."""

    def __init__(self, commands: Commands, shape: Sequence[int], result: Strided) -> None:
        self.commands, self.shape = commands, shape
        self.order = sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, abs(result.steps[axis])))

    def is_dense(self, array: Strided, dtype: np.dtype) -> bool:
        steps, _ = schedule.dense_steps(self.shape, self.order, dtype.itemsize)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, array.steps, steps, strict=True))

    def empty(self, dtype: np.dtype) -> Strided:
        return self.commands.array(self.shape, self.order, dtype.itemsize)

    def numbers(self, array: Strided, dtype: np.dtype) -> Strided:
        conversion = Conversion(dtype, working(dtype))
        elementwise.converter(conversion)  # so that a tile of another size finds it compiled
        if conversion.only_copies and self.is_dense(array, dtype):
            self.commands.prefetch(array, self.shape)
            return array
        dense = self.empty(conversion.target)
        elementwise.convert(self.commands, conversion, self.shape, dense, array)
        return dense


def apply(
    commands: Commands, stage: OutputStage, shape: Sequence[int], sums: Strided, outputs: Sequence[Strided]
) -> None:
    """For one tile. `outputs` are the result and the operands. Vector code works in place."""
    result, *operands = outputs
    tile = _DenseArrays(commands, shape, result)
    if not is_vector_code(stage):
        spread = len(operands) - len(stage.epilogue.numbers if stage.epilogue else ())
        arrays = [*map(tile.numbers, (sums, *operands[:spread]), (stage.accumulator, *stage.operands))]
        arrays += operands[spread:]  # the function's captured numbers, which are read once
        last = stage.returned == stage.result and tile.is_dense(result, stage.result)
        sums = result if last else tile.empty(stage.returned)
        commands.call(user_epilogue(stage), [sums, *arrays], [math.prod(shape)])
        stage, operands = OutputStage(stage.returned, stage.result), []
    if changes_nothing(stage):
        if sums != result:
            elementwise.convert(commands, Conversion(stage.result, stage.result), shape, result, sums)
        return
    if abs(sums.steps[tile.order[0]]) > SIDE * stage.accumulator.itemsize and sums != result:
        sums = tile.numbers(sums, stage.accumulator)  # transposing beats gathering
    elementwise.apply(commands, vector_epilogue(stage), shape, [result, sums, *operands])


def adder(dtype: np.dtype) -> Compiled:
    """The microkernel that adds two arrays."""
    return vector_epilogue(OutputStage(dtype, dtype, (dtype,), biased=True))


def of_sums(
    plan: ConvPlan,
    shape: Sequence[int],
    outputs: Sequence[Strided],
    sums: Callable[[Commands, Box], Strided],
    source: Strided | None = None,
    terms: int = 1,
) -> Run:
    """Runs the epilogue on a whole array. `sums` gives a tile's, from `terms` arrays at any `source`."""
    arrays, stage = [*outputs, *([source] if source else [])], plan.output_stage

    def pieces(extents: Sequence[int]) -> float:
        dims = (sorted(zip(map(abs, each.steps), extents, strict=True)) for each in (arrays[0], arrays[-1]))
        return sum(1 / tiles.contiguous_bytes(stage.accumulator.itemsize, each) for each in dims)

    def write(commands: Commands, box: Box) -> None:
        apply(commands, stage, [*map(len, box)], sums(commands, box), [a.within(box) for a in outputs])

    extents = tiles.shrink(shape, lambda extents: math.prod(extents) <= _TILE_NUMBERS, pieces)
    work = schedule.work_of(0, terms * math.prod(shape), stage.accumulator)
    return TileGrid(plan, split_axes(shape, extents, arrays), write).runner(work)


def apart(plan: ConvPlan) -> tuple[ConvPlan, Run]:
    """A plan that leaves bare sums in the result, and a runner that applies the epilogue there."""
    dtype = plan.output_stage.accumulator
    if plan.output_stage.result != dtype:
        raise tiles.Unsuitable
    pointwise = tuple(PassDim(1, 1, 1, 0, size) for size in plan.result.shape[3:])
    view = geometry.view_of(plan._replace(image=plan.result), pointwise)

    def sums(commands: Commands, box: Box) -> Strided:
        shape, result = [*map(len, box)], view.outputs[0].within(box)
        copy = _DenseArrays(commands, shape, result).empty(dtype)
        elementwise.convert(commands, Conversion(dtype, dtype), shape, copy, result)
        return copy

    shape = *plan.result.shape[1:3], *view.windows
    bare = plan._replace(operands=(), output_stage=OutputStage(dtype, dtype))
    return bare, of_sums(plan, shape, view.outputs, sums)
