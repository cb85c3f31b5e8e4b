"""conv, block by block."""

import contextlib
import functools
from typing import Any

import dask.array as da
import numpy as np

from numcol.core import dtypes
from numcol.interop.dask import blocks, halos, shares
from numcol.interop.dask.inputs import as_dask, backend_in_force, outline
from numcol.jit import epilogue
from numcol.ops.conv.geometry import Options
from numcol.ops.conv.operation import FORWARD, Convolution, convolution
from numcol.runtime import conv_calls
from numcol.runtime.arrays import Array, is_dask


def _read(value: Any, name: str) -> Any:
    if is_dask(value):
        return outline(value, name)
    return value if type(value) is Array else conv_calls.read(value, name)


def _conv_block(
    biased: bool, options: Options, function: Any, dtype: np.dtype, backend: str, *inputs: Any
) -> np.ndarray:
    given = inputs[0], inputs[1], inputs[2] if biased else None
    return conv_calls.convolve(
        FORWARD, given, inputs[2 + biased :], options, None, function, dtype, None, backend
    )


def _haloed_image(operation: Convolution, image: da.Array) -> tuple[da.Array, dict[str, shares.Chunks]]:
    """With the chunks of the result."""
    geometry, chunks = operation.geometry, {}
    channels_apart = geometry.shared and not (operation.biased and operation.inputs[2].shape)
    for axis, letter in enumerate(geometry.layout):
        if letter in geometry.spatial:
            dim = geometry.dims[geometry.spatial.index(letter)]
            chunks[letter] = shares.window_chunks(dim, image.chunks[axis])
            image = halos.under_windows(image, axis, dim, chunks[letter], geometry.border)
        elif letter == "N" or channels_apart:
            chunks[letter] = shares.without_empty(image.chunks[axis])
            image = halos.rechunked(image, {axis: chunks[letter]})
        else:
            chunks[letter], image = (operation.shape[axis],), halos.rechunked(image, {axis: None})
    return image, chunks


def _labelled(value: Any, name: str, chunks: dict[str, shares.Chunks] | None) -> blocks.Labelled:
    """Cut like a result with those chunks, to which it broadcasts; without them, whole for every block."""
    if type(value) is not Array:
        return value[()] if isinstance(value, np.ndarray) else value, None
    labels: list[Any] = [(name, axis) for axis in range(len(value.shape))]
    if chunks is not None:
        letters = list(chunks)[len(chunks) - len(labels) :]
        labels = [
            own if size == 1 else letter
            for own, letter, size in zip(labels, letters, value.shape, strict=True)
        ]
    return halos.rechunked(as_dask(value), dict(enumerate(map((chunks or {}).get, labels)))), labels


def conv(
    given: Any, operands: Any, options: Options, function: Any, dtype: Any, out: Any, backend: Any
) -> da.Array:
    """`given` has the image, the weight and perhaps the bias."""
    source, biased = outline(given[0], "image", out), len(given) > 2
    inputs = [source, *map(_read, given[1:], ("weight", "bias")), *conv_calls.read_operands(operands, _read)]
    result = None if dtype is None else dtypes.as_dtype(dtype)
    typed = tuple(map(conv_calls.typed, inputs))
    operation = None
    while operation is None:
        with contextlib.suppress(epilogue.NeedsConstants):
            operation = convolution(FORWARD, typed, biased, options, None, epilogue.take(function), result)
    for index, value in enumerate(inputs[2:], 2):
        if type(value) is not Array:
            conv_calls.scalar_as_array(operation, index, value)  # refuses one that its dtype cannot hold
    backend, geometry = backend_in_force(backend, source), operation.geometry

    image, chunks = _haloed_image(operation, source.owner)
    labelled: list[blocks.Labelled] = [(image, geometry.layout)]
    for index, value in enumerate(inputs[1:], 1):
        labelled.append(_labelled(value, operation.names[index], chunks if index >= len(given) else None))
    window = blocks.unpadded_window(geometry.dims)
    options = options._replace(
        stride=window.stride,
        padding=0,
        dilation=window.dilation,
        groups=1 if geometry.shared else options.groups,
    )
    task = functools.partial(_conv_block, biased, options, function, operation.dtype, backend)
    return blocks.mapped("conv", task, labelled, chunks, operation.dtype)
