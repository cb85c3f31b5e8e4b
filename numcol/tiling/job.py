"""One call of `map_patches`: batch after batch, from the image through the user's function to the canvas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes
from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.core.layout import spatial_letters
from numcol.core.window import WindowDim
from numcol.cpu.backend import BACKEND as CPU
from numcol.cpu.columns import budget
from numcol.ops.columns import weights as tapers
from numcol.ops.columns.geometry import Geometry, Windows
from numcol.runtime import arrays, dispatch, transfer
from numcol.runtime import selector as backends
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import cutting, direct, views
from numcol.tiling import progress as bars
from numcol.tiling.canvas import Canvas
from numcol.tiling.cutting import Box
from numcol.tiling.outcome import outcome, read_result

# Of a batch, unless the user says: one that the CPU's cache holds, or that keeps a GPU busy.
_HOST_BYTES, _GPU_BYTES = 8 << 20, 64 << 20


def _as_windows(batch: Array, letters: str, counts: tuple[int, ...]) -> Array:
    """From (B, *patch), whose axes but the first `letters` names, to (N, G, C, *windows, *taps)."""
    steps = contiguous_strides(counts, batch.strides[0])
    patch = views.in_order(batch, "N" + letters, "GC" + spatial_letters(letters))
    shape = counts[0], *patch.shape[:2], *counts[1:], *patch.shape[2:]
    return views.restrided(batch, shape, (steps[0], *patch.strides[:2], *steps[1:], *patch.strides[2:]))


def _from_first_window(result: Array, dims: Sequence[WindowDim]) -> tuple[Array, tuple[WindowDim, ...]]:
    """Clears the pixels before the first window that is cut, and returns the rest with their windows."""
    rest = []
    for axis, dim in enumerate(map(cutting.on_image, dims), cutting.PLAIN):
        if dim.before < 0:
            views.clear(views.cut(result, axis, 0, -dim.before))
            result = views.cut(result, axis, -dim.before, dim.size)
            dim = dim._replace(size=result.shape[axis], before=0)
        rest.append(dim)
    return result, tuple(rest)


class Job:
    def __init__(
        self,
        func: Callable[[Any], Any],
        image: Array,
        geometry: Geometry,
        batch_size: int | None,
        backend: Any,
    ) -> None:
        self.func, self.given, self.geometry, self.backend = func, image, geometry, backend
        self.on_cpu = backends.select(backend, image) is CPU and image.device == HOST
        self.letters, self.spatial = geometry.layout.replace("N", ""), spatial_letters(geometry.layout)
        self.image = views.in_order(views.whole(image), geometry.layout, "NGC" + self.spatial)
        sizes = dict(zip(geometry.layout, image.shape, strict=True))
        sizes |= dict(zip(self.spatial, geometry.kernel_shape, strict=True))
        self.patch_shape = tuple(sizes[letter] for letter in self.letters)
        self.dims = tuple(map(cutting.on_image, geometry.dims))
        self.counts = self.image.shape[0], *(dim.windows for dim in self.dims)
        room = _HOST_BYTES if image.device == HOST else _GPU_BYTES
        patch_bytes = math.prod(self.patch_shape) * image.dtype.itemsize
        self.extents = cutting.box_extents(self.counts, batch_size or max(1, room // max(patch_bytes, 1)))
        self.batches = math.prod(map(ceil_div, self.counts, self.extents))

    def _mapped(self, box: Box) -> tuple[tuple[int, ...], Array]:
        """The shape of a box's batch, and what the function makes of it. Each batch is a new array."""
        shape, dtype = (math.prod(box.counts), *self.patch_shape), dtypes.native(self.given.dtype)
        arrays.check_room("a batch", shape, dtype, self.given)
        batch = arrays.allocate(shape, dtype, self.given)
        image, patches = self.image, _as_windows(views.whole(batch), self.letters, box.counts)
        image = views.retyped(image, batch.dtype)  # in the other byte order, they move first and swap after
        if 0 in self.counts:
            views.clear(patches)
        else:
            with budget.repeated(self.batches):
                cutting.cut_out(image, self.dims, self.geometry.borders, box, patches, self.backend)
        if not self.given.dtype.isnative:
            batch.owner.byteswap(inplace=True)
        result = read_result(self.func(batch.library.export(batch)))
        return batch.shape, result if result.device == batch.device else transfer.copied(result, batch.device)

    def _tapers(self, weights: Any, shape: tuple[int, ...]) -> Any:
        if weights is None:
            return [np.ones(size) for size in shape]
        if isinstance(weights, str):
            return [tapers.taper(weights, (size,), dtypes.FLOAT64) for size in shape]
        return tapers.checked_weights(
            transfer.to_numpy(arrays.read(weights, "weights")), shape, dtypes.FLOAT64
        )

    def run(
        self, weights: Any, dtype: np.dtype | None, target: Array | None, done: Callable[[int], Any]
    ) -> Array:
        """Returns the target, which it makes if there is none. `done` is told of each batch's patches."""
        boxes, geometry = cutting.boxes(self.counts, self.extents), self.geometry
        # Where no patch touches the image, one of zeros tells the result's shape. An empty batch has none.
        box = next(boxes, None) or Box(range(min(self.counts[0], 1)), (range(1),) * len(self.dims))
        given, first = self._mapped(box)
        layout, shape, dims = outcome(geometry.layout, self.given.shape, geometry.dims, given, first.shape)
        patch_shape, patch_dtype = first.shape[1:], first.dtype
        if dtype is None:
            dtype = (
                self.given.library.default_dtype(patch_dtype)
                if target is None
                else dtypes.native(target.dtype)
            )
        if dtypes.is_complex(patch_dtype) and not dtypes.is_complex(dtype):
            raise TypeError(f"dtype, or out's, must be complex for func's {patch_dtype}; got {dtype}")
        shares = self._tapers(weights, tuple(dim.kernel for dim in dims))
        if target is None:
            arrays.check_room("the result", shape, dtype, self.given)
            target = arrays.allocate(shape, dtype, self.given)
        else:
            arrays.check_out(shape, dtype, self.given, target)
        result = views.in_order(views.whole(target), layout, "NGC" + self.spatial)
        if 0 in shape or 0 in self.counts:
            views.clear(result)
            return target
        if 0 not in self.given.shape and target.overlaps(self.given):
            image, self.image = self.image, views.scratch(self.image.shape, self.image.dtype, self.image)
            views.copy(image, self.image)

        result, dims = _from_first_window(result, dims)
        canvas: Canvas | direct.DirectCanvas
        if self.on_cpu and isinstance(shares, list) and direct.suits(result, dims, patch_dtype):
            canvas = direct.DirectCanvas(result, dims, shares, self.extents)
        else:
            canvas = Canvas(
                result,
                dims,
                self.extents,
                shares,
                patch_dtype,
                layout[-1] == "C",
                self.backend,
                self.on_cpu,
            )
        letters, mapped = layout.replace("N", ""), first
        del first
        while True:
            with budget.repeated(self.batches):
                canvas.add(box, _as_windows(views.whole(mapped), letters, box.counts))
            done(given[0])
            del mapped  # so that the next batch reuses its memory, which is in the cache
            if (following := next(boxes, None)) is None:
                canvas.finish()
                return target
            box, (given, mapped) = following, self._mapped(following)
            if (mapped.shape, mapped.dtype) != ((given[0], *patch_shape), patch_dtype):
                raise ValueError(
                    f"func was given a batch of shape {given} and returned {mapped.dtype} of shape "
                    f"{mapped.shape}; after its first batch it must return {patch_dtype} of shape "
                    f"{(given[0], *patch_shape)}"
                )


def map_patches(
    func: Callable[[Any], Any], image: Any, windows: Windows, weights: Any, batch_size: int | None,
    dtype: np.dtype | None, out: Any, progress: bool | None, backend: Any,
) -> Any:  # fmt: skip
    source, target = arrays.view(image, "image"), None if out is None else arrays.view(out, "out")
    dtypes.check_movable("image", source.dtype)
    if target is not None:
        dtypes.check_summable("out", dtypes.native(target.dtype))
    job = Job(func, source, Geometry(source.shape, windows), batch_size, backend)
    with bars.bar(math.prod(job.counts), progress) as bar:
        return dispatch.deliver(job.run(weights, dtype, target, bar.update), out)
