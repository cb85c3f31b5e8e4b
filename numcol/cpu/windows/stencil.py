"""The path for any window function: it builds the function on a block of vectors, which share their taps."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence

from numcol.core.dtypes import INT64
from numcol.cpu.windows import tiling
from numcol.cpu.windows.outline import along_lanes, outline_of, shared_axis
from numcol.cpu.windows.staging import Staged
from numcol.cpu.windows.tile import Lanes, Tile
from numcol.jit import host
from numcol.jit.arithmetic import working
from numcol.jit.graph.expression import Expression
from numcol.jit.graph.folds import Index
from numcol.jit.graph.nodes import BOOL, Node, bits_dtype
from numcol.ops.program import WORKSPACE, Program
from numcol.ops.windows.plan import PLAIN, WindowsPlan

ROWS = 4  # in a block, where they share taps
_ROW_BYTES = 128  # of a block, where they do not
_LONG_ROW = 128  # windows: in a shorter row, too many of its lanes would idle
_LEAST_LANES = 4
_LEAST_SHARING = 1.75  # two rows must take fewer times the instructions of one
_LEAST_CHAIN = 64  # instructions: the processor itself overlaps shorter windows
_MOST_SHARING_NODES = 600  # blocks of more would take long to compile
_MOST_IN_PLACE_ROWS = 24  # that a block reads: an image's rows may all fall into the same sets of the cache


class _Reader:
    """Reads a source's taps in place, or where they are staged."""

    def __init__(self, tile: Tile, source: int, in_place: bool) -> None:
        self.tile, self.source, self.staged = tile, source, Staged(tile, source, repeats=False)
        self.start, self.steps = (
            self.staged.address,
            [pitch * self.staged.size for pitch in self.staged.pitches],
        )
        if in_place:
            steps = [tile.step(source, at) for at in range(len(tile.axes))]
            corner = sum(
                (tile.corner(source, at) * step for at, step in enumerate(steps)), tile.start(source)
            )
            self.start = tile.in_place.where(corner, self.start)
            self.steps = [tile.in_place.where(*pair) for pair in zip(steps, self.steps, strict=True)]

    def tap(self, block: Sequence[Node], offsets: Sequence[int], index: Index) -> Node:
        """The same tap gets the same node, whichever of a block's windows asks for it."""
        tile, address = self.tile, self.start
        axes = [tile.axis(self.source, at) for at in range(len(block))]
        for start, axis, step in zip(block, axes, self.steps, strict=True):
            address += start * axis.stride * step
        for offset, axis, step in zip(offsets, axes, self.steps, strict=True):
            tap = (
                index[axis.spatial].astype(INT64)
                if axis.kernel > 1 and axis.spatial != PLAIN
                else tile.integer(0)
            )
            address += (tap * axis.dilation + offset * axis.stride) * step
        lane_step = int(self.steps[-1].known) * axes[-1].stride
        return tile.read(address, bits_dtype(self.staged.dtype), lane_step).decoded(self.staged.dtype)


def _windows(
    tile: Tile, readers: Sequence[_Reader], block: Sequence[Node], shape: Sequence[int]
) -> dict[tuple[int, ...], Lanes]:
    def window(offsets: tuple[int, ...]) -> Lanes:
        index = [start + offset for start, offset in zip(block, offsets, strict=True)]
        return Lanes(tile, index, lambda source, tap: readers[source].tap(block, offsets, tap))

    return {offsets: window(offsets) for offsets in itertools.product(*map(range, shape[:-1]), [0])}


def _tile(outline: WindowsPlan, lanes: int) -> Tile:
    tile = Tile(outline, lanes)
    tile.narrowest = max(working(source.dtype).itemsize for source in outline.sources)
    return tile


def _trial(outline: WindowsPlan, shape: Sequence[int]) -> tuple[list[Node], bool]:
    """The nodes of a block that are vectors, and whether it has loops."""
    tile = _tile(outline, 1)
    readers = [_Reader(tile, source, False) for source in range(len(outline.sources))]
    built = outline.function.build([*_windows(tile, readers, tile.count, shape).values()])
    trial = Expression([bits for bits, _ in built])
    return [node for node in trial.varying() if node.op != "view"], bool(trial.variables)


