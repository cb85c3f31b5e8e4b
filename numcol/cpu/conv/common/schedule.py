"""Cuts work into tiles, and lays their scripts out in a table for the interpreter.

Tiles of one *kind* differ only in where they lie. A script is written for the first tile of each kind, and
the others run it with their buffers shifted.
"""

import array
import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numcol.core.indexmath import ceil_div
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import interpreter, prefetch
from numcol.cpu.conv.common.interpreter import (
    COMMAND_WORDS,
    COUNTER_BYTES,
    SCRATCH,
    TABLE,
    TILE_WORDS,
    Command,
    Header,
)
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, View
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, Addresses

Run = Callable[[Addresses, int], None]
Box = Sequence[range]
Loop = tuple[int, ...]  # times, then each operand's step

_MOST_KINDS = 4096  # more take seconds to plan; only absurd padding has them
_QUICK_KINDS, _KIND_WORK = 28, 64 << 20  # planning a kind takes no longer than so much work
_CACHED_BYTES = max(8 << 20, host.CACHE_BYTES // 4)  # an image and a result of this size need no fetching
_LEAST_ROOM, _LEAST_OWN_ROOM = 1 << 20, 192 << 10  # in all, and for a thread: not worth losing threads for
_FILLED = 0.85  # of the room; the rest is for the other jobs, and for planning
_MOST_REPEATERS = 16  # runners that a job keeps
_HEADER_WORDS = len(Header._fields)
_ZERO_WORDS = host.LINE // 8  # they follow the header, and hold a vector of zeros
_NOTHING = np.zeros(0, np.int64)


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


def even_extent(total: int, most: int, unit: int = 1) -> int:
    """An extent of about `most`, in whole units, that cuts `total` evenly."""
    return round_up(ceil_div(total, ceil_div(total, max(most // unit, 1) * unit)), unit)


def work_of(products: int, outputs: int, dtype: np.dtype) -> int:
    """How many bytes a copy moves in the same time. It moves a vector while about eight are multiplied."""
    return (products // 8 + 2 * outputs) * dtype.itemsize


def bytes_in(*arrays: View) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)


def own_room(room: int) -> int:
    """The scratch memory that a thread may have, if all are to fit in `room`."""
    return max(max(room, _LEAST_ROOM) // threads.available(), _LEAST_OWN_ROOM)


class Strided(NamedTuple):
    """An array in one of the buffers. Steps are in bytes."""

    buffer: int
    offset: int
    steps: tuple[int, ...] = ()

    def shifted(self, distance: int) -> "Strided":
        return Strided(self.buffer, self.offset + distance, self.steps)

    def at(self, indices: Iterable[int]) -> "Strided":
        """From these indices on, along the first axes."""
        return self.shifted(sum(index * step for index, step in zip(indices, self.steps, strict=False)))

    def within(self, box: Box) -> "Strided":
        return self.at(span.start for span in box)


def zeros(rank: int) -> Strided:
    return Strided(TABLE, 8 * _HEADER_WORDS, (0,) * rank)


def dense_steps(shape: Sequence[int], order: Iterable[int], itemsize: int) -> tuple[tuple[int, ...], int]:
    """The steps and the size of an array whose axes lie in `order`, innermost first."""
    steps = [0] * len(shape)
    for axis in order:
        steps[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(steps), itemsize


class Split(NamedTuple):
    """The tiles along one axis."""

    firsts: list[range]  # the first tile of each kind
    counts: list[int]  # how many tiles of that kind follow each other
    steps: Mapping[int, int]  # for each buffer that moves, its bytes from one index to the next


def split_axis(total: int, extent: int, steps: Mapping[int, int], *alike: range) -> Split:
    """Whole tiles that lie within one range of `alike` are of one kind, and every other has its own. The
    ranges rise, and by default there is one for all."""
    stretches: list[tuple[int, int]] = []
    done = 0
    for same in (*(alike or [range(total)]), range(total, total)):
        low = max(round_up(min(same.start, total), extent), done)
        count = max(0, (same.stop - low) // extent)
        if len(stretches) + (low - done) // extent > _MOST_KINDS:
            raise Unsuitable
        stretches += [(start, 1) for start in range(done, low, extent)] + [(low, count)] * (count > 0)
        done = low + count * extent
    return Split(
        [range(start, min(start + extent, total)) for start, _ in stretches], [n for _, n in stretches], steps
    )


def count_kinds(splits: Iterable[Split]) -> int:
    return math.prod(len(axis.firsts) for axis in splits)


def is_quick_to_plan(kinds: int, work: int) -> bool:
    """Whether so many kinds of tile take under 50 ms, beside the time of the call itself."""
    return kinds <= _QUICK_KINDS + work // _KIND_WORK


class CommandList:
    """The calls of one kind of tile."""

    def __init__(self, grid: "TileGrid") -> None:
        self.grid = grid
        self.words: list[int] = []
        self.setup_words = 0
        self.teardown_start: int | None = None
        self.scratch_bytes = self._used_bytes = 0
        self.prefetch_slots = 0  # of the microkernel
        self._boxes: list[tuple[Strided, Sequence[int]]] = []
        self._setup_boxes = 0

    def allocate(self, size: int) -> int:
        start = self._used_bytes
        self._used_bytes += round_up(size, host.LINE)
        self.scratch_bytes = max(self.scratch_bytes, self._used_bytes)
        return start

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """What is allocated in the block is free again after it."""
        before = self._used_bytes
        yield
        self._used_bytes = before

    def array(self, shape: Sequence[int], order: Iterable[int], itemsize: int) -> Strided:
        steps, size = dense_steps(shape, order, itemsize)
        return Strided(SCRATCH, self.allocate(size), steps)

    def call(
        self,
        microkernel: Compiled,
        operands: Sequence[Strided],
        record: Iterable[int],
        loops: Sequence[Loop] = (),
    ) -> None:
        """`loops` are innermost first."""
        loops = [loop for loop in loops if loop[0] != 1]
        rest = [*itertools.chain(*(operand[:2] for operand in operands), *loops, record)]
        turns = math.prod(loop[0] for loop in loops)
        self.words += Command(
            microkernel.address, len(operands), len(loops), turns, COMMAND_WORDS + len(rest)
        )
        self.words += rest

    def prefetch(self, array: Strided, shape: Sequence[int]) -> None:
        """Notes memory that is worth fetching beforehand."""
        if (
            array.buffer not in self.grid.cached
            and self.teardown_start is None
            and (array, shape) not in self._boxes
        ):
            self._boxes.append((array, shape))

    def requests(self) -> list[np.ndarray]:
        """For the opening and for the body."""
        if not (self.prefetch_slots and (boxes := self._boxes)):
            return [_NOTHING, _NOTHING]
        setup, body = (
            [
                ranges_of
                for array, shape in some
                for ranges_of in prefetch.ranges_of(*array[:2], shape, array.steps)
            ]
            for some in (boxes[: self._setup_boxes], boxes[self._setup_boxes :])
        )
        lines = prefetch.lines_per_request(setup + body, self.prefetch_slots)
        return [prefetch.requests(ranges, lines) for ranges in (setup, body)]

    def end_setup(self) -> None:
        """What came before is run once for a batch of tiles, by each thread that has any of them."""
        self.setup_words, self._setup_boxes = len(self.words), len(self._boxes)

    def start_teardown(self) -> None:
        """What follows is run by the last tile of a batch only."""
        self.teardown_start = len(self.words)


class TileGrid:
    """Tiles that can run side by side: each box of `cuts`, with the last axis counting fastest."""

    def __init__(
        self,
        plan: ConvPlan,
        splits: Sequence[Split],
        write: Callable[[CommandList, Box], None],
        prefetches_arrays: bool = True,
    ) -> None:
        if count_kinds(splits) > _MOST_KINDS:
            raise Unsuitable
        self.cached = {SCRATCH, TABLE}  # buffers that are not worth fetching
        if not prefetches_arrays or bytes_in(plan.image, plan.result) <= _CACHED_BYTES:
            self.cached |= {IMAGE, RESULT}
        self._buffers = FIRST_OPERAND + len(plan.operands)
        self._parts = [np.zeros(_HEADER_WORDS + _ZERO_WORDS, np.int64)]
        self._words, self._scratch_bytes = len(self._parts[0]), 0
        self._scripts = []
        for box in itertools.product(*(axis.firsts for axis in splits)):
            write(commands := CommandList(self), box)
            self._scripts.append(self._add_script(commands))

        kinds, shifts = np.zeros(1, np.int64), np.zeros((1, self._buffers), np.int64)
        for axis in splits:
            if axis.counts != [1]:
                own = np.arange(len(axis.counts)).repeat(axis.counts)
                moved = np.concatenate([np.arange(count) for count in axis.counts]) * len(axis.firsts[0])
                steps = moved[:, None] * [axis.steps.get(buffer, 0) for buffer in range(self._buffers)]
                kinds = np.add.outer(kinds * len(axis.counts), own).ravel()
                shifts = (shifts[:, None] + steps).reshape(-1, self._buffers)
        self._kinds = kinds
        self.shifts = shifts  # (tiles, buffers)

    def __len__(self) -> int:
        return len(self._kinds)

    def repeat(self, run: int, shifts: Mapping[int, np.ndarray]) -> None:
        """Does each `run` of tiles once for each of the further `shifts` of the buffers."""
        moved = np.column_stack([shifts.get(buffer, 0 * shifts[RESULT]) for buffer in range(self._buffers)])
        self._kinds = self._kinds.reshape(-1, run).repeat(len(moved), axis=0).ravel()
        self.shifts = (self.shifts.reshape(-1, 1, run, self._buffers) + moved[:, None]).reshape(
            -1, self._buffers
        )

    def add(self, words: np.ndarray) -> int:
        """Puts words into the table, and tells at which byte."""
        self._parts.append(words.ravel())
        self._words += words.size
        return 8 * (self._words - words.size)

    def _add_script(self, commands: CommandList) -> list[int]:
        """Tells where its closing starts, and then the fields of a `Tile` that follow the batch."""
        self._scratch_bytes = max(self._scratch_bytes, commands.scratch_bytes)
        start = self.add(np.array(commands.words, np.int64)) // 8
        teardown = start + len(commands.words[: commands.teardown_start])
        calls = start, start + commands.setup_words, self._words
        return [teardown, *calls, *map(self.add, commands.requests()), 8 * self._words]

    def runner(
        self,
        work: int,
        sequences: np.ndarray | None = None,
        tasks: np.ndarray | None = None,
        room: int | None = None,
    ) -> Run:
        """`work` counts as so many bytes moved. `batches` numbers each tile's batch, rising from zero, and
        `tasks` its task, whose tiles one thread takes in order. Only as many threads run as have `room`
        for their scratch memory."""
        tiles = np.arange(len(self))
        edges = np.append(
            0, tiles + 1 if tasks is None else np.append(np.diff(tasks).nonzero()[0] + 1, len(tiles))
        )
        return self._launcher(edges, self._records(tiles if sequences is None else sequences), work, room)

    def repeater(self, sequences: np.ndarray, counted: int) -> Callable[[int, int], Run]:
        """From a number of tiles and their work, the runner that goes through this job's again and again. The
        buffer `counted` moves on by one for each tile."""
        records, self._parts = self._records(sequences), [np.concatenate(self._parts)]
        change = np.zeros(records.shape[1], np.int64)
        change[0], change[TILE_WORDS + counted] = sequences[-1] + 1, len(self)

        @functools.lru_cache(_MOST_REPEATERS)
        def runner(tiles: int, work: int) -> Run:
            edges = np.arange(tiles + 1)
            return self._launcher(
                edges, records + edges[: tiles // len(self), None, None] * change, work, None
            )

        # Many sizes have as many tiles, and roughly as much work.
        return lambda tiles, work: runner(tiles, 1 << work.bit_length() >> 1)

    def _records(self, sequences: np.ndarray) -> np.ndarray:
        last = np.append(sequences[1:] != sequences[:-1], True)
        teardown, setup, body, stop, *requests = np.array(self._scripts)[self._kinds].T
        return np.column_stack(
            [sequences, setup, body, np.where(last, stop, teardown), *requests, self.shifts]
        )

    def _launcher(self, edges: np.ndarray, records: np.ndarray, work: int, room: int | None) -> Run:
        beyond = np.zeros(records.shape[-1], np.int64)  # the last tile too looks at the next
        table, count = np.concatenate([*self._parts, edges, records.ravel(), beyond]), len(edges) - 1
        table[:_HEADER_WORDS] = Header(
            self._buffers, count, self._words, self._words + len(edges), self._scratch_bytes
        )
        scratch = round_up(self._scratch_bytes + interpreter.own_scratch_bytes(self._buffers), threads.PAGE)
        most = count
        if room is not None:
            most = min(
                count, max((int(own_room(room) * threads.available() * _FILLED) - table.nbytes) // scratch, 2)
            )
        launch = threads.launcher(interpreter.kernel(), table, scratch, most, work, dynamic=True)
        counters = COUNTER_BYTES * (min(threads.available(), count) + 1)
        pack, first_counter = (
            struct.Struct(f"{self._buffers}Q{counters}x").pack,
            8 * self._buffers + COUNTER_BYTES,
        )

        def run(addresses: Addresses, stream: int) -> None:
            frame = array.array("Q", pack(*addresses))
            start, _ = frame.buffer_info()
            launch(start, start + first_counter, 0, stream)

        return run
