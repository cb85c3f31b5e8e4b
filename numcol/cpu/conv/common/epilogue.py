"""From a tile of sums, still in the cache, to the result: the bias, the epilogue and one rounding.

A bias and a named activation are vector code that takes any strides. For a user's function the operands are
first gathered into dense arrays, so that Numba sees one flat loop, which LLVM can vectorise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from numcol.core import tiles
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import activations, elementwise, geometry, vectors
from numcol.cpu.conv.common.elementwise import SIDE, Conversion
from numcol.cpu.conv.common.schedule import (
    Box,
    CommandList,
    Run,
    Strided,
    TileGrid,
    dense_steps,
    split_axis,
    work_of,
)
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.internals.numba import data_model
from numcol.jit import scalars
from numcol.jit.arithmetic import OutputStage, working
from numcol.jit.primitives import Value, compiled_only, inlined, rename, typed
from numcol.jit.tables import word, words_at
from numcol.ops.conv.plan import ConvPlan, PassDim

_TILE_NUMBERS = 4096


def is_vector_code(finish: OutputStage) -> bool:
    return finish.epilogue is None or activations.covers(finish.epilogue.name, finish.value)


def changes_nothing(finish: OutputStage) -> bool:
    return finish == OutputStage(finish.result, finish.result)


@functools.cache
def _vector_epilogue(finish: OutputStage) -> Compiled:
    kinds = finish.accumulator, *finish.operands

    def compute(builder: Any, *bits: Value) -> Value:
        terms = (vectors.decode(builder, *term, finish.value) for term in zip(bits, kinds, strict=True))
        value = functools.reduce(functools.partial(vectors.add, builder), terms)
        if finish.epilogue and finish.epilogue.name:
            value = activations.activate(builder, finish.epilogue.name, value, finish.value)
        return vectors.encode(builder, value, finish.value, finish.result)

    return elementwise.compile_microkernel(
        (finish.result, *kinds), compute, vectors.lanes_of(finish.value), finish
    )


@functools.cache
def _indexing(dtype: np.dtype) -> tuple[Callable[[int, int], Any], Callable[[int, int, Any], None]]:
    """Loads and stores by index, in a form whose pattern LLVM's vectoriser can see."""
    number = numba.from_dtype(dtype)
    model = data_model(number)

    def element(builder: Any, address: Value, index: Value) -> Value:
        first = builder.inttoptr(address, model.get_data_type().as_pointer())
        return builder.gep(first, [index], inbounds=True)

    def emit_load(builder: Any, address: Value, index: Value) -> Value:
        return model.from_data(builder, builder.load(element(builder, address, index), align=1))

    def emit_store(builder: Any, address: Value, index: Value, value: Value) -> None:
        builder.store(model.as_data(builder, value), element(builder, address, index), align=1)

    load = compiled_only(typed(number, types.int64, types.int64), emit_load)

    store = compiled_only(typed(types.none, types.int64, types.int64, number), emit_store)

    return load, store


@inlined()
def _nothing(addresses: tuple[int, ...], index: int) -> tuple[Any, ...]:
    return ()


@functools.cache
def _numbers(
    kinds: tuple[np.dtype, ...], after: int = 0
) -> Callable[[tuple[int, ...], int], tuple[Any, ...]]:
    """Reads one element of each array that follows the one at `after`. The first is the target."""
    if not kinds:
        return _nothing
    earlier, array, (load, _) = _numbers(kinds[:-1], after), after + len(kinds), _indexing(kinds[-1])

    @inlined(after, *map(str, kinds))
    def numbers(addresses: tuple[int, ...], index: int) -> tuple[Any, ...]:
        return earlier(addresses, index) + (load(addresses[array], index),)  # noqa: RUF005

    return numbers


@functools.cache
def _user_epilogue(finish: OutputStage) -> Compiled:
    single = finish.epilogue.numbers if finish.epilogue else ()
    kinds = (finish.accumulator, *map(working, finish.operands))[: 1 + len(finish.operands) - len(single)]
    read, read_single = _numbers(kinds), _numbers(single, len(kinds))
    activate, (_, store) = scalars.activator(finish), _indexing(finish.returned)
    count = 2 + len(finish.operands)

    def emit_addresses(builder: Any, cursors: Value) -> Value:
        return cgutils.pack_array(builder, words_at(builder, cursors, count))

    addresses_at = compiled_only(typed(types.UniTuple(types.int64, count), types.int64), emit_addresses)

    def finish_all(record: int, cursors: int) -> None:
        addresses = addresses_at(cursors)
        fixed = read_single(addresses, 0)
        for index in range(word(record, 0)):
            numbers = read(addresses, index) + fixed
            store(addresses[0], index, activate(numbers[0], numbers[1:]))

    return compile_function(rename(finish_all, finish))


