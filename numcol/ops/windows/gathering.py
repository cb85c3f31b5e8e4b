"""The program of `reduce_windows_grad`: a chain of plans of windows, so that all their fast paths serve it.

1. For a minimum or maximum, find each window's winning tap. Where windows differ in their counts, find those.
2. Gather: each pixel sums its shares in the windows that reach it. The CPU may scatter winners instead.
3. Fold what was gathered for the padding back onto the pixels that it shows, with col2im.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.axes import LoopDim, coalesce, ordered_strides
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from numcol.core.indexmath import BORDERS, CONSTANT
from numcol.core.pad_modes import unified
from numcol.core.window import Shape, explicit_window
from numcol.jit.graph.nodes import INT32, UINT8, bits_dtype
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec
from numcol.ops.operation import Compiler, Placed, Typed
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Place, Program
from numcol.ops.windows import cells
from numcol.ops.windows.cells import Strip
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.plan import PLAIN, Axis, Strided, WindowsPlan, plain_axis
from numcol.ops.windows.reduce import ReduceWindows
from numcol.ops.windows.spread import COUNTS, WINNERS, Clipping, Presence, Reach, Scatter, Sharing, Spread
from numcol.ops.windows.statistic import TAP, VALUE, Slide, Statistic

_MOST_PIECES = 8  # each is a kernel to compile. Beyond, whole cells go to the workspace and are cropped
_LEAST_PIECED = 1 << 14  # pixels, under which that is done in any case
_LEAST_SCATTERED, _ENOUGH_CHANNELS = 16, 16  # windows over a pixel, where that many threads have work
_MOST_SCATTERED = 1 << 24  # pixels of a channel, which are a thread's least task
_MOST_DIVISIONS = 4  # for a pixel. Beyond, a pass of its own divides each window's gradient once


class _Array(NamedTuple):
    """A real array in the image's layout."""

    place: Place
    shape: Shape
    dtype: np.dtype
    strides: Shape
    alignment: int = 16

    @property
    def placed(self) -> Placed:
        return Placed(self.strides, self.alignment)

    def parts(self) -> list["_Array"]:
        """Of one that may be complex."""
        real, (slot, start) = dtypes.real_part(self.dtype), self.place
        return [
            self._replace(place=(slot, start + at), dtype=real, alignment=math.gcd(self.alignment, at))
            for at in range(0, self.dtype.itemsize, real.itemsize)
        ]


def _flipped(footprint: Footprint) -> Footprint:
    return Footprint(footprint.shape, footprint.packed and Footprint.pack(np.flip(footprint.mask)))


def tables(footprint: Footprint) -> list[np.ndarray]:
    """The parts of the constant: the footprint's runs, those of its mirror image, and its mask."""
    found = footprint.table, _flipped(footprint).table, footprint.mask if footprint.packed else None
    return [np.frombuffer(b"" if each is None else each.tobytes(), UINT8) for each in found]


def _accumulator(source: np.dtype, result: np.dtype, mean: bool, longest_chain: int) -> np.dtype:
    if dtypes.is_integer(source):
        return FLOAT64 if mean or dtypes.is_float(result) else UINT64 if source == UINT64 else INT64
    return FLOAT64 if FLOAT64 in (source, result) or longest_chain > dtypes.LONGEST_FLOAT32_SUM else FLOAT32


