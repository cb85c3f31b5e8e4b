"""The index math of the implicit GEMM's matrices, and the loading of their tiles by threads.

A tile in shared memory has lines of 128 bytes, whose 16-byte chunks are swizzled against bank conflicts. A
thread loads the same chunk of several lines. It splits up their rows or columns once, and the depth at each
step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.extending import register_jitable

from numcol.core.indexmath import CONSTANT, source_pixel
from numcol.cuda.conv.records import (
    LINE,
    MOST_FAR_COLUMNS,
    MOST_LIVE_TAPS,
    TAP_BITS,
    GemmConfig,
    Grid,
    LiveTaps,
    Loading,
    Matrix,
    Side,
    SpatialDim,
    address_of,
)
from numcol.cuda.primitives import vectors
from numcol.cuda.primitives.int32 import Int32, i32, i64, stepped
from numcol.cuda.primitives.loops import registers, unrolled
from numcol.cuda.runtime.launch import CHUNK
from numcol.jit.primitives import inlined, is_within
from numcol.jit.tables import Table, divide, reader, words_in

read_grid, read_matrix = reader(Grid, Int32), reader(Matrix, Int32)
read_side, read_dim = reader(Side, Int32), reader(SpatialDim, Int32)
SIDE_WORDS, _DIM_WORDS = words_in(Side), words_in(SpatialDim)
_read_live, _GRID_WORDS, _LIVE_WORDS = reader(LiveTaps, Int32), words_in(Grid), words_in(LiveTaps)
_CHUNKS = LINE // CHUNK


def matrix_places(at: int, rank: int) -> tuple[int, int, int]:
    """Of the `Matrix` at `at`: where its two `Side`s start in the table, and where they end."""
    first, words = at + words_in(Matrix), SIDE_WORDS + rank * _DIM_WORDS
    return first, first + words, first + 2 * words


class TileAt(NamedTuple):
    row: int  # it counts tiles, as does the column
    column: int
    group: int
    split: int
    first_step: int
    steps: int
    live_taps: int


@functools.cache
def tile_finder(
    skips: bool,
) -> tuple[Callable[[Table, int, int], TileAt], Callable[[Table, int, TileAt, int], int]]:
    """For the `Grid` at `at`: a tile by its index, and which step of the whole depth one of its own is."""

    @inlined(skips)
    def find_tile(table: Table, at: int, index: int) -> TileAt:
        grid = read_grid(table, at)
        index, column = divide(index, grid.near)
        index, group = divide(index, grid.groups)
        split, row = divide(index, grid.rows)
        steps, taps = grid.steps, i64(0)
        if skips:
            split, far = divide(split, grid.far)
            taps, steps, start = _read_live(table, at + _GRID_WORDS + far * _LIVE_WORDS)
            column += start
        first = split * grid.split_steps
        return TileAt(row, column, group, split, first, max(min(grid.split_steps, steps - first), 0), taps)

    @inlined(skips)
    def find_step(table: Table, at: int, tile: TileAt, own: int) -> int:
        if not skips:
            return tile.first_step + own
        each = read_grid(table, at).tap_steps
        live, within = divide(tile.first_step + own, each)
        return i32(tile.live_taps >> live * TAP_BITS & MOST_LIVE_TAPS) * each.value + within

    return find_tile, find_step


def grid_words(gemm: GemmConfig) -> int:
    return _GRID_WORDS + gemm.skips * MOST_FAR_COLUMNS * _LIVE_WORDS


@register_jitable
def swizzled(line: int, byte: int) -> int:
    """The offset of a byte of a tile, under the 128-byte swizzle."""
    return line * LINE + (byte ^ ((line & 7) << 4))


@functools.cache
def element_place(itemsize: int, transposed: bool) -> Callable[[int, int], int]:
    """From a row or column of a tile, and a depth, to the element's place."""
    depth, shift = LINE // itemsize, (LINE // itemsize).bit_length() - 1

    @inlined(itemsize, transposed)
    def place(index: int, deep: int) -> int:
        if transposed:
            return swizzled(deep, (index & i32(depth - 1)) * itemsize) + (index >> shift) * depth * LINE
        return swizzled(index, deep * itemsize)

    return place


@register_jitable
def interleaved(line: int) -> int:
    """The filter that a line of weights holds. Tensor cores give a thread two columns in every eight; in this
    order those are eight neighbouring filters, which it can store at once."""
    return (line & -31) | ((line & 6) << 2) | ((line & 24) >> 2)


