"""Between an array with an axis for each label of a halo, and one whose axes merge those labels.

A chunk of a merged axis is a box of its labels if one of them is cut freely, those outside it into ones, and
those inside it not at all. Then no element changes its block, as it would under Dask's `reshape`.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import dask.array as da
import numpy as np

from numcol.interop.dask import layers
from numcol.interop.dask.halos import rechunked
from numcol.ops.halo import Axes, Chunks, cut_at, without_empty

ByLabel = dict[Hashable, Chunks]
Extents = Mapping[Hashable, int]


def all_extents(axes: Axes, shape: Sequence[int], of_merged: Extents) -> Extents:
    return {labels[0]: size for labels, size in zip(axes, shape, strict=True) if len(labels) == 1} | dict(
        of_merged
    )


def _boxes(
    labels: Sequence[Hashable], sizes: Sequence[int], length: int, free: Collection[Hashable]
) -> ByLabel:
    """For chunks of about that length, as far as that cuts only `free` labels."""
    chunks: ByLabel = {}
    whole = 0 in sizes
    for index, label in enumerate(labels):
        whole = whole or (label not in free and sizes[index] > 1)
        if whole:
            chunks[label] = (sizes[index],)
        else:
            step = length // math.prod(sizes[index + 1 :])
            chunks[label], whole = cut_at(range(0, sizes[index], max(step, 1)), sizes[index]), step > 0
    return chunks


def mergeable(axes: Axes, wanted: ByLabel, free: Collection[Hashable]) -> ByLabel:
    """The chunks that are wanted if they can merge, else others of about their size."""
    chunks: ByLabel = {}
    for labels in axes:
        inner = list(itertools.dropwhile(lambda label: max(wanted[label]) == 1, labels))[1:]
        if all(len(wanted[label]) == 1 for label in inner):
            chunks |= {label: wanted[label] for label in labels}
        else:
            length = math.prod(max(wanted[label]) for label in labels)
            chunks |= _boxes(labels, [sum(wanted[label]) for label in labels], length, free)
    return chunks


def _merged_chunks(axes: Axes, chunks: ByLabel) -> tuple[Chunks, ...]:
    return tuple(
        tuple(map(math.prod, itertools.product(*(chunks[label] for label in labels)))) for labels in axes
    )


def _reshaping_tasks(
    name: str, source: str, counts: tuple[int, ...], chunks: tuple[Chunks, ...]
) -> layers.Tasks:
    blocks = zip(np.ndindex(*map(len, chunks)), np.ndindex(*counts), itertools.product(*chunks), strict=True)
    return (((name, *new), (np.reshape, (source, *old), shape)) for new, old, shape in blocks)


def _reshaped(array: da.Array, chunks: tuple[Chunks, ...]) -> da.Array:
    """Block by block, in row-major order."""
    if chunks == array.chunks:
        return array
    arguments = array.name, array.numblocks, chunks
    return layers.deferred("reshape", _reshaping_tasks, arguments, chunks, array.dtype, array)


def merged(array: da.Array, axes: Axes, chunks: ByLabel) -> da.Array:
    """`chunks` are those of the array, and `mergeable`."""
    return _reshaped(array, _merged_chunks(axes, chunks))


def split(
    array: da.Array, axes: Axes, extents: Extents, free: Collection[Hashable]
) -> tuple[da.Array, ByLabel]:
    chunks: ByLabel = {}
    extents = all_extents(axes, array.shape, extents)
    for labels, given in zip(axes, array.chunks, strict=True):
        if len(labels) == 1 and labels[0] in free:
            chunks[labels[0]] = without_empty(given)
        else:
            chunks |= _boxes(labels, [extents[label] for label in labels], max(given), free)
    array = rechunked(array, dict(enumerate(_merged_chunks(axes, chunks))))
    return _reshaped(array, tuple(chunks.values())), chunks