class Gathering:
    def __init__(
        self,
        forward: ReduceWindows,
        grad: np.dtype,
        result: np.dtype,
        compile: Compiler,
        placed: Sequence[Placed],
    ) -> None:
        self.forward, self.compile, self.chain = forward, compile, Chain()
        spec, (image,) = forward.spec, forward.inputs
        self.grad = _Array((IMAGE, 0), forward.shape, grad, *placed[0])
        self.image = _Array((WEIGHT, 0), image.shape, image.dtype, *placed[1])
        self.result = _Array((RESULT, 0), image.shape, result, *placed[2])
        self.order = sorted(  # innermost first
            range(len(image.shape)), key=lambda at: (image.shape[at] == 1, abs(self.result.strides[at]), -at)
        )
        self.spatial = [forward.layout.index(letter) for letter in forward.spatial]
        starts = itertools.accumulate([0, *map(len, tables(forward.footprint)[:-1])])
        self.runs, self.flipped_runs, self.mask = (
            (FIRST_OPERAND, start) if forward.footprint.packed else (IMAGE, 0) for start in starts
        )
        self.selects = spec.reduce in ("min", "max")
        self.skips = spec.skipna and not dtypes.is_integer(image.dtype)
        box = not self.selects and all(dim.stride == 1 for dim in forward.dims)
        self.gathers = [
            cells.cheapest(*each, box) for each in zip(forward.dims, forward.borders, strict=True)
        ]
        self.is_box = box and all(gather.is_box for gather in self.gathers)
        self.terms = [len(gather.whole.windows) for gather in self.gathers]
        self.accumulator = _accumulator(
            dtypes.real_part(grad), dtypes.real_part(result), spec.reduce == "mean", max(self.terms)
        )

    def program(self, has_taps: bool = False) -> Program:
        """If it `has_taps`, the second input holds the winning taps in place of the image."""
        sharing, second, present = Sharing(), None, None
        if has_taps:
            second = WINNERS, self.image._replace(shape=self.grad.shape, dtype=bits_dtype(self.image.dtype))
        elif self.selects:
            kind = np.min_scalar_type(math.prod(self.forward.kernel))  # its last value stands for no winner
            second = WINNERS, self._reduced(self.image, kind, output=TAP)
        else:
            sharing, present = self._sharing(), self._present() if self.skips else None
            is_irregular = present or (sharing.clipped and self.forward.footprint.packed)
            if is_irregular and (sharing.mean or sharing.least > 1):  # positions do not tell the counts
                second = COUNTS, self._counts(present or self._present())
                sharing = sharing._replace(clipped=())
        if second and self._scatters():
            self._scatter(second[1])
            return self.chain.program()
        for grad, result in itertools.zip_longest(self.grad.parts(), self.result.parts()):
            if grad is None:  # the imaginary part of a real gradient
                self._pointwise(result, result, Sharing(taps=0))
                continue
            self._spread(grad, result, sharing, second)
            if present:
                self._pointwise(result, result, Sharing(), (COUNTS, present))
        return self.chain.program()

    def _scatters(self) -> bool:
        """Whether a thread for each channel, which adds in the result itself, beats a gather."""
        forward, dtype, terms = self.forward, self.result.dtype, math.prod(self.terms)
        pixels = math.prod(indexmath.reach(dim.windows, *dim[1:4]) for dim in forward.dims)
        channels = math.prod(size for at, size in enumerate(self.result.shape) if at not in self.spatial)
        exact = dtype == self.grad.dtype and (
            dtype == FLOAT64 or (dtype == FLOAT32 and terms <= dtypes.LONGEST_FLOAT32_SUM)
        )
        borders = set(unified(forward.borders, forward.dims))
        return (
            self.selects and not self.compile.is_gpu and exact and borders == {CONSTANT}
            and self.result.strides[self.order[0]] == dtype.itemsize
            and terms >= _LEAST_SCATTERED * max(_ENOUGH_CHANNELS // channels, 1)
            and pixels <= min(_MOST_SCATTERED, math.prod(dim.windows * dim.kernel for dim in forward.dims))
        )  # fmt: skip

    def _scatter(self, taps: _Array) -> None:
        axes, outward = [], self.order[::-1]
        for at in outward:
            dim = self.forward.dims[spatial := self.spatial.index(at)] if at in self.spatial else None
            axes.append(
                Axis(*dim[:5], dim.windows, CONSTANT, spatial) if dim else plain_axis(self.result.shape[at])
            )
        grad, winners, result = (
            Strided(slot, tuple(each.strides[at] for at in outward), each.dtype)
            for slot, each in ((IMAGE, self.grad), (FIRST_OPERAND, taps), (RESULT, self.result))
        )
        plan = WindowsPlan(tuple(axes), (grad, winners), result, Scatter(self.forward.kernel), (), 1)
        self.chain.add(
            self.compile(ReduceWindows, plan), self.grad.place, (IMAGE, 0), self.result.place, taps.place
        )

    def _sharing(self) -> Sharing:
        forward, spec = self.forward, self.forward.spec
        mean, least = spec.reduce == "mean", max(spec.min_count, 1)
        clipped = tuple(
            Clipping(axis, *dim[1:4])
            for axis, (dim, inside) in enumerate(zip(forward.dims, forward.interior(), strict=True))
            if len(inside) < dim.windows and (mean or least > 1)
        )
        return Sharing(
            mean, least, forward.footprint.taps // math.prod(each.kernel for each in clipped), clipped
        )

    def _scratch(self, shape: Shape, dtype: np.dtype) -> _Array:
        """Its axes lie in the result's order."""
        place = self.chain.scratch(math.prod(shape) * dtype.itemsize)
        return _Array(place, shape, dtype, ordered_strides(shape, self.order[::-1], dtype.itemsize))

    def _resized(self, shape: Shape, sizes: Sequence[int]) -> Shape:
        """With those sizes along the spatial axes."""
        return tuple((dict(enumerate(shape)) | dict(zip(self.spatial, sizes, strict=True))).values())

    def _reduced(self, image: _Array, dtype: np.dtype, **changes: Any) -> _Array:
        operation = ReduceWindows(
            self.forward.spec._replace(**changes), [Typed(image.shape, image.dtype)], dtype
        )
        target = self._scratch(operation.shape, dtype)
        program = operation.program(self.compile, [image.placed, target.placed])
        self.chain.add(program, image.place, self.runs, target.place)
        return target

    def _present(self) -> _Array:
        """Without NaNs to skip, one channel stands for all."""
        sizes, parts = [dim.size for dim in self.forward.dims], self.image.parts()
        target = self._scratch(
            self.image.shape if self.skips else self._resized((1,) * len(self.order), sizes), UINT8
        )
        self._add(
            Presence(len(sizes), len(parts) * self.skips), parts, target, [*map(cells.each_pixel, sizes)]
        )
        return target

    def _counts(self, present: _Array) -> _Array:
        pad_value = int(self.forward.spec.pad_value is not None)
        return self._reduced(present, INT32, reduce="sum", pad_value=pad_value, skipna=False, min_count=0)

    def _spread(self, grad: _Array, result: _Array, sharing: Sharing, second: Any) -> None:
        differ = sharing.clipped or (second and not self.selects)
        if differ and (self.is_box or math.prod(self.terms) > _MOST_DIVISIONS):
            shares = self._scratch(grad.shape, self.accumulator)
            self._pointwise(grad, shares, sharing, second)
            grad, sharing, second = shares, Sharing(), None
        pieces = list(itertools.product(*(gather.strips for gather in self.gathers)))
        folds = any(gather.fold for gather in self.gathers)
        target = result
        if folds or len(pieces) > (1 if math.prod(result.shape) < _LEAST_PIECED else _MOST_PIECES):
            pieces = [tuple(gather.whole for gather in self.gathers)]
            shape = self._resized(result.shape, [strip.cells * strip.phases for strip in pieces[0]])
            target = self._scratch(shape, self.accumulator)
        footprint = self.forward.footprint if self.forward.footprint.packed and not self.selects else None
        for strips in pieces:
            if self.is_box and sharing.taps >= sharing.least:
                box = self._box_sum(grad.dtype, target.dtype, sharing.mean)
                self._add(box, [grad], target, strips, self.flipped_runs)
            else:
                self._gather(grad, target, sharing, second, strips, footprint)
        if folds:
            self._fold(target, result)
        elif target is not result:
            self._pointwise(target, result, Sharing())

    def _box_sum(self, source: np.dtype, result: np.dtype, mean: bool) -> Statistic:
        slides = tuple(Slide(1, gather.dim.dilation, CONSTANT, False) for gather in self.gathers)
        footprint, name = _flipped(self.forward.footprint), "mean" if mean else "sum"
        return Statistic(name, source, result, footprint, slides, False, 0, 0.5, 0, VALUE, True, parts=1)

    def _pointwise(self, source: _Array, target: _Array, sharing: Sharing, second: Any = None) -> None:
        """A gather in which each pixel has one window."""
        strips = [cells.each_pixel(target.shape[at]) for at in self.spatial]
        self._gather(source, target, sharing, second, strips)

    def _gather(
        self, source: _Array, target: _Array, sharing: Sharing, second: tuple[str, _Array] | None,
        strips: Sequence[Strip], footprint: Footprint | None = None,
    ) -> None:  # fmt: skip
        holds, sources = (second[0], [source, second[1]]) if second else (None, [source])
        reaches, numbers = [], itertools.count(len(strips))
        for strip in strips:
            # The pixels under a global sum all get the same, so their axes are plain, and can be merged.
            are_alike = strip.phases == 1 or (strip.is_covered and holds != WINNERS and not footprint)
            dim, count, phase = strip.dim, len(strip.windows), PLAIN if are_alike else next(numbers)
            step = strip.windows.step * dim.stride * (count > 1)
            reaches.append(Reach(dim.kernel, dim.dilation, strip.offset, step, count, phase))
        dims = *self.forward.dims, *(strip.dim for strip in strips)
        short = all(dim.before + dim.size + dim.after + dim.stride < 2**29 for dim in dims)
        terms = max(reach.windows for reach in reaches)
        accumulator = _accumulator(source.dtype, target.dtype, sharing.mean, terms)
        function = Spread(tuple(reaches), accumulator, target.dtype, sharing, holds, footprint, short)
        self._add(function, sources, target, strips, self.mask, [reach.phase for reach in reaches])

    def _axes(
        self, arrays: Sequence[_Array], strips: Sequence[Strip], phases: Sequence[int]
    ) -> list[tuple[Axis, tuple[int, ...]]]:
        """Innermost first, each with its step in every array. The last array is the target."""
        found: list[tuple[Axis, tuple[int, ...]]] = []
        for at in self.order:
            *read, written = (each.strides[at] * (each.shape[at] > 1) for each in arrays)
            if at not in self.spatial:
                found.append((plain_axis(arrays[-1].shape[at]), (*read, written)))
                continue
            dim, _, count, length, windows = strips[axis := self.spatial.index(at)]
            if length > 1:
                found.append((plain_axis(length)._replace(spatial=phases[axis]), (*[0] * len(read), written)))
            dilation = windows.step if len(windows) > 1 else 1
            cell = Axis(dim.windows, len(windows), 1, dilation, -windows.start, count, CONSTANT, axis)
            found.append((cell, (*read, written * length)))
        found.sort(key=lambda pair: pair[0].reach(pair[0].windows) == 1)  # or they would part the plain ones
        merged: list[tuple[Axis, tuple[int, ...]]] = []
        for is_plain, group in itertools.groupby(found, lambda pair: pair[0].spatial == PLAIN):
            run = list(group)
            loops = coalesce(LoopDim(axis.size, steps) for axis, steps in run)
            merged += [(plain_axis(extent), steps) for extent, steps in loops] if is_plain else run
        return merged

    def _add(
        self, function: Any, sources: Sequence[_Array], target: _Array, strips: Sequence[Strip],
        constant: Place = (IMAGE, 0), phases: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """Chains the plan that fills those strips of the target. `phases` numbers their axes of phases."""
        axes, columns = zip(*reversed(self._axes([*sources, target], strips, phases)), strict=True)
        *read, written = zip(*columns, strict=True)
        images = tuple(
            Strided(slot, steps, each.dtype, bytes(each.dtype.itemsize))
            for slot, steps, each in zip((IMAGE, FIRST_OPERAND), read, sources, strict=False)
        )
        start = sum(strip.start * target.strides[at] for at, strip in zip(self.spatial, strips, strict=True))
        numbers: list[int] = []
        for (first, size), dim, strip in zip(self.forward.frames, self.forward.dims, strips, strict=True):
            numbers += first + strip.windows.start * dim.stride, size
        alignment = min(each.alignment for each in (*sources, target))
        result = Strided(RESULT, written, target.dtype, None, start)
        program = self.compile(
            ReduceWindows, WindowsPlan(axes, images, result, function, (*numbers,), alignment)
        )
        self.chain.add(
            program, sources[0].place, constant, target.place, *(each.place for each in sources[1:])
        )

    def _fold(self, source: _Array, result: _Array) -> None:
        """One col2im for each pad mode."""
        layout, borders = self.forward.layout, self.forward.borders
        plain = [at for at in range(len(layout)) if at not in self.spatial]
        order = " ".join([*(layout[at] for at in plain), "*L *K"])
        sizes = [gather.dim.size for gather in self.gathers]
        pending = {border for border, gather in zip(borders, self.gathers, strict=True) if gather.fold}
        for mode, border in BORDERS.items():
            if border not in pending:
                continue
            pending.remove(border)
            dims = [
                gather.fold if gather.fold and own == border else cells.pointwise(size)
                for gather, own, size in zip(self.gathers, borders, sizes, strict=True)
            ]
            sizes = [dim.size for dim in dims]
            target = self._scratch(self._resized(result.shape, sizes), source.dtype) if pending else result
            steps = [source.strides[at] for at in self.spatial]
            shape, strides = zip(
                *((result.shape[at], source.strides[at]) for at in plain),
                *((dim.windows, step * dim.kernel) for dim, step in zip(dims, steps, strict=True)),
                *((dim.kernel, step) for dim, step in zip(dims, steps, strict=True)),
                strict=True,
            )
            spec = Col2imSpec(target.shape, "sum", Windows(*explicit_window(dims), layout, order, mode))
            col2im = Col2im(spec, [Typed(shape, source.dtype)], target.dtype)
            program = col2im.program(self.compile, [Placed(strides), target.placed])
            self.chain.add(program, source.place, source.place, target.place)
            source = target
