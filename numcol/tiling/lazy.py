"""map_patches on Dask arrays. Each block maps every patch that touches its pixels, so it needs no results of
its neighbours."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT, ceil_div, round_up
from numcol.core.patch_dim import PatchDim, end_of, start_of, started_before
from numcol.core.window import Shape
from numcol.interop.dask import halos, layers
from numcol.interop.dask.inputs import as_dask, backend_in_force
from numcol.ops import halo
from numcol.runtime import arrays, dispatch
from numcol.runtime.arrays import NUMPY, Array
from numcol.tiling import grid as grids
from numcol.tiling import job
from numcol.tiling.background import Background
from numcol.tiling.grid import Box, Grid
from numcol.tiling.heads import Head
from numcol.tiling.job import Job, Results
from numcol.tiling.options import Options, Structure, each_entry, structure_of
from numcol.tiling.regions import box_at, runs
from numcol.tiling.stored import Store


def _within(dim: PatchDim, windows: range, pixels: range) -> PatchDim:
    """Some windows, over some pixels alone."""
    first, last = (
        start_of(dim, at) - pixels.start for at in (windows.start, max(windows.stop - 1, windows.start))
    )
    return dim._replace(size=len(pixels), first=first, last=last, windows=len(windows))


def _positions(dim: PatchDim, windows: range) -> range:
    return range(start_of(dim, windows[0]), end_of(dim, windows[-1])) if windows else range(0, 1)


class _Block(NamedTuple):
    windows: Box
    pixels: tuple[Box, ...]  # of each head
    chosen: np.ndarray | None


class _Task(NamedTuple):
    """What all blocks share."""

    func: Callable[..., Any]
    grid: Grid
    options: Options
    images: Sequence[tuple[Shape, np.dtype]]
    structure: Structure | None = None  # the rest come from a trial
    heads: Sequence[Head] = ()
    results: Sequence[tuple[Shape, np.dtype]] = ()

    def _grid(self, block: _Block) -> Grid:
        """A block has its padding as pixels."""
        grid = self.grid
        positions = list(map(_positions, grid.with_halo, block.windows))
        return grid._replace(
            dims=tuple(map(_within, grid.dims, block.windows, positions)),
            borders=(CONSTANT,) * len(positions),
            chosen=block.chosen,
            origin=tuple(run.start for run in positions),
        )

    def _zeros(self, grid: Grid) -> list[np.ndarray]:
        sizes = {letter: dim.size for letter, dim in zip(grid.letters, grid.dims, strict=True)}
        return [
            np.broadcast_to(
                np.zeros((), dtype), [sizes.get(*each) for each in zip(grid.layout, shape, strict=True)]
            )
            for shape, dtype in self.images
        ]

    def _heads(self, heads: Sequence[Head], block: _Block) -> list[Head]:
        return [
            head._replace(
                shape=head.shape_of(pixels, head.shape),
                dims=tuple(map(_within, head.dims, block.windows, pixels)),
            )
            for head, pixels in zip(heads, block.pixels, strict=True)
        ]

    def tried(self) -> "_Task":
        """With the results' shapes and dtypes, from a patch of zeros. That checks other arguments too."""
        windows = tuple(run[:1] for run in self.grid.all_windows)
        grid = self._grid(_Block(windows, (), None))
        with Background() as background, np.errstate(all="ignore"):  # the zeros are not the user's data
            trial = Job(
                self.func,
                [NUMPY.view(each, "image") for each in self._zeros(grid)],
                grid,
                self.options,
                background,
            )
            first = trial.first()
            heads = job.heads_of(self.grid, self.options, first)
            corners = tuple(tuple(range(min(dim.size, 1)) for dim in head.dims) for head in heads)
            made = trial.run(first, self._heads(heads, _Block(windows, corners, None)), None, int)
        results = [
            (head.shape_of(tuple(range(dim.size) for dim in head.dims), each.shape), each.dtype)
            for head, each in zip(heads, first.structure.split(made), strict=True)
        ]
        return self._replace(structure=first.structure, heads=heads, results=results)

    def _as_promised(self, first: Results) -> list[Head]:
        """Dask does not check that a block has the shape and the dtype that its array declares."""
        heads, chosen = [], first.structure.spread("dtype", self.options.dtype)
        for head, array, dtype in zip(self.heads, first.arrays, chosen, strict=True):
            shape = first.given[0], *head.patch_shape
            if array.shape != shape or (dtype is None and array.dtype != head.patch_dtype):
                raise ValueError(
                    f"func was given a batch of shape {first.given} and returned {array.dtype} of shape "
                    f"{array.shape}, but the Dask array was declared from its result for one patch of zeros, "
                    f"{head.patch_dtype} of shape {(1, *head.patch_shape)}: it must return "
                    f"{head.patch_dtype} of shape {shape}"
                    + ", unless dtype is given"
                    * (array.shape == shape)
                )
            heads.append(head._replace(patch_dtype=array.dtype))
        return heads

    def run(self, block: _Block, *pieces: np.ndarray) -> list[np.ndarray]:
        """A block that runs no patch gets no pixels."""
        grid, structure = self._grid(block), self.structure
        assert structure
        images = [NUMPY.view(each, "image") for each in pieces or self._zeros(grid)]
        with Background() as background:
            work = Job(self.func, images, grid, self.options, background)
            first = work.first(structure) if pieces else Results((), structure, [])
            heads = self._heads(self._as_promised(first) if pieces else self.heads, block)
            made = structure.split(work.run(first, heads, None, int))
        for each, head, pixels, (shape, dtype) in zip(
            made, self.heads, block.pixels, self.results, strict=True
        ):
            if (each.shape, each.dtype) != (head.shape_of(pixels, shape), dtype):
                raise ValueError(
                    f"finish made a block {each.dtype} of shape {each.shape}, but the Dask array was "
                    f"declared from its result for zeros, as {dtype} of shape {shape}"
                )
        return made


