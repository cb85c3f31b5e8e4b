"""Hopper's tier: four warps together multiply 64 rows by all of a tile's columns, in shared memory."""

import functools
from collections.abc import Callable
from typing import Any

from numcol.cuda.conv.igemm.loader_device import swizzled
from numcol.cuda.conv.records import LINE, Multiplying
from numcol.cuda.primitives import runs, tensor_cores
from numcol.cuda.primitives.int32 import Int32, i32
from numcol.cuda.primitives.loops import registers, unrolled
from numcol.cuda.primitives.tensor_cores import SLICE, commit, fence, wait_for_all
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit import scalars
from numcol.jit.primitives import inlined


def _split_multiplier(shape: Multiplying) -> Callable[..., None]:
    """A warp splits its 16 rows of float32 in registers. The weights were split when they were packed."""
    columns, count, slices = shape.tile.columns, shape.tile.columns // 2, LINE // SLICE
    product = tensor_cores.warpgroup_product(shape.factors, columns, False, True)
    load_blocks, describe = tensor_cores.matrix_loader(False), tensor_cores.describer(LINE, CHUNK)
    new_short, new_words = runs.number_registers(shape.accumulator, count), registers(Int32, 4 * slices)
    pin, pin_words = tensor_cores.pin(shape.accumulator, count), tensor_cores.pin(None, 4 * slices)
    split, second_terms = tensor_cores.tf32_splitter(4 * slices), columns * LINE // CHUNK

    @inlined(shape)
    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short, words, rest = new_short(), new_words(), new_words()
        for index in unrolled(slices):
            load_blocks(
                words, index * 4, image + swizzled(warp * 16 + (lane & 15), index * SLICE + (lane & 16))
            )
        split(words, rest)
        pin_words(words)
        pin_words(rest)
        weights = describe(weight)
        fence()
        # The small products go first, while the sums are small: tensor cores round towards zero.
        for index in unrolled(slices):
            product(short, 0, rest, index * 4, weights + (index * SLICE >> 4), index > 0)
        for index in unrolled(slices):
            product(short, 0, words, index * 4, weights + second_terms + (index * SLICE >> 4), True)
        for index in unrolled(slices):
            product(short, 0, words, index * 4, weights + (index * SLICE >> 4), True)
        commit()
        wait_for_all()
        pin(short)
        for index in unrolled(count):
            totals[index] += short[index]

    return multiply


def _step_starter(shape: Multiplying) -> Callable[..., None]:
    piece, lines, transposed, slices = shape.piece, shape.lines, shape.transposed, shape.filled // SLICE
    panel, slice_lines = shape.depth * LINE if transposed else CHUNK, SLICE // shape.factors[0].itemsize
    describe_image, describe_weight = (tensor_cores.describer(line, panel) for line in (piece, LINE))
    product = tensor_cores.warpgroup_product(shape.factors, shape.tile.columns, transposed, False)

    @inlined(shape)
    def start_step(sums: Any, at: int, image: int, row: int, weight: int, adds: bool) -> None:
        """For 64 rows and every column. Unless it `adds`, the products replace the sums."""
        rows, columns = describe_image(image + row * piece), describe_weight(weight)
        for index in unrolled(slices):
            deep = index * slice_lines * LINE if transposed else index * SLICE
            in_pieces = deep if transposed else deep // piece * lines * piece + deep % piece
            product(sums, at, rows, in_pieces >> 4, columns + (deep >> 4), adds | (index > 0))

    return start_step


@functools.cache
def multiplier(shape: Multiplying) -> Callable[..., None]:
    """The products may still be under way when it returns."""
    if shape.split:
        return _split_multiplier(shape)
    (down, across), warps, dtype = shape.tile.fragments, shape.tile.warps_down, shape.accumulator
    start_step, count, add = _step_starter(shape), 4 * across, scalars.adder(dtype)
    new_short, pin = runs.number_registers(dtype, count), tensor_cores.pin(dtype, count)
    taps, dilation, tap_bytes = shape.taps, shape.dilation, shape.tile.columns * LINE

    def multiply(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        fence()
        for tap in unrolled(taps):
            for row in unrolled(down):
                line = (row * warps + (warp & -4)) * 16 + tap * dilation
                start_step(totals, row * count, image, line, weight + tap * tap_bytes, True)
        commit()

    def multiply_and_add(totals: Any, image: int, weight: int, warp: int, lane: int, left: int) -> None:
        short = new_short()
        for turn in unrolled(i32(taps) * down):
            tap, row = turn // down, turn % down
            line = (row * warps + (warp & -4)) * 16 + tap * dilation
            fence()
            start_step(short, i32(0), image, line, weight + tap * tap_bytes, False)
            commit()
            wait_for_all()
            pin(short)
            for index in unrolled(count):
                totals[row * count + index] = add(totals[row * count + index], short[index])

    return inlined(shape)(multiply_and_add if shape.promotes else multiply)


@functools.cache
def settler(shape: Multiplying) -> Callable[[Any], None]:
    down, across = shape.tile.fragments
    pin = tensor_cores.pin(shape.accumulator, 4 * down * across)

    @inlined(shape)
    def settle(totals: Any) -> None:
        wait_for_all()
        pin(totals)

    return settle
