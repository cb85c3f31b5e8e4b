"""col2im at chosen places. A task owns a *tile* of the image, whose accumulators lie in scratch memory.

It goes through the sorted records of the cells that reach the tile, and adds each window's boxes. Tiles do
not depend on the number of threads, and so neither do the bits.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.extending import register_jitable

from numcol.core.dtypes import Reduction
from numcol.core.indexmath import CONSTANT, ceil_div, round_up
from numcol.core.tiles import shrink
from numcol.cpu.columns.strided import instructions, microkernels
from numcol.cpu.columns.strided.microkernels import Args
from numcol.cpu.places import boxes
from numcol.cpu.places.boxes import BOX_BYTES, CURSORS_BYTES, Form, cursor, origin
from numcol.cpu.primitives.words import Word, counting
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, call_address, compile_function, on_words
from numcol.jit import tables
from numcol.jit.host import LINE
from numcol.jit.memory import fetch_line
from numcol.jit.primitives import I64, Value
from numcol.jit.tables import word
from numcol.ops.places.plan import WORD, Col2imAtPlan, Grid, Places
from numcol.ops.places.positions import cells_reaching
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Program

_MOST_FETCHED = 8 * LINE  # the microkernel prefetches the rest as it goes
_BLOCK = 256  # records that are classed at a time
_TILE_BYTES = 256 << 10  # of sums and counts, which must stay in the L2 cache
_ALIASING_BYTES = 1024  # rows a multiple of this apart would fight for the same sets of the cache
_COUNTS = _TILE_BYTES + 17 * LINE  # from a sum to its count: not a multiple of a page
_NEAR_BYTES = 16 << 10  # of a tile that stays in the L1 cache, which is best for few windows
# Rough costs: to test a record, to start a further box, and a row of one; to start a tile, and a run of it in
# the image; and for each accumulator that is not in the L1 cache.
_TEST_CYCLES, _BOX_CYCLES, _ROW_CYCLES = 12, 250, 6
_TILE_CYCLES, _RUN_CYCLES, _FAR_PIXEL_CYCLES = 800, 100, 0.3


class _Job(NamedTuple):
    """Before it comes an interpreter's header, and after it the axes, innermost first."""

    fetched: int  # bytes of a window to prefetch
    places: Places
    axes: int
    tiles: int  # of an image
    accumulators: int  # of a tile
    cells: int  # of an image
    record_bytes: int
    cols_start: int
    weights_start: int
    weighted: int
    keeps_pixels: int  # that no window covers
    ahead: int  # records between a prefetch and its use
    reset: int  # the microkernels
    add: int
    finish: int
    walker: int


class _Cut(NamedTuple):
    grid: Grid  # its piece has the steps of the accumulators
    pixels: int  # of a tile
    word: int  # of its position in a record, or 0 along a plain axis


_JOB = _FETCHED = tables.words_in(instructions.Header)
_read_job = tables.reader(_Job, first=_JOB)
_read_cut = tables.reader(_Cut, first=_JOB + tables.words_in(_Job))
_IDENTITY, _ONE = instructions.IDENTITY[1], instructions.ONE[1]
_reach, _ = boxes.variables("first", "count")  # of the cells along an axis
_margins, _MARGINS_BYTES = boxes.variables("pixels", "inside", "near", "record")
# Scratch memory starts with the cursors and their box.
_WHOLE, _TILE, _REACHES = (CURSORS_BYTES + index * BOX_BYTES for index in range(1, 4))
_ORIGINS = _REACHES + CURSORS_BYTES
_MARGINS = _ORIGINS + _BLOCK * boxes.ORIGIN_BYTES
_TOTALS = round_up(_MARGINS + _BLOCK * _MARGINS_BYTES, LINE)


def _emit_fetch(builder: Any, window: Value, table: Value) -> None:
    """Prefetches the start of a window's entries: the sorted windows lie far apart in the columns."""
    with counting(Word(builder, table)[_FETCHED], 0, LINE) as offset:
        fetch_line(builder, builder.add(window, offset.value))


_fetch = on_words(_emit_fetch)


