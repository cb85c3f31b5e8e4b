"""Takes one head's finished regions through `finish` to the result, in memory or in a store."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import as_number
from numcol.core.window import Shape
from numcol.ops.columns.operation import element
from numcol.runtime import arrays, dispatch, transfer
from numcol.runtime.arrays import HOST, Array
from numcol.tiling import kernels, views
from numcol.tiling.background import Background
from numcol.tiling.grid import Box
from numcol.tiling.heads import Head, read_result
from numcol.tiling.site import Site
from numcol.tiling.stored import Store

_HOST_BEHIND, _GPU_BEHIND = 1, 3  # regions that may wait to be written


class Wishes(NamedTuple):
    """The user's options for one head."""

    name: str  # of `out`
    out: Array | Store | None
    dtype: np.dtype | None
    fill_value: Any
    finish: Callable[[Any], Any] | None
    is_sparse: bool  # whether `where` may leave most of it out


def _check_complex(given: np.dtype, dtype: np.dtype, source: str) -> None:
    if dtypes.is_complex(given) and not dtypes.is_complex(dtype):
        raise TypeError(f"dtype, or out's, must be complex for {source}'s {given}; got {dtype}")


def _part(array: Array, key: tuple[slice, ...]) -> Array:
    for axis, each in enumerate(key):
        array = views.cut(array, axis, each.start, each.stop)
    return array


