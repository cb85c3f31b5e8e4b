"""A tile's pixels in scratch memory: how they are laid out, and how windows and padding map onto them.

Padding is settled while a tile is staged, so the moves to and from the columns test nothing. Where the
columns' innermost axis skips pixels (a stride, or a dilation), the tile is split into *phases*, the pixels
with equal remainders, and then every run of the columns is a run in the tile too.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, source_pixel
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.cpu.columns.strided import instructions as moves
from numcol.cpu.columns.strided import streaming, transpose
from numcol.cpu.columns.strided.instructions import Loop, Place, Program
from numcol.ops.columns.plan import Axis, image_order

_MOST_SEGMENTS = 32


class Segment(NamedTuple):
    """Neighbouring positions that show pixels in a row: rising (slope 1), falling (-1) or one pixel (0)."""

    position: int
    length: int
    pixel: int
    slope: int


def segments(low: int, high: int, size: int, border: int, most: int = _MOST_SEGMENTS) -> list[Segment]:
    """What the positions from low to high - 1 show. Those that show the pad value are left out."""
    found: list[Segment] = []
    while low < high:
        pixel = source_pixel(low, size, border)
        length = (high if low >= size else min(high, 0 if low < 0 else size)) - low
        slope = 1 if 0 <= low < size or border == indexmath.WRAP else 0
        if not slope and border in (indexmath.REFLECT, indexmath.SYMMETRIC) and size > 1:
            slope = source_pixel(low + 1, size, border) - pixel
            length = length if slope else 1
        if slope:
            length = min(length, size - pixel if slope > 0 else pixel + 1)
        if pixel >= 0:
            found.append(Segment(low, length, pixel, slope))
        if len(found) > most:
            raise Unsuitable
        low += length
    return found


class Patch(NamedTuple):
    """Some taps of some windows along one axis, and where in the tile the first of them falls.

    A tile's edge cuts a long window aslant. Then, for each step of the index that is outermost in the
    columns, the other one starts `slant` further on and has `growth` more values.
    """

    tap: int
    taps: int
    window: int
    windows: int
    at: int
    slant: int = 0
    growth: int = 0


def taps_outside(axis: Axis) -> bool:
    """Whether the columns keep the windows of one tap together, rather than the taps of one window."""
    return abs(axis.tap_step) >= abs(axis.window_step)


class Digit(NamedTuple):
    """The taps or the windows of one axis, as an index into the columns."""

    step: int
    axis: int
    is_tap: bool


def cols_digits(axes: Sequence[Axis]) -> list[Digit]:
    """Innermost first."""
    digits = [Digit(abs(axis.tap_step), index, True) for index, axis in enumerate(axes) if axis.kernel > 1]
    digits += [
        Digit(abs(axis.window_step), index, False) for index, axis in enumerate(axes) if axis.windows > 1
    ]
    return sorted(digits)


class Arrangement(NamedTuple):
    """An order for a tile's axes, innermost first. The innermost may be split into phases."""

    order: list[int]
    phases: int = 1
    runs_are_taps: bool = False
    reversed_axes: tuple[int, ...] = ()


def arrangement_for_runs(axes: Sequence[Axis]) -> Arrangement | None:
    """The arrangement in which the columns' runs are contiguous, if the image's own is not."""
    digits = cols_digits(axes)
    if not digits:
        return None
    first, image = digits[0], image_order(axes)
    axis = axes[first.axis]
    phases = axis.dilation if first.is_tap else axis.stride
    flipped = tuple(digit.axis for digit in digits[:1] if digit.is_tap and axis.tap_step < 0 and phases == 1)
    if phases == 1 and first.axis == image[0] and not flipped:
        return None
    order = image if first.axis == image[0] else [*dict.fromkeys([*(digit.axis for digit in digits), *image])]
    return Arrangement(order, phases, first.is_tap, flipped)


def rounded_extents(extents: Sequence[int], arrangement: Arrangement | None) -> list[int]:
    """Extents with equally long phases."""
    rounded = list(extents)
    if arrangement:
        inner = arrangement.order[0]
        rounded[inner] = ceil_div(rounded[inner], arrangement.phases) * arrangement.phases
    return rounded


class Staged(NamedTuple):
    """Where a tile's pixels lie: in scratch memory, or in the image itself."""

    buffer: int
    origin: int
    steps: list[int]
    arrangement: Arrangement | None = None
    phase_step: int = 0
    start: int = 0
    end: int = 0

    @property
    def phase_count(self) -> int:
        return self.arrangement.phases if self.arrangement else 1

    def phases(self, axis: int) -> int:
        return self.arrangement.phases if self.arrangement and self.arrangement.order[0] == axis else 1

    def offset(self, axis: int, at: int) -> int:
        index, phase = divmod(at, self.phases(axis))
        return index * self.steps[axis] + phase * self.phase_step

    def place(self, corner: Iterable[int] = ()) -> Place:
        return self.buffer, self.origin + sum(itertools.starmap(self.offset, enumerate(corner)))