@functools.cache
def splitter(rank: int, linear: bool) -> Callable[[Table, int, int, list[int], int], int]:
    """With `linear`, the offset that it returns includes the spatial axes."""

    @inlined(rank, linear)
    def split(table: Table, at: int, index: int, positions: list[int], first: int) -> int:
        """Returns the offset of an index of the `Side` at `at`, and writes `positions` from `first` on."""
        side = read_side(table, at)
        index, inner = divide(index, side.inner)
        offset = stepped(i64(0), inner, side.inner_step)
        for axis in unrolled(rank):
            dim = read_dim(table, at + SIDE_WORDS + axis * _DIM_WORDS)
            index, value = divide(index, dim.extent)
            positions[first + axis] = value * dim.scale + dim.shift
            if linear:
                offset = stepped(offset, positions[first + axis], dim.step)
        return offset + index * side.outer_step

    return split


State = tuple[list[int], list[int]]  # the offsets and the positions of a thread's rows or columns


@functools.cache
def loader(loading: Loading, gemm: GemmConfig, weights: bool, at: int) -> tuple[Any, ...]:
    """For the matrix whose records start at `at`: the makers of a thread's `State`, the function that fills
    them, and the one that loads a step."""
    (conversion, rank, border, gathers), transposed, depth = loading, gemm.transposed[0], gemm.depth
    extent = gemm.tile.columns if weights else gemm.tile.rows
    elements, apart = CHUNK // conversion.target.itemsize, gemm.tile.threads // _CHUNKS
    lines = extent // apart
    moving = max(1, depth // apart) if transposed else 1
    fixed = lines // moving
    # A chunk that is gathered needs an index for each of its loads.
    fixed_each, moving_each = (
        elements // gathers if gathers and transposed == side else 1 for side in (True, False)
    )
    fixed_at, moving_at, _ = matrix_places(at, rank)
    reordered, constant = weights and gemm.interleaved, border == CONSTANT
    split, new_positions = splitter(rank, constant), registers(Int32, rank)
    new_gathered = vectors.unit_registers(conversion.source.itemsize, fixed * elements)
    new_chunk = vectors.unit_registers(conversion.target.itemsize, elements)
    fetch = vectors.accesses(conversion.source.itemsize, gathers or 1).load
    convert = vectors.converter(conversion, elements)
    size = gathers * conversion.source.itemsize or CHUNK
    copies, copy = conversion.copies and size >= 4, vectors.copier(max(4, min(size, CHUNK)))
    store = vectors.accesses(conversion.target.itemsize, elements).store_shared
    name = loading, gemm, weights, at

    @inlined(gathers, apart, at)
    def own(table: Table, thread: int) -> tuple[int, int]:
        """A thread's first line, and its chunk."""
        if gathers > 0 and read_matrix(table, at).lanes_down != 0:
            return thread % apart, thread // apart
        return thread >> 3, thread & 7

    @inlined(*name)
    def start(table: Table, thread: int, first: int, group: int, state: State) -> None:
        matrix, last = read_matrix(table, at), read_side(table, fixed_at).length - 1
        base = address_of(table, matrix.source) + group * matrix.group_step
        line, chunk = own(table, thread)
        for kept in unrolled(i32(fixed) * fixed_each):
            index = line + kept // fixed_each * moving * apart
            if transposed:
                index = index // depth * depth + chunk * elements + kept % fixed_each * gathers
            elif reordered:
                index = interleaved(index)
            # What lies past the end is never stored, so anything may stand in for it.
            index = first + index if first + index <= last else i32(0)
            state[0][kept] = base + split(table, fixed_at, index, state[1], kept * rank)

    @inlined(*name)
    def load(table: Table, thread: int, step: int, tile: int, state: State) -> None:
        (line, chunk), (offsets, positions) = own(table, thread), state
        here, gathered, converted = new_positions(), new_gathered(), new_chunk()
        for turn in unrolled(moving):
            deep = step * depth + (line % depth + turn * apart if transposed else chunk * elements)
            for element in unrolled(moving_each):
                live = deep + element * gathers < read_side(table, moving_at).length
                offset = split(table, moving_at, deep + element * gathers, here, i32(0))
                for kept in unrolled(i32(fixed) * fixed_each):
                    address, inside = offsets[kept] + offset, live
                    for axis in unrolled(rank):
                        dim = read_dim(table, moving_at + SIDE_WORDS + axis * _DIM_WORDS)
                        position = positions[kept * rank + axis] + here[axis]
                        if constant:
                            inside &= is_within(position, dim.size)
                        else:
                            pixel = source_pixel(position, dim.size, i32(border))
                            address = stepped(address, pixel, dim.step)
                    if copies:
                        place = swizzled(line + (kept // fixed_each * moving + turn) * apart, chunk * CHUNK)
                        copy(tile + place + (kept % fixed_each + element) * size, address, inside)
                    else:
                        fetch(gathered, (kept * moving_each + element) * gathers, address, inside)
            for kept in unrolled(0 if copies else fixed):
                convert(gathered, kept * elements, converted)
                store(converted, 0, tile + swizzled(line + (kept * moving + turn) * apart, chunk * CHUNK))

    points = fixed * fixed_each
    return registers(types.int64, points), registers(Int32, points * rank), start, load
