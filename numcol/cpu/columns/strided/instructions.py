"""The interpreter's instruction set, and its assembler.

An instruction applies one microkernel inside a nest of loops, and each kind of tile has a short program of
them. Programs are written in Python, once for each shape, so one compiled kernel serves every window, rank
and layout. Every `LoopDim` here has three steps in bytes: the target's, the source's and the extra operand's.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim, coalesce
from numcol.core.dtypes import Reduction
from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.columns import budget
from numcol.cpu.columns.partition import AxisTiles, all_tiles
from numcol.cpu.columns.strided import streams
from numcol.cpu.columns.table import Table
from numcol.jit import tables
from numcol.jit.host import LINE, VECTOR_BYTES

# The buffers in which an operand may lie.
SOURCE, TARGET, WEIGHTS, SCRATCH, TABLE = range(5)
Operand = tuple[int, int]  # a buffer, and an offset in bytes

# The opcodes. A SPLAT form reads one element of the extra operand for a whole run.
COPY, COPY_MASKED, STREAM, FILL, REDUCE, REDUCE_SPLAT, MERGE, MERGE_SPLAT, EPILOGUE = range(9)
GATHER, GATHER_MASKED, GATHER_PAIRS, FIRST_TRANSPOSE = range(9, 13)
_SPLAT_FORM = {REDUCE: REDUCE_SPLAT, MERGE: MERGE_SPLAT}

INNER_LOOPS = 3  # a microkernel runs these itself
FIXED_LOOPS = INNER_LOOPS + 1  # every instruction has these; further ones cost a division in each iteration
ONCE = LoopDim(1, (0, 0, 0))
_LOOKAHEAD = 2048  # bytes of work between a prefetch and its use: about memory's latency times its rate
_LONGEST_LOOKAHEAD = 16 << 10  # what is prefetched earlier leaves the first-level cache unused
# A few copies of so few bytes cost less than starting their loop, which is then interchanged with the next.
_TINY_RUN, _FEW_ITERATIONS = 16, 5
# A copy has no loop for the rows of the commonest windows, if one store takes each.
UNROLLED_RUNS, UNROLLED_TURNS = (4, 8, 16, 32), (2, 3)
INSTRUCTION_MICROSECONDS = 25  # to plan one
_TILES_OF_A_SETUP = 16  # on average, if it is costly
_MOST_PROGRAMS, _MOST_WORDS = 1024, 1 << 19  # bound the memory of a cached plan


class Instruction(NamedTuple):
    """In the table its loops follow it, innermost first, each as its extent and its steps."""

    opcode: int
    run: int  # contiguous elements, inside all the loops
    target_buffer: int
    target: int
    source_buffer: int
    source: int
    extra_buffer: int
    extra: int
    target_ahead: int  # the prefetch distance
    source_ahead: int
    taps: int  # the offset of a gather's list in the table
    run_growth: int  # added to `run` in each iteration of the last fixed loop
    loop_growth: int  # likewise added to the extent of the first loop
    outer_loops: int  # beyond the fixed ones
    outer_extent: int  # the product of their extents


class Tile(NamedTuple):
    """A program in the table, and the offsets at which to run it."""

    setup: int  # the instructions from here to `start` are skipped if the tile before had the same program
    start: int
    stop: int
    source: int
    target: int
    weights: int


class Header(NamedTuple):
    tiles: int
    first_tile: int
    element: int  # the pad value, or the fill value; 16 bytes
    element_high: int
    identity: int  # of the reduction, as an accumulator
    one: int  # likewise: the weight of a tap that has none


INSTRUCTION_WORDS, TILE_WORDS, LOOP_WORDS = len(Instruction._fields), len(Tile._fields), 1 + len(ONCE.steps)
ELEMENT, IDENTITY, ONE = ((TABLE, 8 * Header._fields.index(name)) for name in ("element", "identity", "one"))


def header_constants(element: bytes, reduction: Reduction | None = None) -> list[int]:
    """A `Header`'s fields from `element` on."""
    numbers = [np.array(n, reduction.accumulator) for n in (reduction.identity, 1)] if reduction else []
    words = [tables.element_words(number.tobytes()).low for number in numbers]
    return [*tables.element_words(element), *(words or (0, 0))]


def in_memory_order(loops: Sequence[LoopDim], operand: int = 0) -> list[LoopDim]:
    """Sorted by the steps of one operand, innermost first, and coalesced."""
    budget.spend(3 + len(loops))
    return coalesce(sorted([loop for loop in loops if loop.extent > 1], key=lambda x: abs(x.steps[operand])))


