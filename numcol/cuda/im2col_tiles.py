"""Plans `kernels.im2col_tiles`, the GPU's im2col for any layout and order.

All tiles have one shape: the last along an axis moves back to overlap its neighbour. A tile is staged in
shared memory, and written out, as rows of a *line*. Each thread keeps its place in the line, and so its
offsets, for good; what differs between rows comes from a table in shared memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numcol import indexmath, tables
from numcol.cuda.launch import INDEX_LIMIT, Launch, Limits, Variant
from numcol.indexmath import Divisor, ceil_div, divisor
from numcol.plan import Axis, Plan, merge_channels, plain_axis
from numcol.tiling import Extents, Unsuitable, contiguous_bytes, shrink

MOST_THREADS = 512
ROW_BYTES = 8
_MOST_ROWS = 1024
_TILES_PER_MULTIPROCESSOR = 24  # enough for an even finish
_LEAST_TILE_BYTES = 8 << 10
_TABLE_WORDS = 500  # parameters may fill 4 KB


def group_size(itemsize: int) -> int:
    """Elements in one global access. More than four would crowd the banks of shared memory."""
    return min(4, 16 // itemsize)


class Split(NamedTuple):
    """How the windows or the taps of an axis are dealt to the tiles."""

    place: Divisor
    tiles: Divisor
    extent: int
    last: int  # where the last tile starts
    position_step: int
    cols_step: tables.Long


class Lattice(NamedTuple):
    """Index i of an axis lies at `i // phases` times `jump` plus `i % phases` times `step`."""

    phases: Divisor
    jump: int
    step: int


class Staged(NamedTuple):
    """An axis of the staged box."""

    count: Divisor
    in_image: Lattice  # in pixels
    in_shared: Lattice  # in bytes
    before: int
    size: int
    border: int
    pixel_step: tables.Long
    first_split: int  # its splits, as places in the table
    stop_split: int


class Digit(NamedTuple):
    """An axis of a tile's box of the columns. Its index i shows staged index `start + i * step`."""

    count: Divisor
    start: int
    step: int
    in_shared: Lattice
    cols_step: tables.Long


class Box(NamedTuple):
    """Rows of a line, and how threads share them. Records from `first` to `middle` make the line."""

    first: int
    middle: int
    stop: int
    length: int
    rows: int
    row_table: int  # in shared memory
    width: Divisor  # threads side by side
    height: int


class Header(NamedTuple):
    pad: tables.Element
    tiles: int
    first_split: int
    stop_split: int
    cols_start: tables.Long
    grouped_reads: int
    aligned_writes: int
    staged: Box
    written: Box


class _Span(NamedTuple):
    """The pixels that a tile stages along one axis: `jumps` times `phases` of them."""

    unit: int  # the distance between pixels that any tap reads
    phases: int
    jumps: int
    jump: int
    lead: int = 0  # pixels before the first tap, staged for alignment's sake


