"""map_patches, block by block."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div
from numcol.core.layout import spatial_letters
from numcol.core.window import WindowDim, WindowSpec, explicit_window
from numcol.interop.dask import blocks, halos
from numcol.interop.dask.inputs import backend_in_force, host_copy, outline
from numcol.ops import halo
from numcol.ops.columns.geometry import Geometry, Windows
from numcol.runtime import arrays
from numcol.tiling import job
from numcol.tiling.outcome import Outcome, outcome, read_result


class _Returned(NamedTuple):
    """What the function makes of each patch."""

    shape: tuple[int, ...]
    dtype: np.dtype


def _in_memory(
    layout: str,
    weights: Any,
    batch_size: int | None,
    dtype: Any,
    backend: str,
    func: Any,
    image: Any,
    window: WindowSpec,
) -> Any:
    return job.map_patches(
        func, image, Windows(*window, layout), weights, batch_size, dtype, None, False, backend
    )


def _trial(
    func: Callable[[Any], Any], blend: Callable[..., Any], geometry: Geometry, dtype: np.dtype
) -> tuple[_Returned, Outcome, np.dtype]:
    """The result's shape and dtype, from one patch of zeros. That checks the other arguments too."""
    found = []

    def watched(batch: np.ndarray) -> Any:
        with np.errstate(all="ignore"):  # the zeros are not the user's data
            returned = func(batch)
        array = read_result(returned)
        made = outcome(geometry.layout, geometry.image_shape, geometry.dims, batch.shape, array.shape)
        found.append((_Returned(array.shape[1:], array.dtype), made))
        return returned

    sizes = dict(zip(geometry.layout, geometry.image_shape, strict=True), N=1)
    for letter, dim in zip(spatial_letters(geometry.layout), geometry.dims, strict=True):
        sizes[letter] = indexmath.span(dim.kernel, dim.dilation)
    zeros = np.zeros([sizes[letter] for letter in geometry.layout], dtype)
    result = blend(watched, zeros, explicit_window(geometry.dims, padded=False))
    return *found[0], result.dtype


def _as_promised(func: Callable[[Any], Any], promised: _Returned, any_dtype: bool, batch: np.ndarray) -> Any:
    """Dask does not check that a block has the shape and the dtype that its array declares."""
    returned = func(batch)
    array, shape = read_result(returned), (len(batch), *promised.shape)
    if array.shape != shape or not (any_dtype or array.dtype == promised.dtype):
        raise ValueError(
            f"func was given a batch of shape {batch.shape} and returned {array.dtype} of shape "
            f"{array.shape}, but the Dask array was declared from its result for one patch of zeros, "
            f"{promised.dtype} of shape {(1, *promised.shape)}: it must return {promised.dtype} of shape "
            f"{shape}" + ", unless dtype is given" * (array.shape == shape)
        )
    return returned


class _Piece(NamedTuple):
    """Along one axis, a block that gives some pixels of the result."""

    positions: range
    before: int  # its padding
    kept: slice  # where those pixels are in what it gives


def _piece(dim: WindowDim, scaled: WindowDim, pixels: range) -> _Piece:
    windows = halo.windows_over(scaled, pixels)
    reached, start = halo.positions(dim, windows), pixels.start * dim.kernel // scaled.kernel
    stop = max(reached.stop, min(ceil_div(pixels.stop * dim.kernel, scaled.kernel), dim.size))
    # A first window that ends before the pixels only aligns the others. It becomes padding, and is not cut.
    if reached.start + indexmath.span(dim.kernel, dim.dilation) > start:
        start = reached.start
    skipped = pixels.start - start * scaled.kernel // dim.kernel
    return _Piece(range(start, stop), start - reached.start, slice(skipped, skipped + len(pixels)))


def _patches_block(
    blend: Callable[..., Any], window: WindowSpec, layout: str, block: np.ndarray, *boxed: np.ndarray
) -> np.ndarray:
    """`boxed` has a `_Piece` for each spatial axis."""
    pieces = dict(zip(spatial_letters(layout), (box.item() for box in boxed), strict=True))
    padding = tuple((piece.before, 0) for piece in pieces.values())
    kept = (pieces[letter].kept if letter in pieces else slice(None) for letter in layout)
    return blend(block, window._replace(padding=padding))[tuple(kept)]


def map_patches(
    func: Callable[[Any], Any], image: da.Array, windows: Windows,
    weights: Any, batch_size: int | None, dtype: np.dtype | None,
    out: Any, backend: str | None,
) -> da.Array:  # fmt: skip
    """Each block maps every patch that touches its pixels, so it needs no results of its neighbours."""
    source = outline(image, "image", out)
    geometry = Geometry(source.shape, windows)
    if weights is not None and not isinstance(weights, str):
        weights = host_copy(arrays.read(weights, "weights"))
    blend = functools.partial(
        _in_memory, geometry.layout, weights, batch_size, dtype, backend_in_force(backend, source)
    )
    promised, made, result_dtype = _trial(func, blend, geometry, source.dtype)

    chunks: dict[str, halo.Chunks] = {
        letter: (size,) for letter, size in zip(made.layout, made.shape, strict=True)
    }
    spatial, boxed = spatial_letters(geometry.layout), []
    for axis, letter in enumerate(geometry.layout):
        if letter in spatial:
            dim, scaled = geometry.dims[spatial.index(letter)], made.dims[spatial.index(letter)]
            cuts = (cut * scaled.kernel // dim.kernel for cut in itertools.accumulate(image.chunks[axis]))
            chunks[letter] = halo.pixel_chunks(scaled, cuts)
            piece = functools.partial(_piece, dim, scaled)
            needed: halos.Blocks = [(piece(run).positions,) for run in halo.ranges(chunks[letter])]
            image = halos.gathered(image, axis, needed, geometry.borders[spatial.index(letter)])
            boxed.append(blocks.one_for_each_block(piece, chunks[letter], letter))
        elif letter == "N":
            chunks[letter] = halo.without_empty(image.chunks[axis])
            image = halos.rechunked(image, {axis: chunks[letter]})
        else:
            image = halos.rechunked(image, {axis: None})
    checked = functools.partial(_as_promised, func, promised, dtype is not None)
    window = explicit_window(geometry.dims, padded=False)
    task = functools.partial(_patches_block, functools.partial(blend, checked), window, made.layout)
    return blocks.mapped("map_patches", task, [(image, geometry.layout), *boxed], chunks, result_dtype)
