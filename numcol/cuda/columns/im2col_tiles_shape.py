"""The shape of a tile of `im2col_tiles`: its extents in the columns, its pixels, and its block."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Extents, contiguous_bytes, shrink
from numcol.cuda.runtime.launch import CHUNK, Limits
from numcol.ops.columns.plan import Axis

_MOST_ROWS = 512  # their tables share a block's memory with the pixels
_TILES_PER_MULTIPROCESSOR = 16  # enough for an even finish
_LEAST_TILE_BYTES = 8 << 10  # or most of a block's threads would have nothing to write
_AMPLE_TILE_BYTES = 96 << 10  # below this a tile's fixed costs show, so tiles may be twice their share
_WRITE_BREAK, _READ_BREAK = 256, 64  # what a break in each stream costs, in bytes moved


def packet_size(itemsize: int) -> int:
    """Elements in one global access. More than four would crowd the banks of shared memory."""
    return min(4, CHUNK // itemsize)


def full_extents(axes: Sequence[Axis]) -> list[int]:
    """Extents list the windows and the taps of each axis in turn."""
    return [count for axis in axes for count in (axis.windows, axis.kernel)]


def cols_dims(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """(step in the columns, index into the extents), innermost first."""
    steps = [step for axis in axes for step in (axis.window_step, abs(axis.tap_step))]
    return sorted(((step, index) for index, step in enumerate(steps)), key=lambda dim: abs(dim[0]))


class Span(NamedTuple):
    """The pixels that a tile stages along one axis: `jumps` clusters of `phases`. No other is ever read."""

    phases: int
    unit: int  # pixels between phases
    jumps: int
    jump: int  # pixels between clusters
    lead: int = 0  # pixels before the first tap, staged for alignment's sake

    @property
    def pixels(self) -> int:
        return self.phases * self.jumps


def span(axis: Axis, windows: int, taps: int, lead: int = 0, packet: int = 1) -> Span:
    """For a tile of `windows` and `taps`, lengthened to a multiple of `packet` pixels."""
    stride = axis.stride if windows > 1 else axis.dilation if taps > 1 else 1
    unit = stride if taps == 1 else math.gcd(stride, axis.dilation)
    needed = lead + (taps - 1) * axis.dilation // unit + 1
    phases = min(stride // unit, needed)
    jumps = windows + (needed - 1) // phases
    return Span(phases, unit, jumps + -jumps % (packet // math.gcd(packet, phases)), stride, lead)


def spans(axes: Sequence[Axis], extents: Extents) -> list[Span]:
    return [span(axis, *extents[2 * index : 2 * index + 2]) for index, axis in enumerate(axes)]


class ExtentPart(NamedTuple):
    """One of a tile's extents, or a factor of one that is cut between the line and the rows."""

    extent: int  # its index among the extents
    length: int
    scale: int = 1