@functools.cache
def _microkernels(reduction: Reduction) -> tuple[Compiled, ...]:
    """To reset a tile, to add a box, and to finish a tile."""
    size, source = reduction.accumulator.itemsize, reduction.source.itemsize

    def with_addresses(args: Args, *addresses: Any) -> Args:
        return args._replace(addresses=list(addresses))

    def reset(builder: Any, args: Args) -> None:
        identity = builder.add(args.table, I64(_IDENTITY))
        for offset in (0, _COUNTS)[: 1 + reduction.counted]:
            own = with_addresses(args, builder.add(args.addresses[0], I64(offset)), identity)
            microkernels.fill(builder, boxes.along_run(own), size)

    def add(builder: Any, args: Args, one_weight: bool, in_runs: bool) -> None:
        args = boxes.along_run(args) if in_runs else args
        _emit_fetch(builder, builder.add(args.addresses[1], args.ahead[1]), args.table)
        microkernels.reduce(builder, args, reduction, one_weight)
        if reduction.counted:
            totals, cols, weights = args.addresses
            counts = with_addresses(args, builder.add(totals, I64(_COUNTS)), cols, weights)
            microkernels.merge(builder, counts, reduction, one_weight)

    def finish(builder: Any, args: Args, in_runs: bool) -> None:
        args = boxes.operands(args, 1, 0, 0)._replace(ahead=[args.loops[1][2], I64(0)])  # the next row
        args = with_addresses(args, *args.addresses[:2], builder.add(args.addresses[2], I64(_COUNTS)))
        microkernels.epilogue(builder, boxes.along_run(args) if in_runs else args, reduction)

    sums, bind = (0, 0, size), functools.partial
    adding = [
        Form([sums, (0, 1, source), (0, 2, step)], bind(add, one_weight=not step, in_runs=True))
        for step in (0, size)[: 1 + reduction.weighted]
    ]
    adding.append(Form([], bind(add, one_weight=True, in_runs=False)))
    finishing = [
        Form([sums, (0, 1, reduction.result.itemsize)], bind(finish, in_runs=True)),
        Form([], bind(finish, in_runs=False)),
    ]
    return (
        boxes.microkernel([Form([], reset)], 1, "reset", size, reduction.counted),
        boxes.microkernel(adding, 1, "add", reduction),
        boxes.microkernel(finishing, 0, "finish", reduction),
    )


@register_jitable
def _start_tile(table: int, scratch: int, tile: int) -> tuple[int, int, int, int, int]:
    """Sets the cursors, the boxes and the cells' ranges. Returns the tile's offsets in the accumulators,
    the image, the columns and the weights, and how many cells reach it."""
    job, whole = _read_job(table), scratch + _WHOLE
    corner, image, cols, weights, cells = 0, 0, job.cols_start, job.weights_start, 1
    boxes.clear(whole)
    boxes.clear(scratch + _TILE)
    for index in range(job.axes):
        grid, most, at = _read_cut(table, index)
        axis, tiles = grid.piece, ceil_div(grid.piece.size, most)
        tile, low = tile // tiles, tile % tiles * most
        high, taps = min(low + most, axis.size), axis.kernel
        if at == 0:
            taps, cols, weights = high - low, cols + low * axis.tap_step, weights + low * axis.weight_step
        else:
            first, stop = cells_reaching(low, high, grid)
            _reach(scratch + _REACHES, index).first = first
            _reach(scratch + _REACHES, index).count = stop - first
            cells *= stop - first
        corner, image = corner + low * axis.pixel_step, image + low * grid.whole.pixel_step
        boxes.aim(cursor(scratch, index), axis, low, taps, low, high)
        boxes.wrap_in_loop(whole, taps, axis.dilation * axis.pixel_step, axis.tap_step, axis.weight_step)
        boxes.wrap_in_loop(scratch + _TILE, high - low, axis.pixel_step, grid.whole.pixel_step, 0)
    return corner, image, cols, weights, cells


