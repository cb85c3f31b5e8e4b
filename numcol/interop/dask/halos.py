"""Blocks that overlap. Dask's own `overlap` has one depth for all blocks, so it cannot follow a stride."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.utils import parse_bytes

from numcol.core import indexmath
from numcol.interop.dask import layers
from numcol.ops.halo import Chunks, ranges

# For each block, the runs that it joins. One that reaches into the padding is its block's only run.
Blocks = list[tuple[range, ...]]


class _Halo(NamedTuple):
    """How to make a range of positions from the runs of pixels that they show."""

    before: list[int]  # indices into the joined runs; -1 for the pad value
    inside: slice
    after: list[int]


def _halo(positions: range, size: int, border: int) -> tuple[list[range], _Halo]:
    inside = range(max(positions.start, 0), min(positions.stop, size))
    outside = (
        range(positions.start, min(positions.stop, 0)),
        range(max(positions.start, size), positions.stop),
    )
    shown = [[indexmath.source_pixel(position, size, border) for position in side] for side in outside]
    needed = [range(pixel, pixel + 1) for pixel in {*shown[0], *shown[1]} - {-1}] + [inside] * bool(inside)
    runs: list[range] = []
    for run in sorted(needed, key=lambda run: run.start):
        if runs and run.start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(run.stop, runs[-1].stop))
        else:
            runs.append(run)
    starts, joined = [run.start for run in runs], ranges([len(run) for run in runs])

    def index(pixel: int) -> int:
        which = bisect.bisect(starts, pixel) - 1
        return -1 if pixel < 0 else joined[which][pixel - starts[which]]

    before, after = (list(map(index, side)) for side in shown)
    first = index(inside.start) if inside else 0
    return runs, _Halo(before, slice(first, first + len(inside)), after)


def _joined(axis: int, *pieces: np.ndarray) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def _padded(axis: int, halo: _Halo, value: Any, *pieces: np.ndarray) -> np.ndarray:
    block = _joined(axis, *pieces)

    def side(indices: list[int]) -> np.ndarray:
        if -1 not in indices:
            return block.take(np.array(indices, np.intp), axis)
        return np.full((*block.shape[:axis], len(indices), *block.shape[axis + 1 :]), value, block.dtype)

    return _joined(axis, side(halo.before), block[(slice(None),) * axis + (halo.inside,)], side(halo.after))


def _piece(axis: int, part: slice, block: np.ndarray) -> np.ndarray:
    """A thin one is copied, so that it does not keep the whole block in memory."""
    piece = block[(slice(None),) * axis + (part,)]
    return piece.copy() if 2 * piece.size <= block.size else piece


def _pieces(edges: Sequence[int], runs: Sequence[range]) -> Iterator[tuple[int, slice | None]]:
    """The chunks that hold some runs, each with its part, or None for the whole."""
    for run in runs:
        for chunk in range(bisect.bisect(edges, run.start) - 1, bisect.bisect_left(edges, run.stop)):
            first, length = edges[chunk], edges[chunk + 1] - edges[chunk]
            start, stop = max(run.start - first, 0), min(run.stop - first, length)
            if start < stop:
                yield chunk, None if stop - start == length else slice(start, stop)


def _gathering_tasks(
    name: str, source: str, chunks: tuple[Chunks, ...], axis: int, blocks: Blocks, border: int,
    pad_value: Any,
) -> layers.Tasks:  # fmt: skip
    """Pieces are cut by tasks of their own, so that no more than a halo travels between workers."""
    edges = [0, *itertools.accumulate(chunks[axis])]
    others = list(np.ndindex(*map(len, chunks[:axis] + chunks[axis + 1 :])))
    for index, runs in enumerate(blocks):
        shown: Sequence[range] = runs
        join = functools.partial(_joined, axis)
        if any(run.start < 0 or run.stop > edges[-1] for run in runs):
            shown, halo = _halo(runs[0], edges[-1], border)
            join = functools.partial(_padded, axis, halo, pad_value)
        # A block that is all pad value takes an empty piece, for its shape along the other axes.
        pieces = list(_pieces(edges, shown)) or [(0, slice(0))]
        for other in others:
            key, inputs = (name, *other[:axis], index, *other[axis:]), []
            for number, (chunk, part) in enumerate(pieces):
                piece = source, *other[:axis], chunk, *other[axis:]
                if part is not None:
                    block, piece = piece, (f"piece-{name}", *key[1:], number)
                    yield piece, (functools.partial(_piece, axis, part), block)
                inputs.append(piece)
            yield key, (join, *inputs)


def gathered(
    array: da.Array, axis: int, blocks: Blocks, border: int = indexmath.CONSTANT, pad_value: Any = 0
) -> da.Array:
    """Along the axis, each block of the result joins some runs of positions, those in the padding too."""
    lengths = tuple([sum(map(len, runs)) for runs in blocks])
    if lengths == array.chunks[axis] and blocks == [(run,) for run in ranges(lengths)]:
        return array
    chunks = *array.chunks[:axis], lengths, *array.chunks[axis + 1 :]
    arguments = array.name, array.chunks, axis, blocks, border, pad_value
    return layers.deferred("gather", _gathering_tasks, arguments, chunks, array.dtype, array)


def rechunked(array: da.Array, chunks: Mapping[int, Chunks | None]) -> da.Array:
    """None stands for one chunk. Axes are split before others are joined, which keeps blocks small."""
    wanted = {axis: sizes or (array.shape[axis],) for axis, sizes in chunks.items()}
    for axis in sorted(wanted, key=lambda axis: len(array.chunks[axis]) / len(wanted[axis])):
        if wanted[axis] != array.chunks[axis]:
            array = gathered(array, axis, [(run,) for run in ranges(wanted[axis])])
    return array


def joined_early(array: da.Array, counts: Mapping[int, int]) -> da.Array:
    """Prepares to cut some axes into so many blocks, by joining those that will be one.

    Splitting the others first would take a task for each thin piece of each chunk. So they are split only as
    far as keeps the blocks within Dask's own limit.
    """
    joined = [axis for axis, count in counts.items() if count == 1 < array.numblocks[axis]]
    split = [axis for axis, count in counts.items() if count > array.numblocks[axis]]
    if not (joined and split):
        return array
    largest = [array.shape[axis] if axis in joined else size for axis, size in enumerate(array.chunksize)]
    limit, axis = parse_bytes(dask.config.get("array.chunk-size")), split[0]
    step = max(1, largest[axis] * limit // max(1, math.prod(largest) * array.itemsize))
    thinner = tuple(
        len(run[at : at + step]) for run in ranges(array.chunks[axis]) for at in range(0, len(run), step)
    )
    return rechunked(array, {axis: thinner} | dict.fromkeys(joined))