class Sink:
    def __init__(self, head: Head, wishes: Wishes, home: Array, site: Site, background: Background) -> None:
        """A new result is of the kind of `home`, and on its device."""
        self.head, self.home, self.site, self.background = head, home, site, background
        self.name, self.target, wanted, fill_value, self.finish, self.is_sparse = wishes
        self.is_zero = False  # whether the result is zero wherever no patch serves
        self.is_new, given = self.target is None, head.patch_dtype
        self.wanted = dtypes.native(self.target.dtype) if wanted is None and self.target else wanted
        # The dtype of a region, before `finish`. A mean of integers keeps its fraction for a float result.
        keeps_fraction = (
            dtypes.is_integer(given) and self.wanted is not None and not dtypes.is_integer(self.wanted)
        )
        if self.wanted is not None and (not self.finish or keeps_fraction):
            self.dtype = self.wanted
        else:
            self.dtype = (site.like if self.finish else home).library.default_dtype(given)
        _check_complex(given, self.dtype, "func")
        self.fill = kernels.Filler(
            site, element("fill_value", as_number("fill_value", fill_value), self.dtype), self.dtype
        )
        self.finished: tuple[Shape, np.dtype] | None = None  # the whole of what `finish` makes
        self.blanks: dict[Shape, Array] = {}
        self.direct: Array | None = None  # the result in standard order, if kernels write the regions there
        if not self.finish:
            target = self._prepared(head.shape, self.dtype)
            if isinstance(target, Array) and site.reaches(target) and (head.reduce or self.is_new):
                self.direct = head.standard(target)
        elif self.target and not self._is_like_the_image(self.target.shape):
            raise ValueError(
                f"{self.name} must have shape {head.shape}, but for what finish makes of the channels; "
                f"got {self.target.shape}"
            )
        self.chunks = [1] * len(head.dims)
        if isinstance(self.target, Store):
            chunks = dict(
                zip(head.layout_of(len(self.target.shape)) or "", self.target.written_chunks, strict=True)
            )
            self.chunks = [chunks.get(letter, 1) for letter in head.letters]

    def _whole_shape(self, shape: Shape) -> Shape:
        """Of a result that has the channels of that shape."""
        return self.head.shape_of(tuple(range(dim.size) for dim in self.head.dims), shape)

    def _is_like_the_image(self, shape: Shape) -> bool:
        return self.head.layout_of(len(shape)) is not None and self._whole_shape(shape) == shape

    def _prepared(self, shape: Shape, dtype: np.dtype) -> Array | Store:
        if self.target is None:
            arrays.check_room("the result", shape, dtype, self.home)
            zeros = self.home.library.zeros(shape, dtype, self.home) if self.is_sparse else None
            self.target, self.is_zero = zeros or arrays.allocate(shape, dtype, self.home), zeros is not None
        elif isinstance(self.target, Store):
            self.target.check_receives(shape, dtype)
        else:
            arrays.check_out(shape, dtype, self.target, self.target)
        return self.target

    @contextlib.contextmanager
    def region(self, box: Box) -> Iterator[Array]:
        """Yields memory for a box of the result, in standard order, and then stores it."""
        if self.direct:
            yield views.boxed(self.direct, box)
            return
        region = self._empty(box)
        yield self.head.standard(region)
        self._store(box, self._finished(box, region) if self.finish else region)

    def blank(self, box: Box) -> None:
        """Stores a box that no patch serves. `finish` gets one of each shape."""
        shape, target = self.head.shape_of(box, self.head.shape), self.target
        if self.finish:
            if shape not in self.blanks:
                self.fill(region := self._empty(box))
                self.blanks[shape] = self._finished(box, region)
            self._store(box, self.blanks[shape])
        elif self.is_zero and not any(self.fill.element):
            pass
        elif isinstance(target, Array) and self.site.reaches(target):
            self.fill(_part(views.whole(target), self.head.key(box, target.shape)))
        else:
            self._store(
                box, views.of_numpy(np.broadcast_to(np.frombuffer(self.fill.element, self.dtype)[0], shape))
            )

    def _empty(self, box: Box) -> Array:
        empty = self.site.for_user if self.finish else self.site.empty
        return empty(self.head.shape_of(box, self.head.shape), self.dtype)

    def _finished(self, box: Box, region: Array) -> Array:
        """It is a copy, since the function may use its result's memory again."""
        finish: Any = self.finish
        made = read_result(finish(self.site.handed(region)), "finish's result")
        problem = f"finish was given shape {region.shape} and returned {made.dtype} of shape {made.shape}"
        if self.head.layout_of(len(made.shape)) is None or self.head.shape_of(box, made.shape) != made.shape:
            raise ValueError(f"{problem}: it may change or drop only the channel axis")
        if self.finished is None:
            self.finished = self._whole_shape(made.shape), made.dtype
            self.wanted = self.home.library.default_dtype(made.dtype) if self.wanted is None else self.wanted
            _check_complex(made.dtype, self.wanted, "finish")
            self._prepared(self.finished[0], self.wanted)
        if self.finished != (self._whole_shape(made.shape), made.dtype):
            shape, dtype = self.finished
            raise ValueError(
                f"{problem}: like its first, each region must be part of {dtype} of shape {shape}"
            )
        rounded = self.site.empty(made.shape, np.dtype(self.wanted))
        kernels.settle(self.site, self.site.taken(made), rounded)
        return rounded

    def _store(self, box: Box, region: Array) -> None:
        target: Any = self.target
        key = self.head.key(box, target.shape)
        if isinstance(target, Store) or target.device == HOST != self.site.device:
            event = None if region.device == HOST else self.site.mark()
            self.background.write(
                functools.partial(self._write, key, region, event), _GPU_BEHIND if event else _HOST_BEHIND
            )
        elif self.site.reaches(target):
            kernels.settle(self.site, region, _part(views.whole(target), key))
        else:
            self.site.copy(region, _part(views.whole(target), key))

    def _write(self, key: tuple[slice, ...], region: Array, event: Any) -> None:
        """On the writer's thread."""
        target: Any = self.target
        values = region.numpy()
        if event:
            values = (
                _part(target, key).numpy()
                if isinstance(target, Array)
                else np.empty(region.shape, region.dtype)
            )
            self.background.ferry(values, region.address, region.device, event, up=False)
        elif isinstance(target, Array):
            transfer.copy(region, _part(target, key))
        if isinstance(target, Store):
            target.write(key, values)

    def result(self, out: Any) -> Any:
        """Once all is written. Without a pixel, `finish` has yet to tell the shape."""
        if self.finish and self.finished is None:
            box = tuple(range(min(dim.size, 1)) for dim in self.head.dims)
            self.fill(region := self._empty(box))
            self._finished(box, region)
        return dispatch.deliver(self.target, out) if isinstance(self.target, Array) else out
