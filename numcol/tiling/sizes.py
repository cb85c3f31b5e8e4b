"""How large batches and regions are."""

import math
from collections.abc import Sequence

from numcol.core.indexmath import ceil_div
from numcol.runtime.arrays import HOST
from numcol.tiling import regions, sliding
from numcol.tiling.canvas import is_in_place
from numcol.tiling.grid import Grid
from numcol.tiling.recipe import Recipe
from numcol.tiling.regions import Budget, Regions
from numcol.tiling.sink import Sink
from numcol.tiling.sources import Source
from numcol.tiling.stored import Store

_MB = 1 << 20
# Of a batch, unless the user says: the least that gets huge pages from NumPy, and one that keeps a GPU busy.
_HOST_BATCH, _GPU_BATCH = 4 * _MB, 16 * _MB
_FINISH_GROWTH = 4  # a result that needs `finish` has many times the channels of its image
# Of a region: its canvases and the pixels that are brought to it.
_LEAST_BYTES, _CACHED_BYTES, _MOST_BYTES = _MB // 2, 8 * _MB, 32 * _MB
_GPU_ROOM = 16  # times as much, for what stays on a GPU
_STAGES = 16  # so many regions keep the copies beside the function for nearly all of the time
_STORE_SLOWNESS = 8  # a byte of a compressed store takes as long as so many of patches
_WINDOW_BYTES = 16  # in a tour's tables


def default_batch(sources: Sequence[Source], finishes: bool) -> int:
    size = max(sum(math.prod(each.patch_shape) * each.dtype.itemsize for each in sources), 1)
    size, slides = size * (_FINISH_GROWTH if finishes else 1), sources[0].slides
    if sources[0].site.like.device != HOST:
        most = max(_GPU_BATCH // size, 1)
    else:  # whole rows may come to half as many
        most = 1 if 2 * size > _HOST_BATCH else ceil_div(_HOST_BATCH, size) * (2 if slides else 1)
    return sliding.batch_size(sources[0].grid, most) if slides else most


def _stores(sources: Sequence[Source], sinks: Sequence[Sink]) -> list[Store]:
    ends = *(each.image for each in sources), *(each.target for each in sinks)
    return [each for each in ends if isinstance(each, Store)]


def is_bound_by_stores(patches: int, sources: Sequence[Source], sinks: Sequence[Sink]) -> bool:
    """Whether one thread can cut and blend as fast as the stores are read and written."""
    work = sum(math.prod(each.patch_shape) * each.dtype.itemsize for each in sources)
    work += sum(math.prod(each.head.patch_shape) * each.head.patch_dtype.itemsize for each in sinks)
    stored = sum(math.prod(each.shape) * each.dtype.itemsize for each in _stores(sources, sinks))
    return patches * work < _STORE_SLOWNESS * stored


def regions_for(
    grid: Grid, sources: Sequence[Source], sinks: Sequence[Sink], recipes: Sequence[Recipe], batch: int
) -> Regions:
    site, pixels = sinks[0].site, max(math.prod(dim.size for dim in grid.dims), 1)
    stored = bool(_stores(sources, sinks))
    on_gpu, held = site.device != HOST, False
    cost = _WINDOW_BYTES * math.prod(dim.windows for dim in grid.dims) / pixels
    for source in sources:
        cost += math.prod(source.channels) * source.dtype.itemsize * (not source.is_at_hand)
    chunks = [1] * len(grid.dims)
    for sink, recipe in zip(sinks, recipes, strict=True):
        in_place, head = is_in_place(sink, recipe), sink.head
        size = math.prod([*head.channels, *(dim.size for dim in head.dims)]) * recipe.dtype.itemsize / pixels
        if in_place:  # then small regions only serve the CPU's cache, in a further pass
            size *= not on_gpu and (recipe.divides or not recipe.method.overwrites)
        cost += size / _GPU_ROOM if on_gpu and stored and sink.finish else size
        held |= not in_place
        for axis, (dim, given) in enumerate(zip(head.dims, grid.dims, strict=True)):
            if sink.chunks[axis] > 1:
                chunks[axis] = max(chunks[axis], sink.chunks[axis] * given.stride // dim.stride)
    for store in _stores(sources, ()):
        own = dict(zip(grid.layout, store.chunks, strict=True))
        chunks = [max(chunk, own.get(letter, 1)) for chunk, letter in zip(chunks, grid.letters, strict=True)]
    for axis in (0, 1) if sources[0].slides and not stored else ():  # so that no batch is split
        rows = batch // math.prod(dim.windows for dim in grid.dims[axis + 1 :])
        chunks[axis] = max(rows * grid.dims[axis].stride, 1)

    most = _MOST_BYTES * (_GPU_ROOM if on_gpu and not stored else 1)
    travels = stored or any(each.image.device != site.device for each in sources)  # type: ignore[union-attr]
    wanted: float = most if on_gpu or stored else _CACHED_BYTES
    if travels or (held and not on_gpu):
        wanted = min(max(cost * pixels / _STAGES, _LEAST_BYTES * (_STAGES if travels else 1)), wanted)
    is_free = travels or any(sink.finish for sink in sinks)
    budget = Budget(cost, wanted, most if held or travels else wanted, not is_free, grid.chosen is not None)
    return regions.divided(grid, chunks, budget, any(sink.head.reduce for sink in sinks))