def in_scratch(start: int, extents: Sequence[int], itemsize: int, arrangement: Arrangement) -> Staged:
    steps, step, origin = [0] * len(extents), itemsize, start
    for axis in arrangement.order:
        count = extents[axis] // arrangement.phases if axis == arrangement.order[0] else extents[axis]
        steps[axis] = step
        if axis in arrangement.reversed_axes:
            steps[axis], origin = -step, origin + (count - 1) * step
        step *= count
    if arrangement.phases > 1 and step % 512 == 0:
        step += 64  # or all phases would compete for a few sets of the cache
    end = start + ceil_div(step * arrangement.phases, 64) * 64
    return Staged(moves.SCRATCH, origin, steps, arrangement, step, start, end)


def fill(program: Program, staged: Staged, element: Place, itemsize: int) -> None:
    program.append(
        moves.FILL, (staged.end - staged.start) // itemsize, [(staged.buffer, staged.start), element], []
    )


def transposed(program: Program, target: Place, source: Place, loops: Iterable[Loop], itemsize: int) -> bool:
    """Writes a copy as a transposition, if it is one."""
    nest = moves.coalesced(loops, by_source=False)
    along = next((loop for loop in nest if loop.target == itemsize), None)
    across = next((loop for loop in nest if loop.source == itemsize), None)
    if along is None or across is None or along is across:
        return False
    block = transpose.choose(across, along, itemsize)
    if block is not None:
        others = [loop for loop in nest if loop is not across and loop is not along]
        others.sort(key=lambda loop: min(abs(loop.target), abs(loop.source)))  # finish lines that are begun
        program.append(
            moves.FIRST_TRANSPOSE + block, 1, [target, source], [across, along, *others], (itemsize, itemsize)
        )
    return block is not None


def copy(program: Program, target: Place, source: Place, loops: list[Loop], itemsize: int) -> None:
    budget.spend(3 + len(loops))
    loops = [loop for loop in loops if loop.times > 1]
    arguments = program, target, source, loops, itemsize
    crossed = any(loop.target == itemsize != loop.source for loop in loops)
    if not (streaming.streamed(*arguments) or (crossed and transposed(*arguments))):
        program.sweep(moves.COPY, [target, source], [Loop(itemsize, 1, 1), *loops], (1, 1))


def rearranging_loops(extents: Sequence[int], target: Staged, source: Staged) -> list[Loop]:
    """The loops that copy a whole tile between two arrangements."""
    loops = []
    for axis, extent in enumerate(extents):
        phases = max(target.phases(axis), source.phases(axis))
        loops.append(Loop(phases, target.offset(axis, 1), source.offset(axis, 1)))
        loops.append(Loop(extent // phases, target.offset(axis, phases), source.offset(axis, phases)))
    return loops


class Piece(NamedTuple):
    """A strided box, as offsets and loops over (tile, columns, weights)."""

    offsets: tuple[int, int, int]
    loops: list[Loop]
    growth: int = 0  # of the first loop, for each turn of the second


def _pieces(axis: Axis, index: int, patch: Patch, staged: Staged) -> Iterator[Piece]:
    """A patch is one box, unless the tile has phases: then its slower index must be split by phase."""
    taps = Loop(patch.taps, axis.dilation, axis.tap_step, axis.tap_weight_step)
    windows = Loop(patch.windows, axis.stride, axis.window_step, axis.window_weight_step)
    cols = patch.tap * taps.source + patch.window * windows.source
    weights = patch.tap * taps.extra + patch.window * windows.extra
    phases = staged.phases(index)
    runs_are_taps = (
        staged.arrangement.runs_are_taps if staged.arrangement and phases > 1 else not taps_outside(axis)
    )
    fast, slow = (taps, windows) if runs_are_taps else (windows, taps)
    if patch.slant:
        slow = Loop(
            slow.times, *(step + patch.slant * more for step, more in zip(slow[1:], fast[1:], strict=True))
        )
    fast = fast._replace(target=staged.offset(index, fast.target))

    def piece(first: int, times: int, every: int) -> Piece:
        budget.spend(4)
        at = staged.offset(index, patch.at + first * slow.target)
        loop = Loop(times, staged.offset(index, every * slow.target), every * slow.source, every * slow.extra)
        return Piece(
            (at, cols + first * slow.source, weights + first * slow.extra), [fast, loop], patch.growth
        )

    budget.spend(6)
    period = indexmath.lattice(phases, slow.target).period
    cuts = [0, *range(phases - patch.at % phases, slow.times, phases), slow.times] if phases > 1 else []
    if slow.target == 1 and 0 < len(cuts) - 1 < period:
        for first, stop in itertools.pairwise(cuts):
            yield piece(first, stop - first, 1)
    else:
        for first in range(min(period, slow.times)):
            yield piece(first, ceil_div(slow.times - first, period), period)


def boxes(axes: Sequence[Axis], patches: Sequence[Sequence[Patch]], staged: Staged) -> Iterator[Piece]:
    """Every combination of the axes' patches, of which those of one axis at most may grow."""
    per_axis = [
        [piece for patch in patches[index] for piece in _pieces(axis, index, patch, staged)]
        for index, axis in enumerate(axes)
    ]
    budget.require(math.prod(map(len, per_axis)) * moves.MOVE_MICROSECONDS)
    for pieces in itertools.product(*per_axis):
        tile, cols, weights = map(
            sum, zip((staged.origin, 0, 0), *(piece.offsets for piece in pieces), strict=True)
        )
        ordered = sorted(pieces, key=lambda piece: not piece.growth)
        yield Piece(
            (tile, cols, weights), [loop for piece in ordered for loop in piece.loops], ordered[0].growth
        )
