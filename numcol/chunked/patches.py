"""map_patches, block by block."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from numcol import arrays, indexmath
from numcol.blending.outcome import Outcome, outcome
from numcol.chunked import blocks, halos, shares
from numcol.chunked.inputs import backend_in_force, host_copy, outline
from numcol.geometry import Geometry
from numcol.indexmath import ceil_div
from numcol.layout import spatial_letters
from numcol.window import Slide, Window


def _trial(
    func: Callable[[Any], Any], blend: Callable[..., Any], geometry: Geometry, dtype: np.dtype
) -> tuple[Outcome, np.dtype]:
    """The result's shape and dtype, from one patch of zeros. That checks the other arguments too."""
    found = []

    def watched(batch: np.ndarray) -> Any:
        with np.errstate(all="ignore"):  # the zeros are not the user's data
            returned = func(batch)
        shape = tuple(np.shape(returned))
        found.append(outcome(geometry.layout, geometry.image_shape, geometry.slides, batch.shape, shape))
        return returned

    sizes = dict(zip(geometry.layout, geometry.image_shape, strict=True), N=1)
    for letter, slide in zip(spatial_letters(geometry.layout), geometry.slides, strict=True):
        sizes[letter] = indexmath.span(slide.kernel, slide.dilation)
    result = blend(watched, np.zeros([sizes[letter] for letter in geometry.layout], dtype))
    return found[0], result.dtype


def _piece(slide: Slide, scaled: Slide, pixels: range) -> tuple[range, slice]:
    """The positions that give some pixels of the result, and where those lie in what they give."""
    windows = shares.windows_over(scaled, pixels)
    reached, origin = shares.positions(slide, windows), shares.positions(scaled, windows).start
    stop = min(ceil_div(pixels.stop * slide.kernel, scaled.kernel), slide.size)
    return range(reached.start, max(reached.stop, stop)), slice(pixels.start - origin, pixels.stop - origin)


def _patches_block(
    blend: Callable[..., Any], layout: str, block: np.ndarray, *boxed: np.ndarray
) -> np.ndarray:
    """`boxed` has the slice to keep along each spatial axis."""
    kept = dict(zip(spatial_letters(layout), (box.item() for box in boxed), strict=True))
    return blend(block)[tuple(kept.get(letter, slice(None)) for letter in layout)]


def map_patches(
    in_memory: Callable[..., Any], func: Callable[[Any], Any], image: da.Array, window: Window,
    layout: str | None, pad_mode: str, weights: Any, batch_size: int | None, dtype: np.dtype | None,
    backend: str | None,
) -> da.Array:  # fmt: skip
    """Each block maps every patch that touches its pixels, so it needs no results of its neighbours.

    `in_memory` is the public function, which the tasks call.
    """
    source = outline(image, "image")
    geometry = Geometry(source.shape, window, layout, None, pad_mode, False)
    if weights is not None and not isinstance(weights, str):
        weights = host_copy(arrays.read(weights, "weights"))
    blend = functools.partial(
        in_memory, kernel_size=blocks.unpadded_window(geometry.slides), layout=geometry.layout,
        weights=weights, batch_size=batch_size, dtype=dtype, progress=False,
        backend=backend_in_force(backend, source),
    )  # fmt: skip
    made, result_dtype = _trial(func, blend, geometry, source.dtype)

    chunks: dict[str, shares.Chunks] = {
        letter: (size,) for letter, size in zip(made.layout, made.shape, strict=True)
    }
    spatial, boxed = spatial_letters(geometry.layout), []
    for axis, letter in enumerate(geometry.layout):
        if letter in spatial:
            slide, scaled = geometry.slides[spatial.index(letter)], made.slides[spatial.index(letter)]
            cuts = (cut * scaled.kernel // slide.kernel for cut in itertools.accumulate(image.chunks[axis]))
            chunks[letter] = shares.pixel_chunks(scaled, cuts)
            needed, kept = zip(
                *(_piece(slide, scaled, run) for run in shares.ranges(chunks[letter])), strict=True
            )
            image = halos.haloed(image, axis, needed, geometry.border)
            boxed.append(blocks.one_for_each_block(kept, letter))
        elif letter == "N":
            chunks[letter] = shares.without_empty(image.chunks[axis])
            image = halos.rechunked(image, {axis: chunks[letter]})
        else:
            image = halos.rechunked(image, {axis: -1})
    task = functools.partial(_patches_block, functools.partial(blend, func), made.layout)
    return blocks.mapped("map_patches", task, [(image, geometry.layout), *boxed], chunks, result_dtype)
