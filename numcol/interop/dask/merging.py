"""Between columns with an axis for each atom of their order, and columns whose axes merge those atoms.

A chunk of a merged axis is a box of its atoms if one of them is cut freely, those outside it into ones, and
those inside it not at all. Then no element changes its block, as it would under Dask's `reshape`.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import dask.array as da
import numpy as np

from numcol.core.layout import Atom
from numcol.interop.dask import layers
from numcol.interop.dask.halos import rechunked
from numcol.interop.dask.shares import Chunks, cut_at, without_empty
from numcol.ops.columns.geometry import Geometry

AtomChunks = dict[Atom, Chunks]


def split_order(geometry: Geometry) -> str:
    """The order that merges nothing."""
    letters = (letter for atoms in geometry.order for letter, axis in atoms if axis == 0)
    return " ".join("*" * (letter in "KL") + letter for letter in letters)


def _boxes(atoms: Sequence[Atom], extents: Mapping[Atom, int], length: int) -> AtomChunks:
    """For chunks of about that length, as far as that leaves every window's taps together."""
    chunks: AtomChunks = {}
    sizes = [extents[atom] for atom in atoms]
    whole = 0 in sizes
    for index, atom in enumerate(atoms):
        whole = whole or (atom[0] == "K" and sizes[index] > 1)
        if whole:
            chunks[atom] = (sizes[index],)
        else:
            step = length // math.prod(sizes[index + 1 :])
            chunks[atom], whole = cut_at(range(0, sizes[index], max(step, 1)), sizes[index]), step > 0
    return chunks


def mergeable(geometry: Geometry, wanted: AtomChunks) -> AtomChunks:
    """The chunks that are wanted if they can merge, else others of about their size."""
    chunks: AtomChunks = {}
    for atoms in geometry.order:
        inner = list(itertools.dropwhile(lambda atom: max(wanted[atom]) == 1, atoms))[1:]
        if all(len(wanted[atom]) == 1 for atom in inner):
            chunks |= {atom: wanted[atom] for atom in atoms}
        else:
            chunks |= _boxes(atoms, geometry.extents, math.prod(max(wanted[atom]) for atom in atoms))
    return chunks


def _merged_chunks(geometry: Geometry, chunks: AtomChunks) -> tuple[Chunks, ...]:
    return tuple(
        tuple(map(math.prod, itertools.product(*(chunks[atom] for atom in atoms))))
        for atoms in geometry.order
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


def merged(cols: da.Array, geometry: Geometry, chunks: AtomChunks) -> da.Array:
    """`chunks` are those of `cols`, and `mergeable`."""
    return _reshaped(cols, _merged_chunks(geometry, chunks))


def split(cols: da.Array, geometry: Geometry) -> tuple[da.Array, AtomChunks]:
    chunks: AtomChunks = {}
    for atoms, given in zip(geometry.order, cols.chunks, strict=True):
        if len(atoms) == 1 and atoms[0][0] != "K":
            chunks[atoms[0]] = without_empty(given)
        else:
            chunks |= _boxes(atoms, geometry.extents, max(given))
    cols = rechunked(cols, dict(enumerate(_merged_chunks(geometry, chunks))))
    return _reshaped(cols, tuple(chunks.values())), chunks
