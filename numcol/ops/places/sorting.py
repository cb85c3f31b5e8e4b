"""Sorts the pieces of windows by cell, as plain loops: a merge sort in which every key finds its own rank.

A key is a piece's cell and then its number, so no two are equal, and the order is the same in every run.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from numcol.jit.arguments import View, address_of
from numcol.jit.primitives import inlined
from numcol.ops.algorithm import LoopNest
from numcol.ops.places.plan import WORD, Grid, Places, SortPlan
from numcol.ops.places.positions import first_pixel, first_position, load_word, nearby
from numcol.ops.program import IMAGE, RESULT

Grids = tuple[Grid, ...]
# Runs that a pass merges. More make fewer passes, but give each key more to search.
_WAYS_OF_FEW, _WAYS = 16, 4
_FEW_KEYS = 1 << 16  # a pass over so many takes a GPU little longer than its launch


@inlined()
def locate(piece: int, at: View, places: Places, grids: Grids, cells: int, record: View, words: int) -> int:
    """Returns a piece's cell, or `cells` if it has none. Unless `words` is 0, it also writes its record."""
    windows, cell, window, part = places.images * places.length, 0, piece, 0
    if piece >= windows:
        part, window = piece // windows, piece % windows
    if window >= places.length:
        cell, window = window // places.length, window % places.length
    place = address_of(at[cell, window, ...])
    entry = cell * places.image_cols_step + window * places.window_step
    weight, covers, word = 0, True, 1
    for grid in grids:
        position = first_position(place, places, grid.whole)
        if grid.pieces > 1:
            part, tap = part // grid.pieces, part % grid.pieces
            position = nearby(position + tap * grid.whole.dilation, grid.piece)
            entry, weight = entry + tap * grid.whole.tap_step, weight + tap * grid.whole.weight_step
        if words > 0:
            record[word] = position
        pixel = first_pixel(position, grid.piece)
        cell, covers, word = cell * grid.cells + (pixel >> grid.shift), covers & (pixel >= 0), word + 1
    if words > 0:
        record[0] = entry
    if words > word:
        record[word] = weight
    return cell if covers else cells


@register_jitable
def _first_from(key: int, keys: View, low: int, high: int) -> int:
    """Where the first key of a sorted run lies that is not less than `key`."""
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


def make_key(index: Any, keys: View, bits: int, cells: int, at: View, places: Places, grids: Grids) -> None:
    keys[index] = locate(index[0], at, places, grids, cells, keys, 0) << bits | index[0]


@inlined()
def _leap(at: int, length: int, key: int, keys: int, count: int) -> int:
    """A step of a binary search, without a branch: it passes `length` keys if all are less than `key`."""
    last = at + length - 1
    return at + length if (load_word(keys + WORD * min(last, count - 1)) < key) & (last < count) else at


def merge(index: Any, source: View, target: View, count: int, run: int, merged: int) -> None:
    """From sorted runs to longer ones, whose lengths are powers of four. Three searches go at a time."""
    (own,), keys, key = index, address_of(source), source[index]
    first, within = own & -merged, merged - 1
    rank, other = first + (own & run - 1), (own & -run) + run
    while other < (own & -run) + merged:
        a, b, c = first + (other & within), first + (other + run & within), first + (other + 2 * run & within)
        rank, other, step = rank - a - b - c, other + 3 * run, run
        while step > 0:
            step >>= 1
            length = max(step, 1)
            a, b = _leap(a, length, key, keys, count), _leap(b, length, key, keys, count)
            c = _leap(c, length, key, keys, count)
        rank += a + b + c
    target[rank] = key


def write_out(
    index: Any, keys: View, bits: int, sizes: Any, starts: View, records: View, at: View, places: Places,
    grids: Grids,
) -> None:  # fmt: skip
    (own,), (cells, count, words) = index, sizes
    if own <= cells:
        starts[own] = _first_from(own << bits, keys, 0, count)
    if own < count:
        locate(int(keys[own] & (1 << bits) - 1), at, places, grids, cells, records[own], words)


def sort(plan: SortPlan) -> list[LoopNest]:
    count, cells, (starts, records, spare) = plan.pieces, plan.cells, plan.arrays(RESULT)
    source, target = (spare._replace(shape=(count,), start=spare.start + at * count * WORD) for at in (0, 1))
    given, bits = (plan.loops.places_array(IMAGE), plan.loops.places, plan.grids), count.bit_length()
    shift = np.int64(bits)  # so that keys have 64 bits where other integers have 32
    nests, run = [LoopNest(make_key, (count,), (source, shift, cells, *given), count)], 1
    while run < count:
        merged = run * (_WAYS_OF_FEW if run == 1 or count <= _FEW_KEYS else _WAYS)
        nests.append(LoopNest(merge, (count,), (source, target, count, run, merged), count * bits))
        source, target, run = target, source, merged
    arguments = source, shift, (cells, count, plan.record_words), starts, records, *given
    return [*nests, LoopNest(write_out, (max(count, cells + 1),), arguments, (count + cells) * bits)]
