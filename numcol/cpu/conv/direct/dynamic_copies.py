"""A dynamic tile's copies between scratch memory and an array whose size is known only at run time.

The tile's place follows from its index, and the copy is clipped to the array. A copy inward may fill the
rest with zeros.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from numcol.core.axes import LoopDim
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import elementwise
from numcol.cpu.conv.common.elementwise import OWN_LOOPS, Conversion
from numcol.cpu.conv.common.geometry import FIRST_PIXEL, PassView
from numcol.cpu.conv.common.interpreter import microkernel
from numcol.cpu.conv.common.schedule import Box, Commands, Strided, zeros
from numcol.cpu.conv.common.staging import StagingBuffer
from numcol.cpu.primitives.loops import nest
from numcol.cpu.primitives.words import Word, variables
from numcol.cpu.runtime.compiler import emit_call
from numcol.jit.primitives import Value
from numcol.ops.program import WEIGHT, WORKSPACE

_MOST_SLICES = 16  # each is a command
AXES = 6  # groups, channels, batch, and up to three more
# Two buffers are free here: one's address is the tile's index, and the other points at the `ArrayDim`s.
TILE_INDEX, ARRAY_DIMS = WEIGHT, WORKSPACE


class ArrayDim(NamedTuple):
    """An axis of the array, which each call fills in."""

    period: Any = 1  # so many tiles follow each other before this axis moves on
    tiles: Any = 1
    before: Any = 0
    size: Any = 1
    step: Any = 0
    slack: Any = 0  # by how much the tiles shrink, to split the axis evenly


class TileDim(NamedTuple):
    """An axis of the tile."""

    array_dim: Any  # the index of its `ArrayDim`
    length: Any
    step: Any  # in scratch memory
    advance: Any  # in the array, from tile to tile
    start: Any = 0
    spacing: Any = 1


def read_record(kind: Any, address: Word, index: Word | int = 0) -> Any:
    """One of an array of records."""
    count = len(kind._fields)
    return kind._make(address[index * count + at] for at in range(count))


@microkernel
def copy_clipped(builder: Any, address: Value, operands: Value) -> None:
    record, cursors = Word(builder, address), Word(builder, operands)
    scratch, array, array_dims, tile, zero = (cursors[index] for index in range(5))
    inward, frame = record[1].holds("!=", 0), variables(builder, *[0] * (2 + 3 * OWN_LOOPS))

    def convert(ends: list[Word], loops: list[list[Word]]) -> None:
        values = [[word.value for word in words] for words in (ends, *loops)]
        with nest(builder, values[1 + OWN_LOOPS :], values[0]) as moved:
            for index, value in enumerate(sum(values[1 : 1 + OWN_LOOPS], moved)):
                frame[index] = Word(builder, value)
            emit_call(builder, record[0].value, (frame + 16).value, frame.value)

    def pair(in_scratch: Word, in_array: Word) -> list[Word]:
        """The target's, then the source's."""
        return [in_array.unless(inward, in_scratch), in_scratch.unless(inward, in_array)]

    first, whole, clipped, is_clipped, is_inside = scratch, [], [], cgutils.false_bit, cgutils.true_bit
    for axis in range(AXES):
        dim = read_record(TileDim, record + 3 * 8, axis)
        bounds = read_record(ArrayDim, array_dims, dim.array_dim)
        length, index = dim.length - bounds.slack // dim.spacing, tile // bounds.period % bounds.tiles
        start = index * (dim.advance - bounds.slack) + dim.start - bounds.before
        low, high = (
            (edge - start).in_steps(dim.spacing).at_most(length) for edge in (start * 0, bounds.size)
        )
        first, array = first + low * dim.step, array + (start + low * dim.spacing) * bounds.step
        whole.append([length, dim.step, length * 0])
        clipped.append([high - low, *pair(dim.step, bounds.step * dim.spacing)])
        is_clipped = builder.or_(is_clipped, length.holds("!=", high - low))
        is_inside = builder.and_(is_inside, high.holds("!=", low))
    with builder.if_then(builder.and_(record[2].holds("!=", 0), is_clipped)):
        convert([scratch, zero], whole)
    with builder.if_then(is_inside):
        convert(pair(first, array), clipped)


def _copy(
    commands: Commands,
    how: Conversion,
    scratch: Strided,
    array: Strided,
    dims: Sequence[TileDim],
    *flags: bool,
) -> None:
    """The flags are (inward, clears). `array`'s steps are of some size, and only order the loops."""
    loops = [
        LoopDim(dim.length, (dim.step, step, index) if flags[0] else (step, dim.step, index))
        for index, (dim, step) in enumerate(zip(dims, array.steps, strict=True))
    ]
    loops.sort(key=lambda loop: (loop.extent == 1, abs(loop.steps[0]) or math.inf))
    long = sum(loop.extent > 1 for loop in loops)
    ordered = [dims[loop.steps[-1]] for loop in elementwise.for_transposing(loops[:long]) + loops[long:]]
    ordered += [TileDim(2 * AXES, 1, 0, 0)] * (AXES - len(dims))
    operands = scratch, Strided(array.buffer, 0), Strided(ARRAY_DIMS, 0), Strided(TILE_INDEX, 0), zeros(0)
    commands.call(copy_clipped(), operands, sum(ordered, (elementwise.converter(how).address, *flags)))


def copy_in(
    commands: Commands,
    view: PassView,
    how: Conversion,
    tile: Sequence[int],
    copy: StagingBuffer,
    clears: bool,
) -> None:
    """Stages the pixels of a `tile` of so many groups, filters and windows."""
    if math.prod(len(each.starts) for each in copy.slices) > _MOST_SLICES:
        raise Unsuitable
    steps = copy.array.steps
    for chosen in itertools.product(*(range(len(each.starts)) for each in copy.slices)):
        dims = [TileDim(axis, copy.shape[axis], steps[axis], tile[axis]) for axis in range(FIRST_PIXEL)]
        for axis, (own, dim, at) in enumerate(zip(copy.slices, view.dims, chosen, strict=True), FIRST_PIXEL):
            dims += [
                TileDim(axis, own.length, steps[axis], tile[axis] * dim.stride, own.starts[at], own.step)
            ]
        _copy(commands, how, copy.array.at([*[0] * len(dims), *chosen]), view.image, dims, True, clears)


def copy_out(
    commands: Commands, view: PassView, dtype: np.dtype, tile: Sequence[int], box: Box, results: Strided
) -> None:
    dims = [*map(TileDim, itertools.count(AXES), map(len, box), results.steps, tile)]
    _copy(commands, Conversion(dtype, dtype), results, view.outputs[0], dims, False, False)
