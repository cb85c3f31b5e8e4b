"""The Tensor Memory Accelerator: the driver's tensor maps, `cp.async.bulk.tensor`, and its `mbarrier`s.

Maps have no interleave, and fill with zeros. Axes are listed innermost first.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from numcol.cuda.twins import block, require
from numcol.cuda.twins.block import Thread
from numcol.cuda.twins.shared_memory import POISON, swizzled
from numcol.jit import memory

Numbers = Sequence[int]
_MOST = 2**20 - 1  # arrivals or bytes of an mbarrier
_CORNER_BITS = {3: 16, 4: 8, 5: 5}  # by the tensor's rank; also those of an im2col offset


class Tensor(NamedTuple):
    itemsize: int
    address: int
    shape: Numbers
    strides: Numbers  # in bytes, of all axes but the first


class Map(NamedTuple):
    """In im2col mode, the box is (channels, pixels)."""

    tensor: Tensor
    box: Numbers
    steps: Numbers
    swizzle: int  # bytes
    corners: tuple[Numbers, Numbers] | None = None


def _checked(made: Map) -> Map:
    (itemsize, address, shape, strides), box, steps, swizzle, _ = made
    require(itemsize in (1, 2, 4, 8), "a tensor's elements have 1, 2, 4 or 8 bytes")
    require(1 <= len(shape) == len(strides) + 1 == len(steps) <= 5, "a tensor has 1 to 5 axes")
    require(address % 16 == 0, "a tensor's address must be aligned to 16 bytes")
    require(all(1 <= size <= 2**32 for size in shape), "a tensor's sizes are from 1 to 2**32")
    require(
        all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides),
        "a tensor's strides must be multiples of 16 bytes, under 2**40",
    )
    require(all(1 <= step <= 8 for step in steps), "traversal strides are from 1 to 8")
    require(1 <= box[0] <= 256 and box[0] * itemsize % 16 == 0, "a box's rows are multiples of 16 bytes")
    require(swizzle in (32, 64, 128) and box[0] * itemsize <= swizzle, "a box's rows must fit the swizzle")
    return made


def encode_tiled(tensor: Tensor, box: Numbers, steps: Numbers, swizzle: int) -> Map:
    """`cuTensorMapEncodeTiled`."""
    require(len(box) == len(tensor.shape), "a box has the tensor's rank")
    require(all(1 <= extent <= 256 for extent in box), "a box's extents are from 1 to 256")
    return _checked(Map(tensor, box, steps, swizzle))


def encode_im2col(
    tensor: Tensor, lower: Numbers, upper: Numbers, box: Numbers, steps: Numbers, swizzle: int
) -> Map:
    """`cuTensorMapEncodeIm2col`."""
    require(len(tensor.shape) in _CORNER_BITS, "im2col mode takes 3 to 5 axes")
    limit = 1 << _CORNER_BITS[len(tensor.shape)] - 1
    require(all(-limit <= at < limit for at in (*lower, *upper)), f"corners are from {-limit} to {limit - 1}")
    ends = zip(lower, upper, tensor.shape[1:-1], strict=True)
    require(all(low < size + high for low, high, size in ends), "the corners enclose no pixel")
    require(1 <= box[1] <= 1024, "a column has from 1 to 1024 pixels")
    return _checked(Map(tensor, box, steps, swizzle, (lower, upper)))


def _tiled_rows(described: Map, start: Numbers) -> list[np.ndarray]:
    """For each axis but the first, the coordinate of each of the box's rows."""
    along = [
        np.arange(first, first + extent, step)
        for first, extent, step in list(zip(start, described.box, described.steps, strict=True))[1:]
    ]
    return [grid.ravel("F") for grid in np.meshgrid(*along, indexing="ij")]


def _im2col_rows(
    described: Map, corners: tuple[Numbers, Numbers], start: Numbers, offsets: Numbers
) -> list[np.ndarray]:
    """The filter's base walks the bounding box, and on into the next image."""
    limit = 1 << _CORNER_BITS[len(start)]
    require(all(0 <= offset < limit for offset in offsets), f"im2col offsets are from 0 to {limit - 1}")
    rows, moves = [], np.arange(described.box[1])
    spatial = (values[1:-1] for values in (start, described.tensor.shape, described.steps))
    for low, high, offset, first, size, step in zip(*corners, offsets, *spatial, strict=True):
        require(low <= first < size + high, "the filter's base must start within the bounding box")
        first_lap, lap = (len(range(at, size + high, step)) for at in (first, low))
        laps, within = np.divmod(moves - first_lap, lap)
        rows.append(offset + np.where(moves < first_lap, first + moves * step, low + within * step))
        moves = np.where(moves < first_lap, 0, laps + 1)
    return [*rows, start[-1] + moves * described.steps[-1]]


def _read(described: Map, first: int, rows: list[np.ndarray]) -> np.ndarray:
    """The bytes of each row, with zeros where it leaves the tensor."""
    itemsize, address, (width, *sizes), strides = described.tensor
    starts = np.full(len(rows[0]) if rows else 1, address)
    inside = np.ones(starts.shape, bool)
    for coordinates, size, stride in zip(rows, sizes, strides, strict=True):
        starts, inside = starts + coordinates * stride, inside & (coordinates >= 0) & (coordinates < size)
    data = np.zeros((len(starts), described.box[0] * itemsize), np.uint8)
    low, high = max(first, 0) * itemsize, min(first + described.box[0], width) * itemsize
    if low < high and inside.any():
        starts = starts[inside] + low
        base, length = int(starts.min()), int(np.ptp(starts)) + high - low
        memory.check_readable(base, length)
        source = np.asarray((ctypes.c_uint8 * length).from_address(base))
        skipped = low - first * itemsize
        data[inside, skipped : skipped + high - low] = source[
            (starts - base)[:, None] + np.arange(high - low)
        ]
    return data


