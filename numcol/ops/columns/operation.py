"""im2col and col2im, declared. Each is the other's adjoint."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import Number, as_number, value_of
from numcol.core.dtypes import Reduction
from numcol.core.errors import check_choice
from numcol.core.indexmath import CONSTANT
from numcol.core.pad_modes import PadModes
from numcol.core.window import Shape, explicit_window
from numcol.jit import arithmetic
from numcol.ops.columns import weights as tapers
from numcol.ops.columns.geometry import Geometry, MakeGeometry, Windows, geometry_of_cols
from numcol.ops.columns.plan import Col2imPlan, Im2colPlan
from numcol.ops.halo import FromPixels, FromWindows, Halo, Region
from numcol.ops.operation import Compiler, Namespace, Operation, Placed
from numcol.ops.program import IMAGE, RESULT, WEIGHT, Chain, Program
from numcol.ops.stacking import NEW_AXIS, Stacked, stacked_shape, with_batch_axis


class Im2colSpec(NamedTuple):
    pad_value: Number
    windows: Windows


class Col2imSpec(NamedTuple):
    image_shape: Shape
    reduce: str
    windows: Windows
    taper: str | None = None  # weights that are given by name; any others are an input
    fill_value: Number = 0
    accumulate: bool = False


def element(name: str, number: Number, dtype: np.dtype) -> bytes:
    return bytes(dtype.itemsize) if number == 0 else dtypes.scalar_bytes(name, value_of(number), dtype)


def _explicit(geometry: Geometry, windows: Windows) -> Windows:
    return Windows(
        *explicit_window(geometry.dims), geometry.layout, windows.order, windows.pad_mode, bool(windows.flip)
    )


def _for_blocks(geometry: Geometry, pad_mode: PadModes) -> Windows:
    window = explicit_window(geometry.dims, padded=False)
    return Windows(*window, geometry.layout, geometry.split_order, pad_mode, geometry.flip)


class Columns(Operation):
    """With `at`, the places follow the first input, and go along into every derivative."""

    linear = True
    opposite: ClassVar[type["Columns"]]  # its adjoint
    geometry: Geometry

    @property
    def _geometry_type(self) -> MakeGeometry:
        return Geometry

    @classmethod
    def _backward(cls, xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any]) -> list[Any]:
        return [xp.apply(cls.opposite, spec, grad, *inputs[1:]), *[None] * cls.has_places]

    @classmethod
    def tangent(cls, xp: Namespace, spec: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return xp.apply(cls, cls.linear_part(spec, 0), tangents[0], *inputs[1:])

    def _stacked(self, varying: Sequence[bool]) -> tuple[Windows, int, int, list[int | None]] | None:
        """As a larger batch: the options, and the axes of the image, the columns and the other inputs."""
        geometry, order = self.geometry, self.spec.windows.order
        layout, image_axis = with_batch_axis(geometry.layout, "N")
        outermost = [atoms[0][0] for atoms in geometry.order]
        if any(varying[len(self.arrays) :]) or ("N" in (order or "") and "N" not in outermost):
            return None
        others: list[int | None] = [None] * (len(varying) - 1)
        if self.has_places and len(self.inputs[1].shape) == 3:
            others[0] = 0
        elif self.has_places and varying[1]:
            if geometry.extents["N", 0] != 1 or len(self.inputs[1].shape) != 2:
                return None
            others[0] = NEW_AXIS
        cols_axis = outermost.index("N") if "N" in outermost else NEW_AXIS
        if order and cols_axis == NEW_AXIS:
            order = "N " + order
        return self.spec.windows._replace(layout=layout, order=order), image_axis, cols_axis, others


class Im2col(Columns):
    name, Spec = "im2col", Im2colSpec
    arrays: ClassVar[tuple[str, ...]] = ("image",)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        image = self.inputs[0]
        dtypes.check_movable("image", image.dtype)
        pad = element("pad_value", self.spec.pad_value, image.dtype)
        self.geometry = self._geometry_type(image.shape, self.spec.windows)
        self.pad = pad if CONSTANT in self.geometry.borders else bytes(len(pad))
        return self.geometry.cols_shape, image.dtype

    def plan(self, placed: Sequence[Placed]) -> Im2colPlan:
        (image, cols), size = placed, self.dtype.itemsize
        loops = self.geometry.plan(image.strides, cols.strides, size, size)
        return Im2colPlan(loops, self.pad, min(image.alignment, cols.alignment))

    @staticmethod
    def algorithm(plan: Im2colPlan) -> Any:
        from numcol.ops.columns import algorithm

        return algorithm.im2col(plan)

    @classmethod
    def adjoint(
        cls, xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        return cls._backward(xp, Col2imSpec(tuple(inputs[0].shape), "sum", spec.windows), grad, inputs)

    def halo(self) -> Halo:
        geometry, pad_value = self.geometry, np.frombuffer(self.pad, self.dtype)[0]
        windowed = {
            ("L", at): FromPixels(dim, geometry.borders[at], pad_value)
            for at, dim in enumerate(geometry.dims)
        }
        spec = Im2colSpec(0, _for_blocks(geometry, "constant"))
        return Halo(
            [(atom,) for atom in geometry.image_atoms], geometry.order, windowed, spec, geometry.extents
        )

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        geometry, windows = self.geometry, self.spec.windows
        pad_value = as_number("pad_value", np.frombuffer(self.pad, self.dtype).item())
        image = xp.padded_for(inputs[0], windows.padding, geometry.layout, geometry.dims)
        return xp.apply(type(self), Im2colSpec(pad_value, _explicit(geometry, windows)), image, *inputs[1:])

    @classmethod
    def linear_part(cls, spec: Any, index: int) -> Any:
        return spec._replace(pad_value=0)

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked | None:
        if not (found := self._stacked(varying)):
            return None
        windows, image_axis, cols_axis, others = found
        return Stacked(self.spec._replace(windows=windows), [image_axis, *others], cols_axis)


class Col2im(Columns):
    name, Spec, on_host = "col2im", Col2imSpec, "weights"
    arrays: ClassVar[tuple[str, ...]] = ("cols",)

    def shape_rule(self, dtype: np.dtype | None) -> tuple[Shape, np.dtype]:
        cols, reduce = self.inputs[0], check_choice("reduce", self.spec.reduce, dtypes.REDUCTIONS)
        self.weighted = len(self.inputs) > len(self.arrays) or self.spec.taper is not None
        self.accumulates = self.spec.accumulate
        result = dtypes.default_result(cols.dtype, reduce, self.weighted) if dtype is None else dtype
        for index in 0, *range(len(self.arrays), len(self.inputs)):
            dtypes.check_summable(self.input_name(index), self.inputs[index].dtype)
        dtypes.check_summable("the result (dtype or out)", result)
        if dtypes.is_complex(cols.dtype) and not dtypes.is_complex(result):
            raise TypeError(f"dtype, or out's, must be complex for {cols.dtype} cols; got {result}")
        if reduce in ("max", "min"):
            if dtypes.is_complex(cols.dtype):
                raise TypeError(
                    f"reduce={reduce!r} needs real cols, since complex numbers have no order; "
                    f"got {cols.dtype}"
                )
            if self.weighted:
                raise ValueError(f'weights apply to reduce="sum" and "mean"; got reduce={reduce!r}')
        self.geometry = geometry_of_cols(
            cols.shape, self.spec.image_shape, self.spec.windows, self._geometry_type
        )
        self.fill = element("fill_value", self.spec.fill_value, result)
        # Kernels know only real numbers. The halves of complex ones go in one pass if they are treated alike.
        real, imaginary = self.fill[: len(self.fill) // 2], self.fill[len(self.fill) // 2 :]
        self.parts = 2 if dtypes.is_complex(cols.dtype) and real == imaginary else 1
        return self.spec.image_shape, result

    @functools.cached_property
    def reduction(self) -> Reduction:
        source, result = dtypes.real_part(self.inputs[0].dtype), dtypes.real_part(self.dtype)
        reduction = Reduction(source, result, self.spec.reduce, self.weighted, self.accumulates)
        return reduction.with_overlap(self.geometry.overlap)

    def constant(self, given: np.ndarray | None) -> np.ndarray | None:
        if not self.weighted:
            return None
        shape, dtype = self.geometry.kernel_shape, self.reduction.accumulator
        weights = (
            tapers.taper(self.spec.taper, shape, dtype)
            if given is None
            else tapers.checked_weights(given, shape, dtype)
        )
        repeats = self.geometry.weight_repeats(self.parts)
        return weights.repeat(repeats) if repeats > 1 else weights

    @property
    def _element_sizes(self) -> tuple[int, int, int, int]:
        """The bytes of a pixel, an entry and a weight, and then the parts: as `Geometry.plan` takes them."""
        reduction = self.reduction
        weight_bytes = reduction.accumulator.itemsize if reduction.weighted else 0
        return reduction.result.itemsize, reduction.source.itemsize, weight_bytes, self.parts

    def _halves(self) -> list[tuple[Reduction, bytes, int, int]]:
        """For each pass over real numbers: its reduction, its fill value, and its offsets in both arrays."""
        reduction, (pixel_bytes, cols_bytes, *_) = self.reduction, self._element_sizes
        real = reduction, self.fill[:pixel_bytes], 0, 0
        if self.parts == 2 or not dtypes.is_complex(self.dtype):
            return [real]
        is_complex = dtypes.is_complex(self.inputs[0].dtype)
        imaginary = reduction._replace(imaginary=not is_complex)
        return [real, (imaginary, self.fill[pixel_bytes:], cols_bytes * is_complex, pixel_bytes)]

    def plan(self, placed: Sequence[Placed]) -> Col2imPlan:
        cols, image = placed
        loops = self.geometry.plan(image.strides, cols.strides, *self._element_sizes)
        fill = self.fill[: loops.pixel_bytes]
        return Col2imPlan(loops, self.reduction, fill, min(cols.alignment, image.alignment))

    def program(self, compile: Compiler, placed: Sequence[Placed]) -> Program:
        plan, halves, chain = self.plan(placed), self._halves(), Chain()
        if len(halves) == 1:
            return compile(Col2im, plan)
        alignment = min(plan.alignment, plan.loops.pixel_bytes, plan.loops.cols_bytes)
        for reduction, fill, source, target in halves:
            half = compile(Col2im, Col2imPlan(plan.loops, reduction, fill, alignment))
            chain.add(half, (IMAGE, source), (WEIGHT, 0), (RESULT, target))
        return chain.program()

    @staticmethod
    def algorithm(plan: Col2imPlan) -> Any:
        from numcol.ops.columns import algorithm

        return algorithm.col2im(plan)

    @classmethod
    def adjoint(
        cls, xp: Namespace, spec: Any, grad: Any, inputs: Sequence[Any], needed: Sequence[bool]
    ) -> Any:
        if spec.reduce != "sum":
            raise ValueError(
                f"numcol::{cls.name} differentiates only a sum: call numcol.col2im for {spec.reduce!r}"
            )
        return cls._backward(xp, Im2colSpec(0, spec.windows), grad, inputs)

    def halo(self) -> Halo:
        geometry = self.geometry
        windowed = {("L", at): FromWindows(dim, geometry.borders[at]) for at, dim in enumerate(geometry.dims)}
        spec = self.spec._replace(windows=_for_blocks(geometry, self.spec.windows.pad_mode))
        return Halo(
            geometry.order, [(atom,) for atom in geometry.image_atoms], windowed, spec, geometry.extents
        )

    @staticmethod
    def block_spec(spec: Any, shape: Shape, regions: Mapping[Any, Region]) -> Any:
        padding = tuple(region.padding for region in regions.values())
        return spec._replace(image_shape=shape, windows=spec.windows._replace(padding=padding))

    def differentiable(self, xp: Namespace, *inputs: Any) -> Any:
        """Every reduction is a weighted sum: the taps that tie for a maximum share its gradient evenly."""
        (cols, *places), weights = inputs[: len(self.arrays)], inputs[len(self.arrays) :]
        given, reduce = self.inputs[0].dtype, self.spec.reduce
        windows = _explicit(self.geometry, self.spec.windows)

        def reduced(entries: Any, how: str = "sum") -> Any:
            return xp.apply(type(self), Col2imSpec(self.shape, how, windows), entries, *places)

        if reduce == "sum" and not self.weighted and self.dtype == given:
            return reduced(cols)
        working = arithmetic.working(arithmetic.promote(given, self.dtype))
        cols = xp.astype(cols, working)
        shares = self._shares(xp, cols, dtypes.real_part(working), *weights)
        if reduce in ("max", "min"):
            exact = reduced(xp.stop_gradient(cols), reduce)
            ties = cols == xp.apply(self.opposite, Im2colSpec(0, windows), exact, *places)
            # These zeros carry the derivatives, and leave the value as it is, even an infinite one.
            carriers = xp.where(ties, xp.where(xp.isinf(cols), 0, xp.stop_gradient(cols)) - cols, 0)
            tied = reduced(xp.astype(ties, working))
            total = exact - reduced(carriers) / xp.where(tied == 0, 1, tied)
        elif weights:  # a tap of weight zero does not count, whatever it holds
            total = reduced(xp.where((shares == 0) & ~xp.isfinite(cols), 0, cols) * shares)
        else:
            total = reduced(cols * shares if self.weighted else cols)
        if reduce != "sum":
            counts = reduced(shares)
            if reduce == "mean":
                total = total / xp.where(counts == 0, 1, counts)
            total = xp.where(counts == 0, np.frombuffer(self.fill, self.dtype).item(), total)
        return xp.astype(total, self.dtype)

    def _shares(self, xp: Namespace, cols: Any, dtype: np.dtype, weights: Any = None) -> Any:
        """The weight of each entry of the columns."""
        geometry = self.geometry
        if not self.weighted:
            return xp.broadcast_to(xp.placed(np.ones((), dtype), dtype, cols), cols.shape)
        if weights is None:
            weights = tapers.taper(self.spec.taper, geometry.kernel_shape, dtype)
        atoms = [atom for merged in geometry.order for atom in merged]
        taps = xp.placed(weights, dtype, cols).reshape(
            [geometry.extents[a] if a[0] == "K" else 1 for a in atoms]
        )
        return xp.broadcast_to(taps, [geometry.extents[atom] for atom in atoms]).reshape(geometry.cols_shape)

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked | None:
        if not (found := self._stacked(varying)):
            return None
        windows, image_axis, cols_axis, others = found
        spec = self.spec._replace(image_shape=stacked_shape(self.shape, image_axis, count), windows=windows)
        return Stacked(spec, [cols_axis, *others], image_axis)


Im2col.opposite, Col2im.opposite = Col2im, Im2col