def _prefetch_distance(loops: Iterable[LoopDim], operand: int, work: int) -> int:
    """How far an operand advances while a prefetch completes. The innermost iteration handles `work` bytes.

    Where the operand comes in short pieces, the distance follows a loop that leaps the gaps between them, if
    most of the prefetches then land inside that loop.
    """
    distance, covered = 0, 0
    for extent, steps in loops:
        if work > _LONGEST_LOOKAHEAD:
            break
        step = steps[operand]
        continues = 0 < covered <= step <= covered * 9 // 8
        # A piece that lies apart straddles one more line, and shares its first with the tile before.
        apart = LINE * (step > covered + LINE > LINE)
        iterations = ceil_div(_LOOKAHEAD, work + apart)
        leaps = step != 0 and not continues and (distance == 0 or extent >= 4 * iterations)
        if leaps:
            distance = iterations * step + apart * 3 // 4
        covered, work = extent * step if leaps or continues else 0, extent * work
    return distance


def is_unrolled(run: int, turns: int) -> bool:
    return run in UNROLLED_RUNS and turns in UNROLLED_TURNS


def _cycles(
    opcode: int,
    run: int,
    loops: Sequence[LoopDim],
    sizes: Sequence[int],
    work: int,
    growth: tuple[int, int],
    is_far: bool,
) -> float:
    """An instruction's cost, fitted to timings on Zen 3 and 4. The arguments are `Assembler.emit`'s."""
    first, *others = (loop.extent for loop in loops)
    run, first = run + growth[0] * (others[2] - 1) // 2, first + growth[1] * (others[2] - 1) // 2
    starts, size = math.prod(others), max(sizes)
    vectors = ceil_div(run * size, VECTOR_BYTES)
    if opcode >= FIRST_TRANSPOSE:
        each = 0.07 + 1.4 * size / VECTOR_BYTES
        if first == 2:  # one block covers this loop, and many iterations of the next
            first, starts = first * others[0], starts // others[0]
    elif opcode in (GATHER, GATHER_MASKED, GATHER_PAIRS):
        vectors = ceil_div(run * max(sizes[1:]), VECTOR_BYTES)
        blocks = ceil_div(vectors, 4) if vectors > 3 else ceil_div(vectors, 2)
        taps = (work - sizes[0]) / sizes[1]
        apart = is_far or opcode != GATHER  # with channels last, the taps lie in a few streams
        streams = 0.11 * apart * min(taps, 32) * run * sizes[1] / LINE  # the more at once, the slower each
        each = 3.5 * blocks + taps * (2.2 * blocks + 0.5 * vectors + streams)
    elif opcode in (FILL, EPILOGUE, MERGE_SPLAT):
        stores = vectors if vectors > 1 else ceil_div(run, 4) if run > 4 else run
        each = 4 + (1 + (opcode == EPILOGUE)) * stores
    else:
        # A load that partly overlaps the store before it must wait: store forwarding fails.
        waits = (
            opcode in (REDUCE, REDUCE_SPLAT, MERGE) and first > 1 and 0 < abs(loops[0].steps[0]) < run * size
        )
        if opcode == COPY and is_unrolled(run, first):
            return 50 * math.prod(others[INNER_LOOPS - 1 :]) + starts * (2 + 1.5 * first)
        each = 1.6 * vectors + 5 * waits * (vectors < 8)
    return 50 * math.prod(others[INNER_LOOPS - 1 :]) + starts * (3 + first * each)


