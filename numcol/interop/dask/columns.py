"""im2col and col2im, block by block."""

import functools
import itertools
from typing import Any

import dask.array as da
import numpy as np

from numcol.core.layout import PLAIN_LETTERS, Atom, spatial_letters
from numcol.core.window import Window
from numcol.interop.dask import blocks, halos, merging, shares
from numcol.interop.dask.inputs import backend_in_force
from numcol.ops.columns.geometry import Geometry
from numcol.ops.columns.operation import Col2im, Im2col
from numcol.runtime import column_calls
from numcol.runtime.arrays import Array


def _image_atoms(layout: str) -> list[Atom]:
    """For each axis of the image, the atom of the columns that runs along it."""
    spatial = spatial_letters(layout)
    return [(letter, 0) if letter in PLAIN_LETTERS else ("L", spatial.index(letter)) for letter in layout]


def _block_options(geometry: Geometry, source: Array, backend: Any) -> dict[str, Any]:
    return {
        "layout": geometry.layout,
        "order": merging.split_order(geometry),
        "flip": geometry.flip,
        "backend": backend_in_force(backend, source),
    }


def im2col(operation: Im2col, source: Array, backend: Any) -> da.Array:
    image, geometry = source.owner, operation.geometry
    options, atoms = _block_options(geometry, source, backend), _image_atoms(geometry.layout)
    wanted: merging.AtomChunks = {atom: (extent,) for atom, extent in geometry.extents.items()}
    for atom, given in zip(atoms, image.chunks, strict=True):
        if atom[0] == "L":
            wanted[atom] = shares.window_chunks(geometry.dims[atom[1]], given)
        else:
            wanted[atom] = shares.without_empty(given)
    chunks = merging.mergeable(geometry, wanted)

    image = halos.joined_early(image, {axis: len(chunks[atom]) for axis, atom in enumerate(atoms)})
    image = halos.rechunked(image, {axis: chunks[atom] for axis, atom in enumerate(atoms) if atom[0] != "L"})
    pad_value = np.frombuffer(operation.pad, operation.dtype)[0]
    for axis, atom in enumerate(atoms):
        if atom[0] == "L":
            image = halos.under_windows(
                image, axis, geometry.dims[atom[1]], chunks[atom], geometry.border, pad_value
            )
    task = functools.partial(column_calls.im2col, window=blocks.unpadded_window(geometry.dims), **options)
    return merging.merged(
        blocks.mapped("im2col", task, [(image, atoms)], chunks, operation.dtype), geometry, chunks
    )


def _col2im_block(
    window: Window, atoms: list[Atom], options: dict[str, Any], cols: np.ndarray, *boxed: np.ndarray
) -> np.ndarray:
    """`atoms` names the axes of `cols`, and `boxed` has a `Share` for each spatial axis."""
    parts, image_atoms = [box.item() for box in boxed], _image_atoms(options["layout"])
    shape = tuple(
        parts[atom[1]].size if atom[0] == "L" else cols.shape[atoms.index(atom)] for atom in image_atoms
    )
    padding = tuple(part.padding for part in parts)
    padded = Window(window.kernel_size, stride=window.stride, padding=padding, dilation=window.dilation)
    image = column_calls.col2im(cols, shape, padded, **options)
    return image[tuple(parts[axis].kept if letter == "L" else slice(None) for letter, axis in image_atoms)]


def col2im(operation: Col2im, source: Array, backend: Any, **reduction: Any) -> da.Array:
    """Each block gathers every tap of its pixels, so that it rounds once, as in memory."""
    geometry = operation.geometry
    options = _block_options(geometry, source, backend) | reduction | {"dtype": operation.dtype}
    cols, chunks = merging.split(source.owner, geometry)
    atoms, boxed = list(chunks), []
    for axis, dim in enumerate(geometry.dims):
        atom = "L", axis
        chunks[atom] = shares.pixel_chunks(
            dim, (cut * dim.stride for cut in itertools.accumulate(chunks[atom]))
        )
        share = functools.partial(shares.share, dim, geometry.border)
        windows = [share(pixels).windows for pixels in shares.ranges(chunks[atom])]
        cols = halos.gathered(cols, atoms.index(atom), windows)
        boxed.append(blocks.one_for_each_block(share, chunks[atom], atom))
    task = functools.partial(_col2im_block, blocks.unpadded_window(geometry.dims), atoms, options)
    image_chunks = {atom: chunks[atom] for atom in _image_atoms(geometry.layout)}
    return blocks.mapped("col2im", task, [(cols, atoms), *boxed], image_chunks, operation.dtype)