@register_jitable
def _add_records(
    table: int, scratch: int, first: int, count: int, totals: int, cols: int, weights: int
) -> bool:
    """Tells whether any came near the tile. `first` is a record's address, and `totals` that of pixel 0.

    Where a window lies is random, so the records are classed without branches: a margin is negative if the
    window crosses the tile's edge, or misses the tile.
    """
    job, origins, margins = _read_job(table), scratch + _ORIGINS, scratch + _MARGINS
    size, start, inside, crossing = job.record_bytes, totals, 0, 0
    for index in range(job.axes):
        if _read_cut(table, index).word == 0:
            start += cursor(scratch, index).low * cursor(scratch, index).pixel_step
    for number in range(count):
        own = _margins(margins, number)
        own.pixels, own.inside, own.near = start, 0, 0
    for index in range(job.axes):
        grid, _, at = _read_cut(table, index)
        low = cursor(scratch, index).low
        high = cursor(scratch, index).high
        axis = grid.piece
        for number in range(count if at else 0):
            own, position = _margins(margins, number), word(first + number * size, at)
            end = position + axis.span
            folds = position | (axis.size - end) if axis.border != CONSTANT else 0
            own.pixels += position * axis.pixel_step
            own.inside |= (position - low) | (high - end)
            own.near |= ((high - 1 - position) | (end - 1 - low)) & ~folds
    for number in range(count):
        own, record, listed = _margins(margins, number), first + number * size, origin(origins, inside)
        listed.pixels, listed.cols = own.pixels, cols + word(record, 0)
        listed.weights = weights + word(record + size, -1) * job.weighted
        inside, crosses = inside + (own.inside >= 0), (own.inside & ~own.near) < 0
        _margins(margins, crossing).record = record
        crossing += crosses
    boxes.apply_to_all(job.add, scratch + _WHOLE, origins, inside, job.ahead, table)
    for number in range(crossing):
        record = _margins(margins, number).record
        _fetch(cols + word(_margins(margins, min(number + 2, crossing - 1)).record, 0), table)
        for index in range(job.axes):
            if _read_cut(table, index).word != 0:
                cursor(scratch, index).position = word(record, _read_cut(table, index).word)
        factors = weights + word(record + size, -1) * job.weighted
        call_address(job.walker, job.add, scratch, job.axes, totals, cols + word(record, 0), factors, table)
    return inside + crossing > 0


@register_jitable
def _cells_from(table: int, scratch: int, number: int) -> tuple[int, int]:
    """One of the cells that reach the tile, by its number among them; and how many follow it in a row."""
    cell, place, count = 0, 1, 0
    for index in range(_read_job(table).axes):
        cut, reach = _read_cut(table, index), _reach(scratch + _REACHES, index)
        if cut.word != 0:
            number, own = number // reach.count, reach.first + number % reach.count
            count = count or (-own if own < 0 else reach.first + reach.count - own)
            cell, place = cell + (own + cut.grid.cells * (own < 0)) * place, place * cut.grid.cells
    return cell, count


