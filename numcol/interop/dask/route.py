"""A call whose first array is Dask's. Its graph follows from the operation's halo."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np

from numcol.interop.dask import blocks, halos, merging
from numcol.interop.dask.inputs import as_dask, backend_in_force, host_copy, outline
from numcol.ops.halo import Axes, Chunks, FromPixels, Halo, ranges, without_empty
from numcol.ops.operation import Operation, Typed
from numcol.runtime import dispatch
from numcol.runtime.arrays import Array, data_of, is_dask
from numcol.runtime.call import typed


def _labels(axes: Axes) -> list[Hashable]:
    return [label for merged in axes for label in merged]


def _on_block(
    kind: type[Operation], spec: Any, dtype: np.dtype, backend: str, sizes: Mapping[Hashable, Any],
    source: Sequence[Hashable], cropped: Sequence[Hashable], *arguments: Any,
) -> np.ndarray:  # fmt: skip
    """`sizes` has the result's labels, with the sizes of those that stay whole. After the inputs comes a
    boxed `Region` for each label that is `cropped`."""
    count = len(arguments) - len(cropped)
    regions = {label: box.item() for label, box in zip(cropped, arguments[count:], strict=True)}
    known = dict(zip(source, arguments[0].shape, strict=True)) | {
        label: each.size for label, each in regions.items()
    }
    spec = kind.block_spec(spec, tuple(known.get(label, size) for label, size in sizes.items()), regions)
    result = dispatch.run(kind, spec, arguments[:count], dtype, None, backend)
    return (
        result[tuple((label in regions and regions[label].kept) or slice(None) for label in sizes)]
        if regions
        else result
    )


def _labelled(
    value: Any, index: int, labels: Sequence[Hashable], chunks: Mapping[Any, Chunks]
) -> blocks.Labelled:
    """Another input, cut like the result except along the axes that it broadcasts."""
    if not isinstance(value, Array):
        return value[()] if isinstance(value, np.ndarray) else value, None
    labels = [
        labels[axis] if labels and size != 1 else ("input", index, axis)
        for axis, size in enumerate(value.shape)
    ]
    return halos.rechunked(as_dask(value), dict(enumerate(map(chunks.get, labels)))), labels


def _with_halos(array: da.Array, halo: Halo, chunks: Mapping[Any, Chunks], pad_value: Any = None) -> da.Array:
    """Cuts an input into the blocks that the result's chunks need."""
    source = _labels(halo.source)
    cut = {axis: chunks[label] for axis, label in enumerate(source) if label in chunks}
    array = halos.joined_early(array, {axis: len(each) for axis, each in cut.items()})
    array = halos.rechunked(
        array, {axis: each for axis, each in cut.items() if source[axis] not in halo.windowed}
    )
    for label, along in halo.windowed.items():
        runs = [along.region(run).runs for run in ranges(chunks[label])]
        if isinstance(along, FromPixels):
            value = along.pad_value if pad_value is None else pad_value
            array = halos.gathered(array, source.index(label), runs, along.border, value)
        else:
            array = halos.gathered(array, source.index(label), runs)
    return array


def call(
    kind: type[Operation], spec: Any, given: Sequence[Any], dtype: Any, out: Any, backend: Any
) -> da.Array:
    if kind.halo is Operation.halo:
        return dispatch.run(kind, spec, given, dtype, out, backend)  # which says that it needs memory
    given = [data_of(value, kind.input_name(index)) for index, value in enumerate(given)]
    first = outline(given[0], kind.arrays[0], out)
    others = [
        outline(value, kind.input_name(index))
        if is_dask(value) and not kind.on_host
        else dispatch.read(kind, index, value)
        for index, value in enumerate(given[1:], 1)
    ]
    types = [typed(dispatch.signature(value)) for value in (first, *others)]
    operation = kind(spec, [each and Typed._make(each) for each in types], dtype)
    if operation.results:
        return tuple(call(kind, each, given, dtype, out, backend) for each in operation.results)
    for index, value in enumerate(others, 1):  # these refuse now what the tasks would refuse later
        if value is not None and not isinstance(value, Array):
            operation.number(index, value)
    on_host = (
        [host_copy(others.pop())] if kind.on_host and len(given) > len(kind.arrays + kind.optional) else []
    )
    operation.constant(on_host[0] if on_host else None)
    backend, halo = backend_in_force(backend, first), operation.halo()

    source, result = _labels(halo.source), _labels(halo.result)
    free = {*source} & {*result}
    array, held = merging.split(first.owner, halo.source, halo.extents, free)
    extents = merging.all_extents(halo.result, operation.shape, halo.extents)
    wanted: dict[Hashable, Chunks] = {label: (extents[label],) for label in result}
    for label in free:
        wanted[label] = (
            halo.windowed[label].chunks(held[label]) if label in halo.windowed else without_empty(held[label])
        )
    chunks = merging.mergeable(halo.result, wanted, free)

    inputs: list[blocks.Labelled] = [(_with_halos(array, halo, chunks), source)]
    for index, value in enumerate(others):
        if index < len(halo.alike):
            own = halo._replace(windowed=halo.alike_windowed or halo.windowed)
            inputs.append((_with_halos(as_dask(value), own, chunks, halo.alike[index]), source))
        else:
            inputs.append(_labelled(value, index, halo.others[index] if halo.others else (), chunks))
    boxed = {
        label: blocks.one_for_each_block(along.region, chunks[label], label)
        for label, along in halo.windowed.items()
        if halo.positioned or not isinstance(along, FromPixels)
    }
    inputs += [(values, None) for values in on_host]
    sizes = {label: each[0] for label, each in chunks.items()}
    task = functools.partial(_on_block, kind, halo.spec, operation.dtype, backend, sizes, source, list(boxed))
    return merging.merged(
        blocks.mapped(kind.name, task, [*inputs, *boxed.values()], chunks, operation.dtype),
        halo.result,
        chunks,
    )
