"""Selects a quantile in each window of a tile, by the *ordinal transform* (Weiss, 2006).

The tile's pixels are sorted once, which gives each an *ordinal* of its own. A window is then a set of flags,
one for each ordinal. It snakes through the tile, so that a move changes few, and the quantile stays near.
"""

import functools
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from numcol.cpu.runtime.compiler import Compiled, compile_function, on_words
from numcol.cpu.windows import tile
from numcol.jit import memory, tables
from numcol.jit.casts import F64
from numcol.jit.primitives import I8, I64, Value, compiled_only, jitable, typed
from numcol.jit.tables import word

RANKED, DROPPED, NAN = range(3)  # what a pixel is. Those that are dropped do not count
BLOCK = 64  # flags that are looked at together
_DIGITS, _HALF_BYTES, _PIXEL = 256, 4, 2**32 - 1
SPARE_BYTES = 4 * _DIGITS * _HALF_BYTES  # for the counts of the sort, and then for the snake


class Arrays(NamedTuple):
    """In scratch memory."""

    keys: Any  # of each pixel: unsigned integers that sort like them
    kinds: Any
    items: Any  # to sort: half a key, and below it the pixel
    sorted_items: Any
    ordinals: Any
    flags: Any
    low: Any  # of each window: the keys on either side of its quantile
    high: Any
    counts: Any  # negative if it has a NaN
    spare: Any
    reached: Any  # one number: how many pixels the tile has


class Header(NamedTuple):
    pixels: int
    key_bytes: int
    taps: int
    q: int  # the bits of a float64
    nth: int  # the rank, or -1 where q gives it
    arrays: Arrays


class Move(NamedTuple):
    """To the next window along an axis."""

    axis: int
    step: int  # in pixels
    result_step: int
    first: int  # of its pairs, among the offsets: a pixel that leaves the window, and one that enters
    pairs: int


def _pointer(kind: Any) -> Any:
    element = ir.IntType(kind.bitwidth).as_pointer()
    return compiled_only(
        typed(types.CPointer(kind), types.int64), lambda builder, at: builder.inttoptr(at, element)
    )


def _emit_flags(builder: Any, address: Value) -> Value:
    flags = memory.emit_load(builder, address, ir.VectorType(I8, BLOCK))
    return builder.bitcast(builder.icmp_signed("<", flags, flags.type(None)), I64)


def _emit_nth_bit(builder: Any, bits: Value, count: Value) -> Value:
    """Where the set bit is that has so many below it. A loop's end would be mispredicted."""
    place = I64(0)
    for half in 32, 16, 8, 4, 2, 1:
        lower = builder.ctpop(builder.and_(builder.lshr(bits, place), I64(2**half - 1)))
        beyond = builder.ashr(builder.sub(builder.sub(lower, I64(1)), count), I64(63))
        place, count = (
            builder.add(place, builder.and_(beyond, I64(half))),
            builder.sub(count, builder.and_(beyond, lower)),
        )
    return place


_bytes, _ints, _longs = map(_pointer, (types.int8, types.int32, types.int64))
_flags_at = on_words(_emit_flags, returns=True)
_bit_count = on_words(lambda builder, bits: builder.ctpop(bits), returns=True)
_nth_bit = on_words(_emit_nth_bit, returns=True)
_as_float = compiled_only(typed(types.float64, types.int64), lambda builder, bits: builder.bitcast(bits, F64))
_HEADER_WORDS, _MOVE_WORDS = tables.words_in(Header), tables.words_in(Move)
_read_tile, _read_header, _read_move = (
    tables.reader(tile.Header),
    tables.reader(Header),
    tables.reader(Move, first=_HEADER_WORDS),
)


@register_jitable
def _sort(header: Header, scratch: int) -> tuple[int, int]:
    """A radix sort of the pixels that are ranked. Returns the address of their items, and their number."""
    own, count = header.arrays, 0
    keys, kinds, starts = _longs(scratch + own.keys), _bytes(scratch + own.kinds), _ints(scratch + own.spare)
    here, there = scratch + own.items, scratch + own.sorted_items
    for pixel in range(header.pixels):
        _longs(here)[count] = pixel
        count += kinds[pixel] == RANKED
    for half in range(0, header.key_bytes, _HALF_BYTES):
        for at in range(_DIGITS * _HALF_BYTES):
            starts[at] = 0
        for at in range(count):
            pixel = _longs(here)[at] & _PIXEL
            key = keys[pixel] >> 8 * half
            _longs(here)[at] = key << 32 | pixel
            for byte in range(min(header.key_bytes, _HALF_BYTES)):
                starts[byte * _DIGITS + (key >> 8 * byte & _DIGITS - 1)] += 1
        for byte in range(min(header.key_bytes, _HALF_BYTES)):
            start, most, places = 0, 0, _ints(scratch + own.spare + 4 * _DIGITS * byte)
            for digit in range(_DIGITS):
                most = max(most, places[digit])
                places[digit], start = start, start + places[digit]
            if most < count:
                for at in range(count):
                    item = _longs(here)[at]
                    digit = item >> 32 + 8 * byte & _DIGITS - 1
                    _longs(there)[places[digit]] = item
                    places[digit] += 1
                here, there = there, here
    return here, count


