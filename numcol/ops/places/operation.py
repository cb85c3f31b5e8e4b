"""im2col and col2im at chosen places, declared. Their checks and derivatives are those of sliding windows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.ops.columns.operation import Col2im, Col2imSpec, Columns, Im2col, Im2colSpec
from numcol.ops.columns.plan import Im2colPlan, copy_plan, plain_axis
from numcol.ops.halo import Halo
from numcol.ops.operation import Compiler, Operation, Placed
from numcol.ops.places.geometry import PlacesGeometry
from numcol.ops.places.plan import (
    CHANNELS_OF_A_THREAD,
    Col2imAtPlan,
    Im2colAtPlan,
    Loops,
    SortPlan,
    sort_plan,
)
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Place, Program

# By whether it is a GPU, where a warp tests each piece that a tile does on the CPU: the least elements in a
# cell, and the most dilation, as `sort_plan` takes them.
_CELLS = {True: (32, 32), False: (1024, 256)}
# Columns that keep each tap's windows together would be read an element to a cache line. So from a size
# that outgrows the nearer caches, they are transposed first.
_LEAST_TRANSPOSED_BYTES = {True: 8 << 20, False: 1 << 20}


class _AtPlaces(Columns):
    has_places = True
    geometry: Any

    @property
    def _geometry_type(self) -> Any:
        return functools.partial(PlacesGeometry, at=self.inputs[1])

    def halo(self) -> Halo:
        raise TypeError(
            f"with at, {self.arrays[0]} must be in memory; got a Dask array: call its compute() first, "
            "or that of a slice that holds the windows, and shift the places to match"
        )


class Im2colAt(_AtPlaces, Im2col):
    name, Spec, arrays = "im2col_at", Im2colSpec, ("image", "at")

    def plan(self, placed: Sequence[Placed]) -> Any:
        size, alignment = self.dtype.itemsize, min(placed[0].alignment, placed[2].alignment)
        return Im2colAtPlan(self.geometry.loops(placed, size, size), self.pad, alignment)

    @staticmethod
    def algorithm(plan: Any) -> Any:
        from numcol.ops.places import algorithm

        return algorithm.im2col(plan)


class SortPlaces(Operation):
    """The first step of `Col2imAt`. It has no spec, since only that calls it."""

    name = "sort_places"

    @staticmethod
    def algorithm(plan: SortPlan) -> Any:
        from numcol.ops.places import sorting

        return sorting.sort(plan)


def _transposed(loops: Loops, alignment: int) -> tuple[Loops, Im2colPlan]:
    """The loops for a copy of the columns in which each window lies as in the image, and that copy's plan."""
    axes, places, size = loops.axes[::-1], loops.places, loops.cols_bytes
    shape = places.images, *(axis.kernel for axis in axes)
    source = places.image_cols_step, *(axis.tap_step for axis in axes)
    image_step, window_step, *steps = contiguous_strides((shape[0], places.length, *shape[1:]), size)
    # The windows are its spatial axis: planners expect the size of that to change from call to call.
    windows = plain_axis(places.length, places.window_step, window_step)
    copy = copy_plan(shape, source, (image_step, *steps), size)._replace(spatial=(windows,))
    copied = loops._replace(
        axes=tuple(axis._replace(tap_step=step) for axis, step in zip(axes, steps, strict=True))[::-1],
        places=places._replace(image_cols_step=image_step, window_step=window_step),
        cols_start=0,
    )
    return copied, Im2colPlan(copy, bytes(size), alignment)


class Col2imAt(_AtPlaces, Col2im):
    name, Spec, arrays = "col2im_at", Col2imSpec, ("cols", "at")

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        loops, chain = self.geometry.loops(placed[::-1], *self._element_sizes), Chain()
        halves = self._halves()
        size, inner = loops.windows * loops.taps * loops.cols_bytes, loops.axes[0]
        transposes = loops.is_tap_major and size >= _LEAST_TRANSPOSED_BYTES[compile.is_gpu]
        if transposes:
            start, offsets = loops.cols_start, (source for _, _, source, _ in halves)
            loops, copy = _transposed(loops, math.gcd(placed[0].alignment, start, *offsets))
            copied, copier = chain.scratch(size), compile(Im2col, copy)

        elements, most_dilation = _CELLS[compile.is_gpu]
        channels = 1 if inner.spatial else ceil_div(inner.size, CHANNELS_OF_A_THREAD)
        sort = sort_plan(loops, self.weighted, elements // channels, most_dilation)
        records, weights = chain.scratch(sort.size), [(FIRST_OPERAND, 0)] * self.weighted
        chain.add(compile(SortPlaces, sort), (WEIGHT, 0), (WEIGHT, 0), records)
        for reduction, fill, source, target in halves:
            cols: Place = IMAGE, source
            if transposes:
                chain.add(copier, (IMAGE, source + start), (WEIGHT, 0), cols := copied)
            step = compile(Col2imAt, Col2imAtPlan(sort, reduction, fill))
            chain.add(step, cols, records, (RESULT, target), *weights)
        return chain.program()

    @staticmethod
    def algorithm(plan: Any) -> Any:
        from numcol.ops.places import algorithm

        return algorithm.col2im(plan)


Im2colAt.opposite, Col2imAt.opposite = Col2imAt, Im2colAt
