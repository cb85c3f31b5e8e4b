"""The program of `reduce_windows_grad`: a chain of plans of windows, so that all their fast paths serve it.

1. For a minimum or maximum, find each window's winning tap. Where windows differ in their counts, find those.
2. Gather: each pixel sums its shares in the windows that reach it.
3. Fold what was gathered for the padding back onto the pixels that it shows, with col2im.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.axes import LoopDim, coalesce, contiguous_strides
from numcol.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from numcol.core.indexmath import BORDERS, CONSTANT
from numcol.core.window import Shape, explicit_window
from numcol.jit.graph.nodes import INT32, UINT8
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec
from numcol.ops.operation import Compiler, Placed, Typed
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT, WEIGHT, Chain, Place, Program
from numcol.ops.windows import cells
from numcol.ops.windows.cells import Gather, Strip
from numcol.ops.windows.footprint import Footprint
from numcol.ops.windows.plan import PLAIN, Axis, Strided, WindowsPlan, plain_axis
from numcol.ops.windows.reduce import ReduceWindows
from numcol.ops.windows.spread import COUNTS, WINNERS, Clipping, Presence, Reach, Sharing, Spread
from numcol.ops.windows.statistic import TAP, VALUE, Slide, Statistic

_MOST_PIECES = 8  # each is a kernel to compile. Beyond, whole cells go to the workspace and are cropped
_LEAST_PIECED = 1 << 14  # pixels, under which that is done in any case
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

    def program(self) -> Program:
        sharing, second, present = Sharing(), None, None
        if self.selects:
            kind = np.min_scalar_type(math.prod(self.forward.kernel))  # its last value stands for no winner
            second = WINNERS, self._reduced(self.image, kind, output=TAP)
        else:
            sharing, present = self._sharing(), self._present() if self.skips else None
            if (sharing.mean or sharing.least > 1) and (
                present or (sharing.clipped and self.forward.footprint.packed)
            ):
                second, sharing = (
                    (COUNTS, self._counts(present or self._present())),
                    sharing._replace(clipped=()),
                )
        for grad, result in itertools.zip_longest(self.grad.parts(), self.result.parts()):
            if grad is None:  # the imaginary part of a real gradient
                self._pointwise(result, result, Sharing(taps=0))
                continue
            self._spread(grad, result, sharing, second)
            if present:
                self._pointwise(result, result, Sharing(), (COUNTS, present))
        return self.chain.program()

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
        outward = self.order[::-1]
        steps = dict(
            zip(outward, contiguous_strides([shape[at] for at in outward], dtype.itemsize), strict=True)
        )
        place = self.chain.scratch(math.prod(shape) * dtype.itemsize)
        return _Array(place, shape, dtype, tuple(steps[at] for at in range(len(shape))))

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
        gathers = [Gather(cells.pointwise(size), 1) for size in sizes]
        function = Presence(len(sizes), len(parts) * self.skips)
        self._add(function, parts, target, gathers, [gather.whole for gather in gathers])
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
        for strips in pieces:
            if self.is_box and sharing.taps >= sharing.least:
                box = self._box_sum(grad.dtype, target.dtype, sharing.mean)
                self._add(box, [grad], target, self.gathers, strips, self.flipped_runs)
            else:
                footprint = (
                    self.forward.footprint if self.forward.footprint.packed and not self.selects else None
                )
                self._gather(grad, target, sharing, second, self.gathers, strips, footprint)
        if folds:
            self._fold(target, result)
        elif target is not result:
            self._pointwise(target, result, Sharing())

    def _box_sum(self, source: np.dtype, result: np.dtype, mean: bool) -> Statistic:
        slides = tuple(Slide(1, gather.dim.dilation, CONSTANT, False) for gather in self.gathers)
        footprint, name = _flipped(self.forward.footprint), "mean" if mean else "sum"
        return Statistic(name, source, result, footprint, slides, False, 0, 0.5, 0, VALUE, True)

    def _pointwise(self, source: _Array, target: _Array, sharing: Sharing, second: Any = None) -> None:
        """A gather in which each pixel has one window."""
        gathers = [Gather(cells.pointwise(target.shape[at]), 1) for at in self.spatial]
        self._gather(source, target, sharing, second, gathers, [gather.whole for gather in gathers])

    def _gather(
        self, source: _Array, target: _Array, sharing: Sharing, second: tuple[str, _Array] | None,
        gathers: Sequence[Gather], strips: Sequence[Strip], footprint: Footprint | None = None,
    ) -> None:  # fmt: skip
        reaches, phases = [], itertools.count(len(strips))
        for (dim, *_), (start, _, count, windows) in zip(gathers, strips, strict=True):
            offset, step = start + dim.before - windows.start * dim.stride, windows.step * dim.stride
            phase = next(phases) if count > 1 else PLAIN
            reaches.append(
                Reach(dim.kernel, dim.dilation, offset, step * (len(windows) > 1), len(windows), phase)
            )
        dims = *self.forward.dims, *(gather.dim for gather in gathers)
        longest = max(
            dim.before + dim.size + dim.stride + indexmath.reach(dim.windows, *dim[1:4]) for dim in dims
        )
        holds, sources = (second[0], [source, second[1]]) if second else (None, [source])
        accumulator = _accumulator(
            source.dtype, target.dtype, sharing.mean, max(each.windows for each in reaches)
        )
        function = Spread(
            tuple(reaches), accumulator, target.dtype, sharing, holds, footprint, longest < 2**29
        )
        self._add(function, sources, target, gathers, strips, self.mask)

    def _add(
        self, function: Any, sources: Sequence[_Array], target: _Array, gathers: Sequence[Gather],
        strips: Sequence[Strip], constant: Place = (IMAGE, 0),
    ) -> None:  # fmt: skip
        """Chains the plan that fills those strips of the target."""
        found: list[tuple[Axis, tuple[int, ...]]] = []  # innermost first
        start, arrays = 0, (*sources, target)
        phased = [axis for axis, strip in enumerate(strips) if strip.phases > 1]
        for is_spatial, group in itertools.groupby(self.order, self.spatial.__contains__):
            steps = {at: tuple(each.strides[at] * (each.shape[at] > 1) for each in arrays) for at in group}
            if not is_spatial:
                merged = coalesce(LoopDim(target.shape[at], own) for at, own in steps.items())
                found += [(plain_axis(extent), own) for extent, own in merged]
                continue
            for at, (*own, step) in steps.items():
                first, count, phases, windows = strips[axis := self.spatial.index(at)]
                if phases > 1:
                    phase = plain_axis(phases)._replace(spatial=len(strips) + phased.index(axis))
                    found.append((phase, (*[0] * len(own), step)))
                size, dilation = gathers[axis].dim.windows, windows.step if len(windows) > 1 else 1
                cell = Axis(size, len(windows), 1, dilation, -windows.start, count, CONSTANT, axis)
                found.append((cell, (*own, step * gathers[axis].cell)))
                start += first * step
        axes, columns = zip(*reversed(found), strict=True)
        *read, written = zip(*columns, strict=True)
        images = tuple(
            Strided(slot, own, each.dtype, bytes(each.dtype.itemsize))
            for slot, own, each in zip((IMAGE, FIRST_OPERAND), read, sources, strict=False)
        )
        frames = zip(self.forward.frames, self.forward.dims, strips, strict=True)
        numbers = [
            n
            for (first, size), dim, strip in frames
            for n in (first + strip.windows.start * dim.stride, size)
        ]
        result, alignment = (
            Strided(RESULT, written, target.dtype, None, start),
            min(each.alignment for each in arrays),
        )
        plan = WindowsPlan(axes, images, result, function, tuple(numbers), alignment)
        others = (each.place for each in sources[1:])
        self.chain.add(self.compile(ReduceWindows, plan), sources[0].place, constant, target.place, *others)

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