def line_and_rows(
    axes: Sequence[Axis], extents: Extents, itemsize: int, limits: Limits
) -> tuple[list[ExtentPart], list[ExtentPart]]:
    """Splits a tile of the columns into a contiguous line, which a block spans, and rows."""
    packet = packet_size(itemsize)
    longest = (limits.threads - 1) * packet
    rows = [
        (step, ExtentPart(index, extents[index])) for step, index in cols_dims(axes) if extents[index] > 1
    ]
    line: list[ExtentPart] = []
    length = 1
    while rows and rows[0][0] == length * itemsize:
        part = rows.pop(0)[1]
        taken = part.length
        if length * taken > longest:
            # Offsets add up across a cut through windows, but not through taps. An aligned line is best.
            most = longest // length if part.extent % 2 == 0 else 1
            factors = [n for n in range(1, most + 1) if taken % n == 0]
            taken = max(factors, key=lambda n: (length * n % packet == 0, min(length * n, longest // 4), -n))
            rows.insert(0, (0, ExtentPart(part.extent, part.length // taken, taken)))
        line += [ExtentPart(part.extent, taken)] * (taken > 1)
        length *= taken
    return line, [part for _, part in rows]


def _spans_a_line(axes: Sequence[Axis], extents: Extents, itemsize: int, limits: Limits) -> bool:
    """Whether a block is wide enough for the innermost extent, in the columns and in the image."""
    inner = next((extents[index] for _, index in cols_dims(axes) if extents[index] > 1), 1)
    phases = span(axes[0], extents[0], extents[1]).phases
    return inner <= (limits.threads - 1) * packet_size(itemsize) and phases <= limits.threads // 2


def tile_extents(axes: Sequence[Axis], itemsize: int, limits: Limits) -> list[int]:
    full, dims = full_extents(axes), cols_dims(axes)
    share = math.prod(full) * itemsize // (limits.multiprocessors * _TILES_PER_MULTIPROCESSOR)
    most = max(share, min(2 * share, _AMPLE_TILE_BYTES), min(_LEAST_TILE_BYTES, limits.shared_bytes))

    def fits(extents: Extents) -> bool:
        staged = spans(axes, extents)
        pixels = math.prod(each.pixels for each in staged)
        if math.prod(extents) * itemsize > most or pixels * itemsize > limits.shared_bytes:
            return False
        written_rows = math.prod(part.length for part in line_and_rows(axes, extents, itemsize, limits)[1])
        staged_rows = pixels // max(staged[0].pixels, limits.threads // 4)
        return (
            _spans_a_line(axes, extents, itemsize, limits)
            and max(written_rows, 2 * staged_rows) <= _MOST_ROWS
        )

    def cost(extents: Extents) -> float:
        """Per byte of the columns: what is written twice, the pixels read, and the breaks in both streams."""
        staged, pieces = spans(axes, extents), []
        for each, axis in zip(staged, axes, strict=True):
            cluster = each.jump if each.phases * each.unit == each.jump else (each.phases - 1) * each.unit + 1
            pieces += [(abs(axis.pixel_step), cluster), (abs(axis.pixel_step) * each.jump, each.jumps)]
        reads = math.prod(each.pixels for each in staged) / math.prod(extents)
        read = contiguous_bytes(itemsize, pieces)
        written = contiguous_bytes(itemsize, [(abs(step), extents[index]) for step, index in dims])
        overlap = math.prod(
            ceil_div(whole, extent) * extent / whole for whole, extent in zip(full, extents, strict=True)
        )
        return overlap * (1 + reads * (1 + _READ_BREAK / read) + _WRITE_BREAK / written)

    # Halving alone can end far from the best shape, so trade one extent for another while that helps.
    extents = shrink(full, fits, cost)
    while True:
        trades = []
        for grown, halved in itertools.permutations([i for i, whole in enumerate(full) if whole > 1], 2):
            for factor in (2, 4) if extents[grown] < full[grown] and extents[halved] > 1 else ():
                trade = list(extents)
                trade[grown] = ceil_div(full[grown], ceil_div(full[grown], factor * extents[grown]))
                trade[halved] = ceil_div(extents[halved], factor)
                trades.append(trade)
        better = next(
            filter(fits, sorted((t for t in trades if cost(t) < 0.98 * cost(extents)), key=cost)), None
        )
        if better is None:
            break
        extents = better

    # Tiles should start on whole packets of the image.
    for index, move in enumerate((axes[0].stride, axes[0].dilation)):
        unit = packet_size(itemsize) // math.gcd(packet_size(itemsize), move)
        if full[index] % unit == 0 and extents[index] > unit:
            rounded = [*extents[:index], ceil_div(extents[index], unit) * unit, *extents[index + 1 :]]
            extents = rounded if _spans_a_line(axes, rounded, itemsize, limits) else extents
    return extents


def shared_layout(
    axes: Sequence[Axis], staged: Sequence[Span], extents: Extents
) -> tuple[list[list[int]], int]:
    """Each axis' steps in shared memory, (jump, phase), and the elements in all.

    They follow the columns, so that a line is read in order. Odd steps spread the writes over the banks.
    """
    dims = []
    for index, (axis, each) in enumerate(zip(axes, staged, strict=True)):
        windows = abs(axis.window_step) if extents[2 * index] > 1 else math.inf
        taps = abs(axis.tap_step) if extents[2 * index + 1] > 1 else math.inf
        jumps = min(windows, taps) if each.jumps > extents[2 * index] else windows
        dims += [(taps, 0, index, 1, each.phases), (jumps, 1, index, 0, each.jumps)]
    steps, step, previous = [[0, 0] for _ in axes], 1, None
    for _, _, index, which, count in sorted(dim for dim in dims if dim[-1] > 1):
        if step >= 8 and previous != (index, 1):
            step |= 1
        steps[index][which], step, previous = step, step * count, (index, which)
    return steps, step


def block_size(packets: int, rows: int, least: int, limits: Limits) -> int:
    """The number of threads that leaves the fewest idle while `rows` of `packets` are written."""

    def usefulness(threads: int) -> float:
        busy = packets * rows / (threads * ceil_div(rows, threads // packets))
        # Small blocks overlap each other's phases better, down to where shared memory limits their number.
        return busy * min(1, 2.5 * threads / limits.threads) ** 0.5 - 0.1 * threads / limits.threads

    return max(
        range(ceil_div(max(packets, least), limits.warp) * limits.warp, limits.threads + 1, limits.warp),
        key=usefulness,
    )