@jitable
def _find(flags: int, start: int, below: int, rank: int) -> tuple[int, int, int]:
    """The ordinal of a rank, where its block starts, and the flags below that. It starts from any block."""
    while below > rank:
        start -= BLOCK
        below -= _bit_count(_flags_at(flags + start))
    bits = _flags_at(flags + start)
    while below + _bit_count(bits) <= rank:
        below, start = below + _bit_count(bits), start + BLOCK
        bits = _flags_at(flags + start)
    return start + _nth_bit(bits, rank - below), start, below


def _select(table: int, addresses: int, scratch: int) -> None:
    axes, _, _, extra = _read_tile(table, 0)
    header = _read_header(extra, 0)
    own, offsets, q = (
        header.arrays,
        _longs(extra + 8 * (_HEADER_WORDS + axes * _MOVE_WORDS)),
        _as_float(header.q),
    )
    keys, kinds, flags = _longs(scratch + own.keys), _bytes(scratch + own.kinds), _bytes(scratch + own.flags)
    items, ranked = _sort(header, scratch)
    # The other pixels share two ordinals, past the last block.
    ordinals, beyond = _ints(scratch + own.ordinals), ranked | BLOCK - 1
    for pixel in range(header.pixels):
        ordinals[pixel], flags[pixel] = beyond + kinds[pixel], 0
    for pixel in range(header.pixels, header.pixels + BLOCK):
        flags[pixel] = 0
    for at in range(ranked):
        ordinals[_longs(items)[at] & _PIXEL] = at
    left, turns = _longs(scratch + own.spare), _longs(scratch + own.spare + 8 * axes)
    for at in range(axes):
        left[at], turns[at] = word(scratch, tile.COUNT + 2 * _read_move(extra, at).axis) - 1, 1
    is_plain = ranked == word(scratch + own.reached, 0)
    dropped = nans = corner = window = start = below = 0
    for at in range(header.taps):
        flags[ordinals[offsets[at]]] = -1
        dropped, nans = dropped + (kinds[offsets[at]] == DROPPED), nans + (kinds[offsets[at]] == NAN)
    while True:
        count = header.taps - dropped
        _longs(scratch + own.counts)[window] = -count if nans else count
        if count and not nans:
            place = (count - 1) * q if header.nth < 0 else header.nth
            rank = numba.int64(place)
            low, start, below = _find(scratch + own.flags, start, below, rank)
            high = _find(scratch + own.flags, start, below, rank + 1)[0] if rank < place else low
            _longs(scratch + own.low)[window] = keys[_longs(items)[low] & _PIXEL]
            _longs(scratch + own.high)[window] = keys[_longs(items)[high] & _PIXEL]
        at = axes - 1
        while at >= 0 and not left[at]:
            left[at], turns[at] = word(scratch, tile.COUNT + 2 * _read_move(extra, at).axis) - 1, -turns[at]
            at -= 1
        if at < 0:
            return
        move, back = _read_move(extra, at), numba.int64(turns[at] < 0)
        left[at] -= 1
        origin = corner - back * move.step
        corner, window = corner + turns[at] * move.step, window + turns[at] * move.result_step
        shown = _ints(scratch + own.ordinals + 4 * origin)
        for pair in range(move.first, move.first + 2 * move.pairs, 2):
            old, new = shown[offsets[pair + back]], shown[offsets[pair + 1 - back]]
            flags[old], flags[new] = 0, -1
            below += (new < start) - (old < start)
        for pair in range(move.first, move.first + 2 * move.pairs * (not is_plain), 2):
            was, now = kinds[origin + offsets[pair + back]], kinds[origin + offsets[pair + 1 - back]]
            dropped += (now == DROPPED) - (was == DROPPED)
            nans += (now == NAN) - (was == NAN)


@functools.cache
def compiled() -> Compiled:
    return compile_function(_select, light=True)
