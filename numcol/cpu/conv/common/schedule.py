"""Splits work into a grid of tiles, and lays their commands out in a table for the interpreter.

Tiles of one *kind* differ only in where they lie. Commands are written for the first tile of each kind, and
the others run them with their buffers shifted.
"""

import array
import contextlib
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core.axes import LoopDim
from numcol.core.indexmath import ceil_div, round_up
from numcol.core.tiles import Unsuitable
from numcol.cpu.conv.common import interpreter, prefetch
from numcol.cpu.conv.common.interpreter import COMMAND_WORDS, COUNTER_BYTES, SCRATCH, TABLE, Header
from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan, bytes_in
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, Addresses

Run = Callable[[Addresses, int], None]
Box = Sequence[range]  # a tile's indices along each axis
ONCE = LoopDim(1, ())
_ALIASING_BYTES = 512  # rows a multiple of this apart use at most an eighth of the cache's sets

_MOST_KINDS = 4096  # more take seconds to plan; only absurd padding has them
_QUICK_KINDS, _KIND_WORK = 28, 64 << 20  # planning a kind takes no longer than so much work
_CACHED_BYTES = max(8 << 20, host.CACHE_BYTES // 4)  # an image and a result of this size need no prefetch
_LEAST_ROOM, _LEAST_OWN_ROOM = 1 << 20, 192 << 10  # scratch always allowed: in all, and per thread
_FILLED = 0.85  # of the room; the rest is for other grids, and for planning
_MOST_REPEATERS = 16  # runners that a grid caches
_HEADER_WORDS = len(Header._fields)
_ZERO_WORDS = host.LINE // 8  # they follow the header, and hold a vector of zeros
_NOTHING = np.zeros(0, np.int64)


def even_extent(total: int, most: int, unit: int = 1) -> int:
    """An extent of about `most`, in whole units, that cuts `total` evenly."""
    return round_up(ceil_div(total, ceil_div(total, max(most // unit, 1) * unit)), unit)


def work_of(products: int, outputs: int, dtype: np.dtype) -> int:
    """Work is counted in the bytes that a copy would move meanwhile: a vector for eight multiplied."""
    return (products // 8 + 2 * outputs) * dtype.itemsize


def stays_cached(plan: ConvPlan) -> bool:
    return bytes_in(plan.image, plan.result) <= _CACHED_BYTES


def thread_room(room: int) -> int:
    """The scratch memory that a thread may have, if all are to fit in `room`."""
    return max(max(room, _LEAST_ROOM) // threads.available(), _LEAST_OWN_ROOM)


class Strided(NamedTuple):
    """An array in one of the buffers. Steps are in bytes."""

    buffer: int
    offset: int
    steps: tuple[int, ...] = ()

    def shifted(self, distance: int) -> "Strided":
        return Strided(self.buffer, self.offset + distance, self.steps)

    def with_steps(self, *steps: int) -> "Strided":
        return Strided(self.buffer, self.offset, steps)

    def at(self, indices: Iterable[int]) -> "Strided":
        """From these indices on, along the first axes."""
        return self.shifted(sum(map(operator.mul, indices, self.steps)))

    def within(self, box: Box) -> "Strided":
        return self.at([span.start for span in box])


def zeros(rank: int) -> Strided:
    return Strided(TABLE, 8 * _HEADER_WORDS, (0,) * rank)


def dense_steps(shape: Sequence[int], order: Iterable[int], itemsize: int) -> tuple[tuple[int, ...], int]:
    """The steps and the size of an array whose axes lie in `order`, innermost first."""
    steps = [0] * len(shape)
    for axis in order:
        steps[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(steps), itemsize


def spread_steps(shape: Sequence[int], order: Iterable[int], itemsize: int) -> tuple[tuple[int, ...], int]:
    """As `dense_steps`, with gaps that keep its rows from sharing a few of the cache's sets."""
    steps, size = [0] * len(shape), itemsize
    for axis in order:
        steps[axis] = size + host.LINE * (shape[axis] > 1 and size % _ALIASING_BYTES == 0)
        size = steps[axis] * shape[axis]
    return tuple(steps), size


def turns(loops: Iterable[LoopDim]) -> int:
    return math.prod([loop.extent for loop in loops])


def loop_words(loops: Iterable[LoopDim], operands: int) -> list[int]:
    """Each loop's extent and steps. Operands beyond its steps stay put."""
    words: list[int] = []
    for extent, steps in loops:
        words += extent, *steps, *[0] * (operands - len(steps))
    return words


class Split(NamedTuple):
    """The tiles along one axis."""

    firsts: list[range]  # the first tile of each kind
    counts: list[int]  # how many tiles of that kind follow each other
    steps: Mapping[int, int]  # for each buffer that moves, its bytes from one index to the next


def split_axis(total: int, extent: int, steps: Mapping[int, int], *alike: range) -> Split:
    """Whole tiles within one of the rising ranges `alike` (by default, the whole axis) are of one kind. Every
    other tile is a kind of its own."""
    stretches: list[tuple[int, int]] = []
    done = 0
    for same in (*(alike or [range(total)]), range(total, total)):
        low = max(round_up(min(same.start, total), extent), done)
        count = max(0, (same.stop - low) // extent)
        if len(stretches) + (low - done) // extent > _MOST_KINDS:
            raise Unsuitable
        stretches += [(start, 1) for start in range(done, low, extent)] + [(low, count)] * (count > 0)
        done = low + count * extent
    firsts = [range(start, min(start + extent, total)) for start, _ in stretches]
    return Split(firsts, [count for _, count in stretches], steps)


def split_axes(shape: Sequence[int], extents: Sequence[int], arrays: Sequence[Strided]) -> list[Split]:
    """Splits the arrays' first axes, one for each of the `extents`."""
    moves = ({array.buffer: array.steps[axis] for array in arrays} for axis in range(len(extents)))
    return [*map(split_axis, shape, extents, moves)]


def count_kinds(splits: Iterable[Split]) -> int:
    return math.prod(len(axis.firsts) for axis in splits)


def is_quick_to_plan(kinds: int, work: int) -> bool:
    """Whether planning takes at most 50 ms more than the call itself."""
    return kinds <= _QUICK_KINDS + work // _KIND_WORK


class Commands:
    """The microkernel calls of one kind of tile."""

    def __init__(self, grid: "TileGrid") -> None:
        self.grid = grid
        self.words: list[int] = []
        self.setup_words = 0
        self.teardown_start: int | None = None
        self.scratch_bytes = self._used_bytes = 0
        self.prefetch_slots = 0  # how many requests its kernels can issue
        self._boxes: list[tuple[Strided, Sequence[int]]] = []
        self._setup_boxes = 0

    def allocate(self, size: int, steps: Sequence[int] = ()) -> Strided:
        start = self._used_bytes
        self._used_bytes += round_up(size, host.LINE)
        self.scratch_bytes = max(self.scratch_bytes, self._used_bytes)
        return Strided(SCRATCH, start, tuple(steps))

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """What is allocated in the block is free again after it."""
        before = self._used_bytes
        yield
        self._used_bytes = before

    def array(
        self, shape: Sequence[int], order: Iterable[int], itemsize: int, spread: bool = False
    ) -> Strided:
        steps, size = (spread_steps if spread else dense_steps)(shape, order, itemsize)
        return self.allocate(size, steps)

    def call(
        self,
        kernel: Compiled,
        operands: Sequence[Strided],
        record: Iterable[int],
        loops: Sequence[LoopDim] = (),
    ) -> None:
        """Adds a `Command`: a microkernel with the words of its `record`, inside `loops`, innermost first."""
        loops = [loop for loop in loops if loop.extent != 1]
        rest = [word for each in operands for word in each[:2]] + loop_words(loops, len(operands)) + [*record]
        self.words += (
            kernel.address,
            len(operands),
            len(loops),
            turns(loops),
            COMMAND_WORDS + len(rest),
            *rest,
        )

    def prefetch(self, array: Strided, shape: Sequence[int]) -> None:
        """Notes memory to prefetch while the previous tile runs."""
        wanted = array.buffer not in self.grid.cached and self.teardown_start is None
        if wanted and (array, shape) not in self._boxes:
            self._boxes.append((array, shape))

    def requests(self) -> list[np.ndarray]:
        """The prefetch requests of the setup, and of the body."""
        if not (self.prefetch_slots and (boxes := self._boxes)):
            return [_NOTHING, _NOTHING]
        setup, body = (
            [each for array, shape in some for each in prefetch.ranges_of(*array[:2], shape, array.steps)]
            for some in (boxes[: self._setup_boxes], boxes[self._setup_boxes :])
        )
        lines = prefetch.lines_per_request(setup + body, self.prefetch_slots)
        return [prefetch.requests(ranges, lines) for ranges in (setup, body)]

    def end_setup(self) -> None:
        """The commands so far run only when a thread enters a sequence of tiles."""
        self.setup_words, self._setup_boxes = len(self.words), len(self._boxes)

    def start_teardown(self) -> None:
        """The commands from here on run only in the last tile of a sequence."""
        self.teardown_start = len(self.words)


class TileGrid:
    """A tile for each box of `splits`, the last axis fastest. `write` gives a kind of tile its commands."""

    def __init__(
        self,
        plan: ConvPlan,
        splits: Sequence[Split],
        write: Callable[[Commands, Box], None],
        prefetches: bool = True,
    ) -> None:
        if count_kinds(splits) > _MOST_KINDS:
            raise Unsuitable
        self.cached = {SCRATCH, TABLE}  # buffers that are not worth prefetching
        if not prefetches or stays_cached(plan):
            self.cached |= {IMAGE, RESULT}
        self.row_blocks: dict[object, Any] = {}  # that its tiles share. They point into this table alone
        self._buffers = FIRST_OPERAND + len(plan.operands)
        self._parts = [np.zeros(_HEADER_WORDS + _ZERO_WORDS, np.int64)]
        self._words, self._scratch_bytes = len(self._parts[0]), 0
        self._by_kind = []
        for box in itertools.product(*(axis.firsts for axis in splits)):
            write(commands := Commands(self), box)
            self._by_kind.append(self._add_commands(commands))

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
        """Runs every `run` consecutive tiles once for each of the further `shifts` of the buffers."""
        moved = np.column_stack([shifts.get(buffer, 0 * shifts[RESULT]) for buffer in range(self._buffers)])
        self._kinds = self._kinds.reshape(-1, run).repeat(len(moved), axis=0).ravel()
        shifted = self.shifts.reshape(-1, 1, run, self._buffers) + moved[:, None]
        self.shifts = shifted.reshape(-1, self._buffers)

    def add(self, words: np.ndarray) -> int:
        """Appends words to the table, and returns their byte offset."""
        self._parts.append(words.ravel())
        self._words += words.size
        return 8 * (self._words - words.size)

    def _add_commands(self, commands: Commands) -> list[int]:
        """Returns where the teardown starts, and then the fields of a `Tile` from `setup` on."""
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
        """`sequences` numbers each tile's sequence, rising from zero, and `tasks` its task, whose tiles one
        thread takes in order. Only as many threads run as have `room` for their scratch memory."""
        tiles = np.arange(len(self))
        stops = tiles + 1 if tasks is None else np.append(np.diff(tasks).nonzero()[0] + 1, len(tiles))
        records = self._records(tiles if sequences is None else sequences)
        return self._launcher(np.append(0, stops), records, work, room)

    def repeater(self, sequences: np.ndarray, counted: int) -> Callable[[int, int], Run]:
        """Returns `runner(tiles, work)`, which cycles through this grid until so many tiles have run. The
        address of the buffer `counted` grows by one for each tile."""
        records, self._parts = self._records(sequences), [np.concatenate(self._parts)]
        change = np.zeros(records.shape[1], np.int64)
        change[0], change[interpreter.TILE_WORDS + counted] = sequences[-1] + 1, len(self)

        @functools.lru_cache(_MOST_REPEATERS)
        def runner(tiles: int, work: int) -> Run:
            edges = np.arange(tiles + 1)
            repeated = records + edges[: tiles // len(self), None, None] * change
            return self._launcher(edges, repeated, work, None)

        # Rounding the work to a power of two lets many image sizes share a runner.
        return lambda tiles, work: runner(tiles, 1 << work.bit_length() >> 1)

    def _records(self, sequences: np.ndarray) -> np.ndarray:
        last = np.append(sequences[1:] != sequences[:-1], True)
        teardown, setup, body, stop, *requests = np.array(self._by_kind)[self._kinds].T
        stop = np.where(last, stop, teardown)
        return np.column_stack([sequences, setup, body, stop, *requests, self.shifts])

    def _launcher(self, edges: np.ndarray, records: np.ndarray, work: int, room: int | None) -> Run:
        beyond = np.zeros(records.shape[-1], np.int64)  # the last tile, too, reads its successor
        table, count = np.concatenate([*self._parts, edges, records.ravel(), beyond]), len(edges) - 1
        header = Header(self._buffers, count, self._words, self._words + len(edges), self._scratch_bytes)
        table[:_HEADER_WORDS] = header
        scratch = round_up(self._scratch_bytes + interpreter.state_bytes(self._buffers), threads.PAGE)
        most = count
        if room is not None:
            left = int(thread_room(room) * threads.available() * _FILLED) - table.nbytes
            most = min(count, max(left // scratch, 2))
        launch = threads.launcher(interpreter.kernel(), table, scratch, most, work, dynamic=True)
        counters = COUNTER_BYTES * (min(threads.available(), count) + 1)
        pack = struct.Struct(f"{self._buffers}Q{counters}x").pack
        first_counter = 8 * self._buffers + COUNTER_BYTES

        def run(addresses: Addresses, stream: int) -> None:
            frame = array.array("Q", pack(*addresses))
            start, _ = frame.buffer_info()
            launch(start, start + first_counter, 0, stream)

        return run