def _block(outline: WindowsPlan, row: int) -> tuple[list[int], float]:
    """Its shape, and a window's instructions.

    Rows of windows go together if they have work in common. Otherwise a block has more vectors in one row,
    whose instructions alternate, and hide each other's latency.
    """
    axes, shape = outline.axes, [axis.windows for axis in outline.axes]
    nodes, has_loops = _trial(outline, shape)
    sizes = collections.Counter(node.dtype.itemsize for node in nodes if node.dtype != BOOL)
    lanes = host.VECTOR_BYTES // max(
        sizes, key=lambda size: (sizes[size], size), default=outline.result.dtype.itemsize
    )
    if not any(axis.padded for axis in axes):  # short vectors save staging short rows
        lanes = min(lanes, max(row, _LEAST_LANES))
    loads, windows = max(sum(node.op == "load" for node in nodes), 1), lanes * math.prod(shape)
    ops = len(nodes) * (max(outline.taps / loads, 1) if has_loops else 1) / windows
    if (at := shared_axis(outline)) is not None and not has_loops and math.prod(shape) == 1:
        sorts = getattr(outline.function, "is_rank", False) and not outline.function.counted
        pair = [*shape[:at], 2, *shape[at + 1 :]]
        if sorts or (
            len(nodes) <= _MOST_SHARING_NODES and len(_trial(outline, pair)[0]) < _LEAST_SHARING * len(nodes)
        ):
            return [*shape[:at], ROWS, *shape[at + 1 : -1], lanes], ops
    has_chains = has_loops or (_LEAST_CHAIN < len(nodes) <= _MOST_SHARING_NODES and math.prod(shape) == 1)
    return [
        *shape[:-1],
        lanes * (_ROW_BYTES // host.VECTOR_BYTES if has_chains and row >= _LONG_ROW else 1),
    ], ops


def _reads_in_place(outline: WindowsPlan, shape: Sequence[int]) -> bool:
    rows = math.prod(
        axis.kernel + count - 1
        for axis, count in zip(outline.axes[:-1], shape, strict=False)
        if axis.kernel > 1
    )
    dense = all(
        each.steps[-1] == each.dtype.itemsize or not (each.steps[-1] or outline.axes[-1].padded)
        for each in outline.sources
    )
    return dense and (rows <= _MOST_IN_PLACE_ROWS or all(axis.stride >= axis.kernel for axis in outline.axes))


def _write(tile: Tile, windows: dict[tuple[int, ...], Lanes], shape: Sequence[int]) -> None:
    result = tile.outline.result
    built = dict(zip(windows, tile.outline.function.build([*windows.values()]), strict=True))
    # The axis of phases whose results lie between those of the lanes.
    between = next(
        (
            at
            for at, count in enumerate(shape[:-1])
            if tile.axes[at].windows > 1
            and (result.steps[at], result.steps[-1]) == (result.dtype.itemsize, count * result.dtype.itemsize)
        ),
        None,
    )
    for offsets, window in windows.items():
        if (fault := built[offsets][1]) is not None:
            tile.write(tile.address(WORKSPACE), fault.across_lanes(), wanted=fault.across_lanes() > 0)
        if between is None or not offsets[between]:
            group = (
                [offsets]
                if between is None
                else [(*offsets[:between], phase, *offsets[between + 1 :]) for phase in range(shape[between])]
            )
            wanted = tile.constant(True, BOOL)
            for at, offset in enumerate(offsets):
                wanted &= tile.count[at] > offset if offset and tile.axes[at].windows == 1 else True
            tile.write_result(window.index, *(built[each][0] for each in group), wanted=wanted)


@functools.lru_cache(maxsize=256)
def _method(outline: WindowsPlan, row: int) -> tiling.Method:
    shape, ops = _block(outline, row)
    tile, in_place = _tile(outline, shape[-1]), _reads_in_place(outline, shape)
    readers = [_Reader(tile, source, in_place) for source in range(len(outline.sources))]
    with tile.when(~tile.in_place):
        for reader in readers:
            reader.staged.fill()
    staging = tile.compile()
    with tile.nested(tile.count, shape) as index:
        block = [
            tile.integer(0) if axis.windows > 1 else at for axis, at in zip(tile.axes, index, strict=True)
        ]
        _write(tile, _windows(tile, readers, block, shape), shape)
    return tiling.Method([staging, tile.compile()], shape, tiling.sizes_of(tile), ops, in_place=in_place)


def stencil(plan: WindowsPlan) -> Program:
    plan = along_lanes(plan)
    row = min(1 << plan.axes[-1].windows.bit_length() - 1, _LONG_ROW)  # a power of two of its windows
    return tiling.program(plan, _method(outline_of(plan), row))