def _pixels_of_blocks(
    dim: PatchDim, axis: int, heads: Sequence[Head], chunks: halo.Chunks
) -> list[list[range]]:
    """Each head's, along one axis. No block is shorter than a window, which its neighbours would repeat."""
    blended = [head.dims[axis] for head in heads if head.reduce]
    unit = math.lcm(*(ceil_div(dim.kernel, own.kernel) for own in blended))
    cuts = (cut - cut % unit for cut in itertools.accumulate(chunks))
    ends = list(itertools.accumulate(halo.cut_at(cuts, dim.size, indexmath.span(dim.kernel, dim.dilation))))[
        :-1
    ]
    found = []
    for head in heads:
        own = head.dims[axis]
        inner = (
            end * own.kernel // dim.kernel if head.reduce else own.first + started_before(dim, end)
            for end in ends
        )
        found.append(runs([0, *inner, own.size]))
    return found


def _windows_of_blocks(axis: int, heads: Sequence[Head], pixels: Sequence[Sequence[range]]) -> list[range]:
    found = []
    for block in zip(*pixels, strict=True):
        each = [*filter(None, grids.crossing([head.dims[axis] for head in heads], block))]
        found.append(
            range(min(run.start for run in each), max(run.stop for run in each)) if each else range(0)
        )
    return found


def _block_tasks(
    task: _Task, name: str, sources: Sequence[str], windows: Sequence[Sequence[range]], pixels: Sequence[Any]
) -> layers.Tasks:
    grid, run = task.grid, task._replace(grid=task.grid._replace(chosen=None)).run
    for index in itertools.product(*(range(len(each)) for each in windows)):
        box, at = box_at(windows, index), dict(zip(grid.letters, index, strict=True))
        chosen = None if grid.chosen is None else grid.chosen[grids.slices(box[1:])]
        block = _Block(box, tuple(box_at(each, index) for each in pixels), chosen)
        keys = [(source, *(at.get(letter, 0) for letter in grid.layout)) for source in sources]
        yield (name, *index), (functools.partial(run, block), *keys * bool(grid.count(box)))


