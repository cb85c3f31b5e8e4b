"""Dask arrays whose tasks are written only when the graph is used, so that a call returns at once."""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from numcol.ops.halo import Chunks

Tasks = Iterable[tuple[tuple[Any, ...], Any]]  # each key with its task


class _Deferred(Mapping[Any, Any]):
    def __init__(self, write: Callable[[], Tasks]) -> None:
        self._write = write

    @functools.cached_property
    def _tasks(self) -> dict[Any, Any]:
        return dict(self._write())

    def __getitem__(self, key: Any) -> Any:
        return self._tasks[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)


def deferred(
    label: str, write: Callable[..., Tasks], arguments: Sequence[Any], chunks: tuple[Chunks, ...],
    dtype: np.dtype, *sources: da.Array,
) -> da.Array:  # fmt: skip
    """`write(name, *arguments)` yields the tasks, which may use the blocks of `sources`.

    The arguments must pickle.
    """
    name = f"{label}-{tokenize(write, pickle.dumps(arguments))}"  # Dask would visit each chunk's size
    layer = _Deferred(functools.partial(write, name, *arguments))
    graph = HighLevelGraph.from_collections(name, layer, dependencies=sources)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