def _span(axis: Axis, windows: int, taps: int, lead: int = 0, group: int = 1) -> _Span:
    stride = axis.stride if windows > 1 else axis.dilation if taps > 1 else 1
    unit = stride if taps == 1 else math.gcd(stride, axis.dilation)
    needed = lead + (taps - 1) * axis.dilation // unit + 1
    phases = min(stride // unit, needed)
    jumps = windows + (needed - 1) // phases
    return _Span(unit, phases, jumps + -jumps % (group // math.gcd(group, phases)), stride, lead)


def _spans(axes: Sequence[Axis], extents: Extents) -> list[_Span]:
    return [_span(axis, *extents[2 * index : 2 * index + 2]) for index, axis in enumerate(axes)]


def _cols_digits(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """(step, index into the extents), innermost first."""
    steps = [step for axis in axes for step in (axis.window_step, abs(axis.tap_step))]
    return sorted(((step, index) for index, step in enumerate(steps)), key=lambda digit: abs(digit[0]))


def _line_axes(counts: Sequence[int], longest: int) -> int:
    """How many of the innermost axes make up a line."""
    return next((n for n in range(len(counts), 1, -1) if math.prod(counts[:n]) <= longest), 1)


def _tile_extents(axes: Sequence[Axis], itemsize: int, limits: Limits) -> list[int]:
    full = [count for axis in axes for count in (axis.windows, axis.kernel)]
    digits, group = _cols_digits(axes), group_size(itemsize)
    share = math.prod(full) * itemsize // (limits.multiprocessors * _TILES_PER_MULTIPROCESSOR)
    most = max(share, min(_LEAST_TILE_BYTES, limits.shared_bytes))

    def fits(extents: Extents) -> bool:
        counts = [span.phases * span.jumps for span in _spans(axes, extents)]
        if math.prod(extents) * itemsize > most or math.prod(counts) * itemsize > limits.shared_bytes:
            return False
        inner = next((extents[index] for _, index in digits if extents[index] > 1), 1)
        line = math.prod(digit.count for digit in _line_digits(digits, extents, itemsize, limits)[0])
        rows = math.prod(counts[_line_axes(counts, limits.threads) :]), math.prod(extents) // line
        return inner <= (limits.threads - 1) * group and max(rows) <= _MOST_ROWS

    def cost(extents: Extents) -> float:
        """Per byte written: the pixels read, and the breaks in both streams."""
        spans = _spans(axes, extents)
        pieces = []
        for span, axis in zip(spans, axes, strict=True):
            step = abs(axis.pixel_step)
            pieces += [
                (
                    step,
                    (span.phases - 1) * span.unit + 1 if span.phases * span.unit < span.jump else span.jump,
                )
            ]
            pieces += [(step * span.jump, span.jumps)]
        staged = math.prod(span.phases * span.jumps for span in spans) / math.prod(extents)
        written = contiguous_bytes(itemsize, [(abs(step), extents[index]) for step, index in digits])
        return staged * (0.5 + 64 / contiguous_bytes(itemsize, pieces)) + 128 / written

    return shrink(full, fits, cost)


class _Part(NamedTuple):
    """A tile's extent, or a factor of it, as an axis of its box of the columns."""

    index: int  # into the extents
    count: int  # type: ignore[assignment]
    scale: int = 1


def _line_digits(
    digits: Sequence[tuple[int, int]], extents: Extents, itemsize: int, limits: Limits
) -> tuple[list[_Part], list[_Part]]:
    """Splits a tile's box of the columns into a contiguous line, and rows."""
    group = group_size(itemsize)
    longest = (limits.threads - 1) * group
    rows = [(step, _Part(index, extents[index])) for step, index in digits if extents[index] > 1]
    line: list[_Part] = []
    length = 1
    while rows and rows[0][0] == length * itemsize:
        step, part = rows[0]
        count = part.count
        if length * count > longest:
            # Offsets add up across a cut through windows, but not through taps. Aligned lines are the best.
            factors = (
                [n for n in range(1, longest // length + 1) if count % n == 0] if part.index % 2 == 0 else [1]
            )
            count = max(factors, key=lambda n: (length * n % group == 0, min(length * n, longest // 2), -n))
            rows[0] = 0, _Part(part.index, part.count // count, count)
        else:
            rows.pop(0)
        line += [_Part(part.index, count)] * (count > 1)
        length *= count
    return line, [part for _, part in rows]


def _grouped_span(axes: Sequence[Axis], extents: Extents, plan: Plan, alignment: int) -> _Span | None:
    """The innermost axis' span, if its pixels can be read in aligned groups that padding never cuts."""
    axis, (windows, taps), group = axes[0], extents[:2], group_size(plan.pixel_bytes)
    dilation, before = axis.as_stored()
    plain = _span(axis, windows, taps)
    lead = -before % group if dilation > 0 else (-before + (taps - 1) * dilation) % group
    moves = [step for count, whole, unit in ((windows, axis.windows, axis.stride), (taps, axis.kernel, dilation))
             if count < whole for step in (count * unit, (whole - count) * unit)]  # fmt: skip
    steps = [other.pixel_step for other in axes[1:] if other.size > 1]
    span = _span(axis, windows, taps, lead, group)
    dense = span.phases == span.jump or (span.phases % group == span.jump % group == 0)
    if (
        axis.pixel_step != plan.pixel_bytes
        or plain.unit != 1
        or not dense
        or (axis.padded and plan.border != indexmath.CONSTANT)
        or math.gcd(axis.size, *moves) % group
        or math.gcd(alignment, *steps) % (group * plan.pixel_bytes)
    ):
        return None
    return span


def _shared_layout(
    axes: Sequence[Axis], spans: Sequence[_Span], extents: Extents
) -> tuple[list[list[int]], int]:
    """Each axis' steps in shared memory, (jump, phase), and the elements in all.

    They follow the columns, so that a line is read in order. Odd steps keep the writes off each other's banks.
    """
    digits = []
    for index, (axis, span) in enumerate(zip(axes, spans, strict=True)):
        windows = abs(axis.window_step) if extents[2 * index] > 1 else math.inf
        taps = abs(axis.tap_step) if extents[2 * index + 1] > 1 else math.inf
        jumps = min(windows, taps) if span.jumps > extents[2 * index] else windows
        digits += [(taps, 0, index, 1, span.phases), (jumps, 1, index, 0, span.jumps)]
    steps, step, previous = [[0, 0] for _ in axes], 1, None
    for _, _, index, which, count in sorted(digit for digit in digits if digit[-1] > 1):
        if step >= 8 and previous != (index, 1):
            step |= 1
        steps[index][which], step, previous = step, step * count, (index, which)
    return steps, step


def _block(vectors: int, rows: int, limits: Limits) -> int:
    """The number of threads that leaves the fewest idle while a tile is written."""

    def usefulness(threads: int) -> float:
        busy = vectors * rows / (threads * ceil_div(rows, threads // vectors))
        return busy * min(1, 2 * threads / limits.threads) ** 0.5 - 0.02 * threads / limits.threads

    least = ceil_div(vectors, limits.warp) * limits.warp
    return max(range(least, limits.threads + 1, limits.warp), key=usefulness)


def launch(plan: Plan, pad: bytes, alignment: int, limits: Limits) -> Launch:
    plan = merge_channels(plan)
    itemsize, group = plan.pixel_bytes, group_size(plan.pixel_bytes)
    axes = sorted(plan.axes, key=lambda axis: (axis.size == 1, abs(axis.pixel_step))) or [plain_axis(1, 0, 0)]
    if max(axis.reach + axis.stride + axis.dilation + axis.size for axis in axes) > INDEX_LIMIT:
        raise Unsuitable
    extents = _tile_extents(axes, itemsize, limits)
    spans = _spans(axes, extents)
    grouped = _grouped_span(axes, extents, plan, alignment)
    spans[0] = grouped or spans[0]
    shared_steps, shared_elements = _shared_layout(axes, spans, extents)
    lattices = [
        Lattice(divisor(span.phases), jump * itemsize, step * itemsize)
        for span, (jump, step) in zip(spans, shared_steps, strict=True)
    ]

    # Tiles count along the columns' innermost axes first, so that blocks running together share pages.
    digits, full = _cols_digits(axes), [count for axis in axes for count in (axis.windows, axis.kernel)]
    places, tiles = {}, 1
    for _, index in digits:
        places[index], tiles = tiles, tiles * ceil_div(full[index], extents[index])

    first_split = tables.FIRST_RECORD + tables.words_in(Header)
    splits: list[Split] = []
    staged = []
    for number, (axis, span) in enumerate(zip(axes, spans, strict=True)):
        dilation, before = axis.as_stored()
        own = first_split + len(splits) * tables.words_in(Split)
        for index, *steps in (
            (2 * number, axis.stride, axis.window_step),
            (2 * number + 1, dilation, abs(axis.tap_step)),
        ):
            extent, count = extents[index], ceil_div(full[index], extents[index])
            if count > 1:
                splits.append(
                    Split(divisor(places[index]), divisor(count), extent, full[index] - extent, *steps)
                )
        before += span.lead + (extents[2 * number + 1] - 1) * max(0, -dilation)
        border = plan.border if axis.padded else indexmath.CONSTANT
        in_image = Lattice(divisor(span.phases), span.jump, span.unit)
        staged.append(Staged(
            divisor(span.phases * span.jumps), in_image, lattices[number], before, axis.size, border, axis.pixel_step,
            own, first_split + len(splits) * tables.words_in(Split),
        ))  # fmt: skip

    def digit(part: _Part) -> Digit:
        number, is_tap = divmod(part.index, 2)
        axis, span = axes[number], spans[number]
        if not is_tap:
            return Digit(
                divisor(part.count),
                0,
                span.phases * part.scale,
                lattices[number],
                axis.window_step * part.scale,
            )
        step = axis.as_stored()[0] // span.unit if extents[part.index] > 1 else 0
        start = span.lead + (extents[part.index] - 1) * max(0, -step)
        return Digit(divisor(part.count), start, step, lattices[number], abs(axis.tap_step))

    line, rows = _line_digits(digits, extents, itemsize, limits)
    if spans[0].lead and extents[1] == 1:
        rows.append(_Part(1, 1))  # the lead belongs to the taps, even to a single one
    length, row_count = (math.prod(part.count for part in parts) for parts in (line, rows))
    written = [*map(digit, line + rows)]
    cols_start = plan.cols_start + sum((axis.kernel - 1) * min(0, axis.tap_step) for axis in axes)
    moves = [split.cols_step * count for split in splits for count in (split.extent, split.last)]
    moves += [row.cols_step for row in written[len(line) :] if row.count.value > 1]
    aligned = math.gcd(alignment, cols_start, length * itemsize, *moves) % (group * itemsize) == 0
    vectors = ceil_div(length + (0 if aligned else group - 1), group)
    threads = _block(vectors, row_count, limits)

    counts = [record.count.value for record in staged]
    middle = _line_axes(counts, limits.threads)
    staged_length, staged_rows = math.prod(counts[:middle]), math.prod(counts[middle:])
    reads = staged_length // (group if grouped else 1)
    width = ceil_div(reads, ceil_div(reads, threads))
    row_table = ceil_div(shared_elements * itemsize, 16) * 16
    first_staged = first_split + len(splits) * tables.words_in(Split)
    first_digit = first_staged + len(staged) * tables.words_in(Staged)
    end = first_digit + len(written) * tables.words_in(Digit)
    shared_bytes = row_table + (staged_rows + row_count) * ROW_BYTES
    farthest = sum(
        axis.size * abs(axis.pixel_step)
        + axis.windows * abs(axis.window_step)
        + axis.kernel * abs(axis.tap_step)
        for axis in axes
    )
    if tiles > INDEX_LIMIT or shared_bytes > 48 << 10 or end > _TABLE_WORDS or farthest >= 1 << 45:
        raise Unsuitable
    header = Header(
        tables.element_words(pad), tiles, first_split, first_staged, cols_start, grouped is not None, aligned,
        Box(first_staged, first_staged + middle * tables.words_in(Staged), first_digit, staged_length, staged_rows,
            row_table, divisor(width), threads // width),
        Box(first_digit, first_digit + len(line) * tables.words_in(Digit), end, length, row_count,
            row_table + staged_rows * ROW_BYTES, divisor(vectors), threads // vectors),
    )  # fmt: skip
    variant = Variant("im2col_tiles", (itemsize,), _TABLE_WORDS)
    return Launch(variant, tiles, threads, shared_bytes, [header, splits, staged, written])