class _DenseArrays:
    """Makes arrays that are dense in the order of the result's memory."""

    def __init__(self, commands: CommandList, shape: Sequence[int], result: Strided) -> None:
        self.commands, self.shape = commands, shape
        self.order = sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, abs(result.steps[axis])))

    def is_dense(self, array: Strided, dtype: np.dtype) -> bool:
        steps, _ = dense_steps(self.shape, self.order, dtype.itemsize)
        return all(
            size == 1 or own == step for size, own, step in zip(self.shape, array.steps, steps, strict=True)
        )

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


def finish_tile(
    commands: CommandList,
    finish: OutputStage,
    shape: Sequence[int],
    sums: Strided,
    outputs: Sequence[Strided],
) -> None:
    """`outputs` are the result and the operands. For vector code, the sums may be the result itself."""
    result, *operands = outputs
    tile = _DenseArrays(commands, shape, result)
    if not is_vector_code(finish):
        spread = len(operands) - len(finish.epilogue.numbers if finish.epilogue else ())
        arrays = [*map(tile.numbers, (sums, *operands[:spread]), (finish.accumulator, *finish.operands))]
        arrays += operands[spread:]  # the epilogue's own numbers are read once
        last = finish.returned == finish.result and tile.is_dense(result, finish.result)
        sums = result if last else tile.empty(finish.returned)
        commands.call(_user_epilogue(finish), [sums, *arrays], [math.prod(shape)])
        finish, operands = OutputStage(finish.returned, finish.result), []
    if changes_nothing(finish):
        if sums != result:
            elementwise.convert(commands, Conversion(finish.result, finish.result), shape, result, sums)
        return
    if abs(sums.steps[tile.order[0]]) > SIDE * finish.accumulator.itemsize and sums != result:
        sums = tile.numbers(sums, finish.accumulator)  # transposing beats gathering
    elementwise.apply(commands, _vector_epilogue(finish), shape, [result, sums, *operands])


def adder(dtype: np.dtype) -> Compiled:
    """The routine that adds two arrays."""
    return _vector_epilogue(OutputStage(dtype, dtype, (dtype,), biased=True))


def of_sums(
    plan: ConvPlan,
    shape: Sequence[int],
    outputs: Sequence[Strided],
    sums: Callable[[CommandList, Box], Strided],
    source: Strided | None = None,
    terms: int = 1,
) -> Run:
    """Finishes a whole array. `sums` provides a tile's: of so many `terms` from `source`, if any."""
    arrays = [*outputs, *([source] if source else [])]

    def pieces(extents: Sequence[int]) -> float:
        dims = (
            sorted(zip(map(abs, array.steps), extents, strict=True)) for array in (outputs[0], arrays[-1])
        )
        return sum(1 / tiles.contiguous_bytes(plan.output_stage.accumulator.itemsize, own) for own in dims)

    def write(commands: CommandList, box: Box) -> None:
        finish_tile(
            commands,
            plan.output_stage,
            [*map(len, box)],
            sums(commands, box),
            [a.within(box) for a in outputs],
        )

    extents = tiles.shrink(shape, lambda extents: math.prod(extents) <= _TILE_NUMBERS, pieces)
    splits = [
        split_axis(size, extent, {array.buffer: array.steps[axis] for array in arrays})
        for axis, (size, extent) in enumerate(zip(shape, extents, strict=True))
    ]
    return TileGrid(plan, splits, write).runner(
        work_of(0, terms * math.prod(shape), plan.output_stage.accumulator)
    )


def apart(plan: ConvPlan) -> tuple[ConvPlan, Run]:
    """A plan that leaves bare sums in the result, and the runner that finishes them there."""
    dtype = plan.output_stage.accumulator
    if plan.output_stage.result != dtype:
        raise Unsuitable
    pointwise = tuple(PassDim(1, 1, 1, 0, size) for size in plan.result.shape[3:])
    view = geometry.view_of(plan._replace(image=plan.result), pointwise)

    def sums(commands: CommandList, box: Box) -> Strided:
        shape, result = [*map(len, box)], view.outputs[0].within(box)
        copy = _DenseArrays(commands, shape, result).empty(dtype)
        elementwise.convert(commands, Conversion(dtype, dtype), shape, copy, result)
        return copy

    shape = *plan.result.shape[1:3], *view.windows
    return plan._replace(operands=(), output_stage=OutputStage(dtype, dtype)), of_sums(
        plan, shape, view.outputs, sums
    )