class Assembler:
    """Collects the programs of one call, one after the other."""

    def __init__(self, alignment: int, is_far: bool) -> None:
        self.is_far = is_far  # whether the arrays lie beyond the cache
        self.alignment = alignment  # divides every tile's address in the target, if stores may be streamed
        self.table = Table(len(Header._fields), LINE)
        self.words: list[int] = []
        self.start, self.cycles = 0, 0.0  # of the current program, after its setup
        self.scratch = 0  # the most bytes that any program needs
        self._vectorised: dict[object, tuple[list[int], float]] = {}  # words and cycles, for any offsets

    def end_setup(self) -> None:
        self.start, self.cycles = len(self.words), 0.0

    def _extend(self, words: list[int], cycles: float) -> None:
        self.words += words
        self.cycles += cycles
        if max(len(self.words), len(self.table.content) // 8) > _MOST_WORDS:
            raise Unsuitable

    def emit(
        self, opcode: int, run: int, operands: Sequence[Operand], loops: Sequence[LoopDim] = (),
        sizes: Sequence[int] = (0, 0), work: int = 0, taps: int = 0, growth: tuple[int, int] = (0, 0),
        ordered: int = 0,
    ) -> None:  # fmt: skip
        """An instruction exactly as given. `operands` are the target, the source and perhaps an extra one.

        For prefetching, `sizes` are their steps along a run, and `work` is the bytes handled in each step.
        The turns of the first `ordered` loops overwrite each other, and so must keep their order.
        """
        budget.spend(INSTRUCTION_MICROSECONDS)
        ahead, nest = [0, 0], [LoopDim(run, tuple(sizes)), *loops]
        for index, size in enumerate(sizes[:2]):
            if size and operands[index][0] in (SOURCE, TARGET):
                ahead[index] = _prefetch_distance(nest, index, work or size)
        if self.is_far and opcode in (COPY, COPY_MASKED) and operands[0][0] == TARGET:
            budget.spend(10)
            run, loops = streams.interleaved(run, loops, ordered)
        loops = [*loops, *[ONCE] * (FIXED_LOOPS - len(loops))]
        outer = [loop.extent for loop in loops[FIXED_LOOPS:]]
        words = [opcode, run, *itertools.chain(*operands), *[TABLE, 0] * (3 - len(operands))]
        words += *ahead, taps, *growth, len(outer), math.prod(outer)
        for extent, steps in loops:
            words += extent, *steps
        self._extend(words, _cycles(opcode, run, loops, sizes, work, growth, self.is_far))

    def vectorise(
        self, opcode: int, operands: Sequence[Operand], loops: Sequence[LoopDim], sizes: Sequence[int],
        growth: int = 0, leader: int = 0,
    ) -> None:  # fmt: skip
        """An instruction whose run is the loop that is contiguous in every operand, if there is one.

        `sizes` are the operands' element sizes, with 0 for one that stays put. With `growth`, the nest is a
        trapezoid: the first loop's extent gains so much in each iteration of the second. The loops go in the
        order of the operand `leader`.
        """
        buffers = [buffer for buffer, _ in operands]
        key = opcode, growth, leader, *sizes, *buffers, *[loop for loop in loops if growth or loop.extent > 1]
        if known := self._vectorised.get(key):
            budget.spend(INSTRUCTION_MICROSECONDS + 3 + len(loops))
            known[0][2 : 2 + 2 * len(operands)] = itertools.chain(*operands)
            return self._extend(*known)

        nest = in_memory_order(loops[2:] if growth else loops, operand=leader)
        if growth:
            nest.insert(0, loops[0])
        run, along, unit = 1, None, (*sizes, 0, 0)[:3]
        for index, (_, steps) in enumerate(nest):
            splat = opcode in _SPLAT_FORM and unit[2] and steps == (*unit[:2], 0)
            if splat or steps == unit:
                opcode, run, along = _SPLAT_FORM[opcode] if splat else opcode, nest.pop(index).extent, index
                break
        tiny = opcode == COPY and run < _TINY_RUN and len(nest) > 1 and not is_unrolled(run, nest[0].extent)
        if growth:
            nest += [ONCE] * (INNER_LOOPS - len(nest))
            nest.insert(INNER_LOOPS, loops[1])
        elif tiny and nest[0].extent < min(nest[1].extent, _FEW_ITERATIONS):
            nest[:2] = nest[1], nest[0]
        start, before = len(self.words), self.cycles
        self.emit(opcode, run, operands, nest, sizes, growth=(growth, 0) if along == 0 else (0, growth))
        self._vectorised[key] = self.words[start:], self.cycles - before


class Assembled(NamedTuple):
    table: np.ndarray
    tiles: int
    scratch: int
    cycles: float


def assemble(
    axes: Sequence[AxisTiles],
    write: Callable[[Assembler, Sequence[Any]], None],
    constants: Sequence[int],
    origin: Sequence[int],
    moved_bytes: int,
    alignment: int = 1,
    costly_setup: bool = False,
) -> Assembled:
    """Has `write` emit a program for each combination of the axes' kinds, and lists the tiles after those."""
    if math.prod(len(axis.kinds) for axis in axes) > _MOST_PROGRAMS:
        raise Unsuitable
    if alignment > 1:
        alignment = math.gcd(alignment, origin[1], *(np.gcd.reduce(axis.offsets[:, 1]) for axis in axes))
    programs, cycles, asm = [], [], Assembler(alignment, moved_bytes > streams.LEAST_BYTES)
    for kinds in budget.paced([*itertools.product(*(axis.kinds for axis in axes))], 0.5):
        budget.spend(INSTRUCTION_MICROSECONDS)
        setup = len(asm.words)
        asm.end_setup()  # which leaves it empty, unless `write` ends it again
        write(asm, kinds)
        programs.append((setup, asm.start, len(asm.words)))
        cycles.append(asm.cycles)

    kind, offsets = all_tiles(axes, origin)
    first = len(asm.table.content) // 8
    tiles = np.hstack([np.array(programs, np.int64)[kind] + first, offsets])
    if costly_setup:  # group tiles by kind, but within up to 16 parts, so that threads keep to their pages
        parts = min(ceil_div(len(kind), _TILES_OF_A_SETUP * len(programs)), 16)
        tiles = tiles[np.lexsort((kind, np.arange(len(kind)) * parts // len(kind)))]
    asm.table.content += np.array(asm.words, np.int64).tobytes() + tiles.tobytes()
    table = asm.table.finish([len(tiles), first + len(asm.words), *constants])
    return Assembled(
        table, len(tiles), asm.scratch + (asm.scratch and VECTOR_BYTES), np.array(cycles)[kind].sum()
    )
