"""The shapes of an image, of its places and of its columns; from there, with strides, to a plan's loops."""

from collections.abc import Sequence

from numcol.core import indexmath
from numcol.core.indexmath import CONSTANT
from numcol.core.layout import PLAIN_LETTERS
from numcol.core.pad_modes import PadModes, borders_over
from numcol.core.window import MAX_LENGTH, Shape, WindowDim, WindowSpec, per_axis
from numcol.jit.tables import flatten
from numcol.ops.columns import plan as sliding
from numcol.ops.columns.geometry import Geometry, Windows
from numcol.ops.operation import Placed, Typed
from numcol.ops.places.plan import Axis, Loops, Places


def _axis(axis: sliding.Axis, place_offset: int) -> Axis:
    period = indexmath.border_period(max(axis.size, 1), axis.border)
    return Axis(
        axis.size, axis.kernel, axis.dilation, indexmath.span(axis.kernel, axis.dilation), axis.border,
        axis.pixel_step, axis.tap_step, axis.tap_weight_step, True, place_offset, 2**64 % period,
    )  # fmt: skip


def _plain_axis(axis: sliding.Axis) -> Axis:
    size = axis.size
    return Axis(size, size, 1, size, CONSTANT, axis.pixel_step, axis.window_step, axis.window_weight_step)


class PlacesGeometry(Geometry):
    """All the windows count as those of the first spatial axis."""

    def __init__(self, shape: Shape, windows: Windows, at: Typed) -> None:
        self._at = at
        super().__init__(shape, windows)

    def _lay_out(self, window: WindowSpec, sizes: Shape, pad_mode: PadModes) -> None:
        if set(flatten(window.stride)) != {1}:
            raise ValueError(
                f"at says where the windows are, so it takes no stride; got stride={window.stride}"
            )
        if isinstance(window.padding, str) or any(flatten(window.padding)):
            raise ValueError(
                f"at takes no padding, since a place may lie outside the image: subtract it from the places; "
                f"got padding={window.padding!r}"
            )
        rank, dims = len(sizes), []
        counts = self._count(rank), *[1] * (rank - 1)
        kernels, dilations = (
            per_axis(name, getattr(window, name), rank) for name in ("kernel_size", "dilation")
        )
        for size, kernel, dilation, count in zip(sizes, kernels, dilations, counts, strict=True):
            if indexmath.span(kernel, dilation) > MAX_LENGTH or (type(size) is int and size > MAX_LENGTH):
                raise ValueError(
                    f"a window and an axis must have at most 2**60 pixels; got kernel_size {kernel} with "
                    f"dilation {dilation}, and size {size}"
                )
            dims.append(WindowDim(size, kernel, 1, dilation if kernel > 1 else 1, 0, 0, count))
        self.dims = tuple(dims)
        self.borders = borders_over(pad_mode, dims, self.image_shape)
        self.order = tuple(atoms for atoms in self.order if atoms[0][0] != "L" or atoms[0][1] == 0)

    def _count(self, rank: int) -> int:
        shape, dtype, _ = self._at
        if len(shape) == 1 and shape[0] == 0:  # an empty list, which has no dtype either
            return 0
        if dtype.kind not in "iu" or dtype.type.__module__ != "numpy":
            raise TypeError(f"at must hold integers of at most 64 bits; got dtype {dtype}")
        batch = self.image_shape[self.layout.index("N")] if "N" in self.layout else 1
        if len(shape) not in (2, 3) or shape[-1] != rank or (len(shape) == 3 and shape[0] != batch):
            own = f", or ({batch}, L, {rank}) for places of each image's own" * ("N" in self.layout)
            raise ValueError(f"at must have shape (L, {rank}) for layout {self.layout!r}{own}; got {shape}")
        return shape[-2]

    @property
    def overlap(self) -> int:
        """Any number of places may coincide."""
        return MAX_LENGTH

    def loops(self, placed: Sequence[Placed], *sizes: int) -> Loops:
        """For the image, the places and the columns. `sizes` are the last arguments of `plan`."""
        (image, at, cols), dtype = placed, self._at.dtype
        list_step, place_step, axis_step = (0, 0, *at.strides)[-3:]
        own = len(at.strides) == 3 and "N" in self.layout
        plan = self.plan(image.strides, cols.strides, *sizes, letters="GC" if own else PLAIN_LETTERS)
        axes = [_axis(axis, index * axis_step) for index, axis in enumerate(plan.spatial)]
        axes = [*map(_plain_axis, plan.plain), *axes][::-1]
        axes.sort(key=lambda axis: (axis.size == 1, abs(axis.pixel_step)))
        steps = (
            (self.cols_steps(cols.strides)["N", 0], image.strides[self.layout.index("N")]) if own else (0, 0)
        )
        places = Places(
            self.extents["N", 0] if own else 1, self.dims[0].windows, dtype.itemsize, dtype.kind == "i",
            list_step, place_step, plan.spatial[0].window_step, *steps,
        )  # fmt: skip
        return Loops(
            tuple(axes), places, plan.pixel_bytes, plan.cols_bytes, plan.cols_start, plan.weights_start
        )