class MBarrier:
    """A phase ends once all arrivals have come, and all the bytes that they announced."""

    def __init__(self, arrivals: int) -> None:
        self._arrivals = self._pending = arrivals
        self._bytes = self._parity = 0
        self._transfers: list[Callable[[], int]] = []
        self._waiting: list[Thread] = []

    @property
    def busy(self) -> bool:
        return bool(self._transfers)

    def _end_phase_if_complete(self) -> None:
        if self._pending == self._bytes == 0:
            self._pending, self._parity = self._arrivals, 1 - self._parity
            block.running.wake(self._waiting)

    def arrive(self, expected_bytes: int = 0) -> None:
        self._bytes += expected_bytes
        require(expected_bytes >= 0 and self._bytes <= _MOST, f"an mbarrier counts up to {_MOST} bytes")
        require(self._pending, "more threads arrive at an mbarrier than it counts")
        self._pending -= 1
        self._end_phase_if_complete()

    def track(self, transfer: Callable[[], int]) -> None:
        """`transfer` lands a copy and returns its bytes. It is put off until a thread waits for it."""
        self._transfers.append(transfer)
        block.running.wake(self._waiting)

    def wait(self, parity: int) -> None:
        """Until the phase of that parity is over. At the start, an odd one is."""
        require(parity in (0, 1), "a phase's parity is 0 or 1")
        while self._parity == parity:
            if self._transfers:
                self._bytes -= self._transfers.pop(0)()
                self._end_phase_if_complete()
            else:
                block.running.sleep(self._waiting)


def create_barrier(at: int, arrivals: int) -> None:
    block.running.needs((8, 0), "mbarrier")
    block.running.shared.check(at, 8)
    require(1 <= arrivals <= _MOST, f"an mbarrier counts from 1 to {_MOST} arrivals")
    block.running.units["mbarrier", at] = MBarrier(arrivals)


def find_barrier(at: int) -> MBarrier:
    found: MBarrier = block.running.units.get(("mbarrier", at))  # type: ignore[assignment]
    require(found, "an mbarrier is used before it is initialised")
    return found


def _checked_box(at: int, map_word: int, start: Numbers, windows: bool) -> Map:
    running = block.running
    running.needs((9, 0), "cp.async.bulk.tensor")
    described: Map = running.table[map_word]
    require(isinstance(described, Map) and map_word % 8 == 0, "there is no tensor map, aligned to 64 bytes")
    require(windows == (described.corners is not None), "the tensor map is of the other mode")
    require(len(start) == len(described.tensor.shape), "the tensor map is of another rank")
    require(all(-(2**31) <= each < 2**31 for each in start), "coordinates have 32 bits")
    require(start[0] * described.tensor.itemsize % 16 == 0, "a box must start on a multiple of 16 bytes")
    require(at % 128 == 0, "a box in shared memory must be aligned to 128 bytes")
    return described


def _places(at: int, described: Map, rows: int) -> np.ndarray:
    """Of a box's chunks in shared memory, where a row takes all of the swizzle's span."""
    within = np.arange(0, described.box[0] * described.tensor.itemsize, 16)
    return swizzled(at + np.arange(rows)[:, None] * described.swizzle + within, described.swizzle)


def copy(at: int, map_word: int, start: Numbers, barrier: int, offsets: Numbers | None) -> None:
    """By the map among the kernel's parameters. With `offsets`, in im2col mode."""
    running, described = block.running, _checked_box(at, map_word, start, offsets is not None)
    rows = (
        _tiled_rows(described, start)
        if offsets is None or described.corners is None
        else _im2col_rows(described, described.corners, start, offsets)
    )
    data = _read(described, start[0], rows)
    places = _places(at, described, len(data))
    running.shared.store_chunks(places, POISON[0])

    def land() -> int:
        running.shared.store_chunks(places, data.reshape(*places.shape, 16))
        return math.prod(data.shape)

    find_barrier(barrier).track(land)


class _Stores:
    """One thread's stores. They read shared memory when it waits for them."""

    def __init__(self) -> None:
        self.open: list[Callable[[], None]] = []
        self.committed: list[Callable[[], None]] = []

    @property
    def busy(self) -> bool:
        return bool(self.open or self.committed)


def _stores() -> _Stores:
    found: _Stores = block.running.units.setdefault(("stores", block.running.thread.index), _Stores())
    return found


def store(at: int, map_word: int, start: Numbers) -> None:
    """Of a tiled box. What lies outside the tensor is dropped."""
    described = _checked_box(at, map_word, start, False)
    require(min(start) >= 0, "a store's coordinates must not be negative")
    (itemsize, address, (width, *sizes), strides), shared = described.tensor, block.running.shared
    rows, length = (
        np.transpose(_tiled_rows(described, start)),
        min(described.box[0], width - start[0]) * itemsize,
    )

    def land() -> None:
        for row, data in zip(rows, shared.load_chunks(_places(at, described, len(rows)), True), strict=True):
            if length > 0 and (row < sizes).all():
                first = address + start[0] * itemsize + int(row @ strides)
                for offset in range(0, length, itemsize):
                    memory.poke(first + offset, data.tobytes()[offset : offset + itemsize])

    _stores().open.append(land)


def commit_stores() -> None:
    stores = _stores()
    stores.committed, stores.open = stores.committed + stores.open, []


def wait_for_stores() -> None:
    while _stores().committed:
        _stores().committed.pop(0)()
