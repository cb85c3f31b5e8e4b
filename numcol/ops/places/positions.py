"""From a place, which may be any integer, to a position near the image and to the pixels that it covers."""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from numcol.core.indexmath import CONSTANT, EDGE, WRAP, border_period, cycle, source_pixel
from numcol.jit import memory
from numcol.jit.primitives import Value, inlined, primitive, resize, typed
from numcol.ops.places.plan import Axis, Grid, Places


def _loader(size: int) -> Callable[[int], int]:
    def emit(builder: Value, address: Value) -> Value:
        return resize(builder, memory.emit_load(builder, address, ir.IntType(8 * size)), 64, signed=True)

    @primitive(typed(types.int64, types.int64), emit)
    def load(address: int) -> int:
        return int.from_bytes(memory.peek(address, size), "little", signed=True)

    return load


_load_8, _load_16, _load_32, load_word = map(_loader, (1, 2, 4, 8))


@register_jitable
def nearby(position: int, axis: Axis) -> int:
    """A position from -span to twice the size, where a window's taps show the same."""
    if -axis.span <= position <= axis.size:
        return position
    if axis.border > EDGE:
        return position % border_period(axis.size, axis.border)
    return max(-axis.span, min(position, axis.size))


@inlined()
def load_coordinate(place: int, places: Places, axis: Axis) -> int:
    """From the place at an address, as a signed number."""
    address, size = place + axis.place_offset, places.itemsize
    if size == 8:
        return load_word(address)
    return _load_32(address) if size == 4 else _load_16(address) if size == 2 else _load_8(address)


@inlined()
def first_position(place: int, places: Places, axis: Axis) -> int:
    """Of the window whose place lies at an address. From here on, no arithmetic can overflow."""
    if axis.spatial == 0:
        return 0
    position, size = load_coordinate(place, places, axis), places.itemsize
    if position < 0 and places.signed == 0:
        if size < 8:
            position += 1 << 32 if size == 4 else 1 << 16 if size == 2 else 1 << 8
        elif axis.border > EDGE:
            position = nearby(position, axis) + axis.overflow
        else:
            position = axis.size
    return nearby(position, axis)


@register_jitable
def first_pixel(position: int, axis: Axis) -> int:
    """A window's taps show pixels from this one on, for at most a span; under "wrap", round the end.
    It is -1 for a window that lies wholly in constant padding."""
    size, last = axis.size, position + axis.span - 1
    if position >= 0 and last < size:
        return position
    if axis.border == CONSTANT:
        return max(position, 0) if last >= 0 and position < size else -1
    pixel = source_pixel(position, size, axis.border)
    if axis.border == EDGE or axis.border == WRAP:
        return pixel
    period = border_period(size, axis.border)
    passes_zero = cycle(position, period) + axis.span > period
    return 0 if passes_zero else min(pixel, source_pixel(last, size, axis.border))


@register_jitable
def cells_reaching(low: int, high: int, grid: Grid) -> tuple[int, int]:
    """The range of cells whose pieces may cover pixels low to high - 1. Negative ones count from the end."""
    pixel, stop = low - grid.piece.span + 1, (high - 1 >> grid.shift) + 1
    if pixel >= 0 or grid.piece.border != WRAP:
        return max(pixel, 0) >> grid.shift, stop
    return max(max(pixel + grid.piece.size, 0) >> grid.shift, stop) - grid.cells, stop