def _head_tasks(
    name: str, blocks: str, counts: Shape, number: int, letters: str, layout: str
) -> layers.Tasks:
    for index in np.ndindex(*counts):
        at = dict(zip(letters, index, strict=True))
        yield (
            (name, *(at.get(letter, 0) for letter in layout)),
            (operator.itemgetter(number), (blocks, *index)),
        )


def _lazy(image: Array | Store) -> da.Array:
    if isinstance(image, Array):
        return as_dask(image)
    return (
        image.value
        if arrays.is_dask(image.value)
        else da.from_array(image.value, lock=not image.is_thread_safe)
    )


def _results(func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options) -> Any:
    like = dispatch.ON_HOST if options.like is None else arrays.view(options.like, "like")
    if options.like is not None:  # it travels with every task
        options = options._replace(like=like.library.export(arrays.allocate((1,), like.dtype, like)))
    if isinstance(options.weights, np.ndarray):  # later changes must not reach the tasks
        options = options._replace(weights=options.weights.copy())
    options = options._replace(backend=backend_in_force(options.backend, like))
    task = _Task(func, grid, options, [(each.shape, each.dtype) for each in images]).tried()
    inputs, heads = list(map(_lazy, images)), task.heads
    chunks = dict(zip(grid.layout, inputs[0].chunks, strict=True))
    pixels = [
        _pixels_of_blocks(dim, axis, heads, chunks.get(letter, (1,)))
        for axis, (letter, dim) in enumerate(zip(grid.letters, grid.dims, strict=True))
    ]
    windows = [_windows_of_blocks(axis, heads, each) for axis, each in enumerate(pixels)]
    for number, image in enumerate(inputs):
        for axis, letter in enumerate(grid.layout):
            if (at := grid.letters.find(letter)) < 0:
                image = halos.rechunked(image, {axis: None})
                continue
            needed: halos.Blocks = [(_positions(grid.with_halo[at], run),) for run in windows[at]]
            image = halos.gathered(image, axis, needed, grid.borders[at], options.pad_value)
        inputs[number] = image

    by_head = list(zip(*pixels, strict=True))
    arguments = [each.name for each in inputs], windows, by_head
    ones = tuple((1,) * len(each) for each in windows)
    blocks = layers.deferred(
        "map_patches", functools.partial(_block_tasks, task), arguments, ones, np.dtype(object), *inputs
    )
    results = []
    for number, (head, own, (shape, dtype)) in enumerate(zip(heads, by_head, task.results, strict=True)):
        layout, along = head.layout_of(len(shape)) or "", dict(zip(grid.letters, own, strict=True))
        sizes = tuple(
            tuple(map(len, along[letter])) if letter in along else (size,)
            for letter, size in zip(layout, shape, strict=True)
        )
        which = blocks.name, blocks.numblocks, number, grid.letters, layout
        results.append(layers.deferred("result", _head_tasks, which, sizes, dtype, blocks))
    assert task.structure
    return task.structure.join(results)


def _store(name: str, out: Any) -> Store | None:
    if out is not None and not arrays.is_stored(out):
        raise TypeError(f"{name} cannot receive a lazy result, unless it is a stored array such as Zarr's")
    return out if out is None else Store(out, name)


def map_patches(
    func: Callable[..., Any], images: Sequence[Array | Store], grid: Grid, options: Options, out: Any
) -> Any:
    """Results that have an `out` are computed and stored together."""
    stores = each_entry("out", out, _store)
    if options.dtype is None:
        options = options._replace(dtype=each_entry("out", stores, lambda _, store: store and store.dtype))
    structure = structure_of(made := _results(func, images, grid, options))
    results, sources, targets = structure.split(made), [], []
    for number, store in enumerate(structure.spread("out", stores, is_shared=False)):
        if store:
            store.check_receives((result := results[number]).shape, result.dtype)
            # No two tasks may write the same chunk.
            sources.append(result.rechunk(tuple(map(round_up, result.chunksize, store.written_chunks))))
            targets.append(store)
            results[number] = store.value
    if targets:
        lock = not all(store.is_thread_safe for store in targets)
        da.store(sources, [store.value for store in targets], lock=lock)
    return structure.join(results)
