"""Calls a function on each block of arrays whose axes have names."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from numcol.interop.dask import layers
from numcol.ops.halo import Chunks, ranges

# A Dask array with a label for each axis, or a constant with None.
Labelled = tuple[Any, Sequence[Hashable] | None]


def _boxing_tasks(name: str, describe: Callable[[range], Any], chunks: Chunks) -> layers.Tasks:
    for index, run in enumerate(ranges(chunks)):
        yield (name, index), np.fromiter([describe(run)], object, 1)


def one_for_each_block(describe: Callable[[range], Any], chunks: Chunks, label: Hashable) -> Labelled:
    """A block along the axis gets the description of its range, as an array of one object."""
    ones = ((1,) * len(chunks),)
    return layers.deferred("share", _boxing_tasks, (describe, chunks), ones, np.dtype(object)), (label,)


def mapped(
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Labelled],
    chunks: Mapping[Any, Chunks],
    dtype: np.dtype,
) -> da.Array:
    """`chunks` has the result's axes, in order. An input's axis that it lacks must be a single chunk."""
    numbers: dict[Hashable, int] = {label: number for number, label in enumerate(chunks)}
    arguments: list[Any] = []
    for value, labels in inputs:
        arguments += (
            value,
            None if labels is None else tuple(numbers.setdefault(label, len(numbers)) for label in labels),
        )
    given = {label for _, labels in inputs for label in labels or ()}
    return da.blockwise(
        function,
        tuple(range(len(chunks))),
        *arguments,
        new_axes={numbers[label]: sizes for label, sizes in chunks.items() if label not in given},
        adjust_chunks={numbers[label]: sizes for label, sizes in chunks.items()},
        align_arrays=False,
        concatenate=True,
        meta=np.empty((0,) * len(chunks), dtype),
        token=name,
    )