def _sum(table: int, addresses: int, _: int, __: int, scratch: int, thread: int, threads: int) -> None:
    job, starts, totals = _read_job(table), word(addresses, WEIGHT), scratch + _TOTALS
    cells, size = job.places.images * job.cells, job.record_bytes
    records = starts + (cells + 1) * WORD
    weights = word(addresses, FIRST_OPERAND) if job.weighted else table + _ONE
    # Places may crowd, so the threads take turns at the tiles. Each starts elsewhere, on pages of its own.
    turns, touched = ceil_div(job.places.images * job.tiles - thread, threads), True
    for turn in range(turns):
        task = (turn + turns * thread // threads) % turns * threads + thread
        image = task // job.tiles
        if touched:
            boxes.clear(scratch + _TILE)
            boxes.wrap_in_loop(scratch + _TILE, job.accumulators, 1, 0, 0)
            boxes.apply(job.reset, scratch + _TILE, totals, 0, 0, table)
        corner, pixels, cols, factors, reaching = _start_tile(table, scratch, task % job.tiles)
        number, touched = 0, False
        while number < reaching:
            cell, count = _cells_from(table, scratch, number)
            first = word(starts, image * job.cells + cell)
            stop = word(starts, image * job.cells + cell + count)
            for start in range(first, stop, _BLOCK):
                touched |= _add_records(
                    table, scratch, records + start * size, min(_BLOCK, stop - start), totals - corner,
                    word(addresses, IMAGE) + cols, weights + factors,
                )  # fmt: skip
            number += count
        if touched or not job.keeps_pixels:
            pixels += word(addresses, RESULT) + image * job.places.image_pixel_step
            boxes.apply(job.finish, scratch + _TILE, totals, pixels, 0, table)


@functools.cache
def _kernel() -> Compiled:
    return compile_function(_sum)


@functools.lru_cache(maxsize=64)
def _tile(grids: tuple[Grid, ...], pieces: int, most: int, cached: int) -> list[int]:
    """The quickest extents for about so many pieces: of `most` pixels, or of the `cached` few."""
    axes = [grid.piece for grid in grids]
    pixels, outer = math.prod(axis.size for axis in axes), 1 if axes[0].spatial else 2  # channels run on

    def cycles(extents: Sequence[int]) -> float:
        tests, parts, tile = 1.0, [], math.prod(extents)
        for (_, axis, _, shift, _), extent in zip(grids, extents, strict=True):
            tiles, span = axis.size / extent, axis.span if axis.spatial else axis.size
            tests *= min(1 + (span + (1 << shift)) / extent, tiles)
            parts.append(min(1 + (span - 1) / extent, axis.kernel, tiles))
        rows = math.prod(parts[:outer]) * math.prod(axis.kernel for axis in axes[outer:])
        run = math.prod(extents[: outer if extents[0] == axes[0].size else 1])
        for_a_piece = _TEST_CYCLES * tests + _BOX_CYCLES * (math.prod(parts) - 1) + _ROW_CYCLES * rows
        for_a_pixel = _TILE_CYCLES / tile + _RUN_CYCLES / run + _FAR_PIXEL_CYCLES * (tile > cached)
        return pieces * for_a_piece + pixels * for_a_pixel

    large = shrink([axis.size for axis in axes], lambda extents: math.prod(extents) <= most, cycles)
    return min(large, shrink(large, lambda extents: math.prod(extents) <= cached, cycles), key=cycles)


def _without_steps(grid: Grid) -> Grid:
    """Those in the columns may change with the number of places, and `_tile` need not think again."""
    axis = grid.piece._replace(tap_step=0)
    return grid._replace(whole=axis, piece=axis)


def in_tiles(plan: Col2imAtPlan) -> Program:
    sort, reduction, loops = plan.sort, plan.reduction, plan.sort.loops
    size, spatial = reduction.accumulator.itemsize, list(enumerate(sort.grids, 1))
    numbered = [spatial.pop() if axis.spatial else (0, Grid(axis, axis, 1, 0, 1)) for axis in loops.axes]
    work = sort.pieces * boxes.WINDOW_BYTES + (loops.windows * loops.taps + loops.pixels) * size
    share = 2 << (loops.pixels * threads.tile_bytes(work) // work).bit_length()
    pieces = 1 << (sort.pieces // loops.places.images).bit_length()
    pixel_bytes = size * (1 + reduction.counted)
    most, cached = min(_TILE_BYTES // pixel_bytes, share), _NEAR_BYTES // pixel_bytes
    extents = _tile(tuple(_without_steps(grid) for _, grid in numbered), pieces // 2, most, cached)
    steps = [size]
    for extent in extents:
        steps.append(steps[-1] * extent + LINE * (steps[-1] * extent % _ALIASING_BYTES == 0))
    cuts = [
        _Cut(grid._replace(piece=grid.piece._replace(pixel_step=step)), extent, at)
        for (at, grid), extent, step in zip(numbered, extents, steps, strict=False)
    ]
    tiles = math.prod(ceil_div(cut.grid.whole.size, cut.pixels) for cut in cuts)
    piece_bytes = math.prod(min(cut.grid.piece.kernel, cut.pixels) for cut in cuts) * loops.cols_bytes
    code = [each.address for each in (*_microkernels(reduction), boxes.walker())]
    job = _Job(
        min(piece_bytes + LINE - 1, _MOST_FETCHED), loops.places, len(cuts), tiles, steps[-1] // size,
        sort.cells // loops.places.images, sort.record_words * WORD, loops.cols_start, loops.weights_start,
        reduction.weighted, reduction.accumulate and not reduction.counted, boxes.windows_ahead(piece_bytes),
        *code,
    )  # fmt: skip
    header = instructions.Header(0, 0, *instructions.header_constants(plan.fill, reduction))
    scratch = _TOTALS + _COUNTS * reduction.counted + steps[-1]
    return boxes.program(_kernel(), [header, job, cuts], scratch, loops.places.images * tiles, work)
