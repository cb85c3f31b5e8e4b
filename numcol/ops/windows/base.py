"""What the functions of windows share: their geometry, their plans and their halo."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.core.arguments import Number, value_of
from numcol.core.axes import LoopDim, coalesce
from numcol.core.layout import parse_layout, spatial_letters
from numcol.core.pad_modes import PadModes, borders_over
from numcol.core.window import (
    Pads,
    Shape,
    Steps,
    checked_window,
    explicit_window,
    window_dims,
    without_idle_steps,
)
from numcol.ops.halo import FromPixels, Halo
from numcol.ops.operation import Operation, Placed
from numcol.ops.program import FIRST_OPERAND, IMAGE, RESULT
from numcol.ops.stacking import Stacked, with_batch_axis
from numcol.ops.windows.plan import Axis, Strided, WindowsPlan, plain_axis

MOST_TAPS = 2**31 - 1  # kernels count them in 32 bits
PackedFootprint = tuple[Shape, str | None] | None  # its shape, and `Footprint.packed`


class Sliding(NamedTuple):
    kernel_size: Steps
    stride: Steps
    padding: Pads
    dilation: Steps
    layout: str | None
    pad_mode: PadModes


def pad_bytes(number: Number, dtype: np.dtype) -> bytes:
    return dtypes.scalar_bytes("pad_value", value_of(number), dtype)


class OfWindows(Operation):
    """Its result has one number for each window of each channel, in the image's layout."""

    instead = (
        'reduce_windows differentiates "sum", "mean", "min" and "max". For any other function of a window, '
        "apply your framework's own to the columns of im2col"
    )

    def lay_out(self, shape: Shape) -> Shape:
        """Sets `layout`, `dims`, `borders` and `kernel` from the image's shape, and returns the result's."""
        sliding: Sliding = self.spec.sliding
        window = checked_window(*sliding[:4])
        rank = len(window.kernel_size) if isinstance(window.kernel_size, tuple) else None
        self.layout = parse_layout(sliding.layout, shape, rank)
        self.spatial, sizes = spatial_letters(self.layout), dict(zip(self.layout, shape, strict=True))
        self.dims = tuple(
            map(without_idle_steps, window_dims(window, tuple(sizes[letter] for letter in self.spatial)))
        )
        self.borders = borders_over(sliding.pad_mode, self.dims, shape)
        self.kernel = tuple(dim.kernel for dim in self.dims)
        if np.prod(self.kernel, dtype=object) > MOST_TAPS:
            raise ValueError(f"kernel_size must give a window of under 2**31 taps; got {self.kernel}")
        sizes |= {letter: dim.windows for letter, dim in zip(self.spatial, self.dims, strict=True)}
        return tuple(sizes.values())

    def planned(
        self,
        placed: Sequence[Placed],
        pads: Sequence[bytes],
        function: Any,
        numbers: Sequence[int],
        part: int,
    ) -> WindowsPlan:
        """The first inputs are images, one for each of `pads`. Complex numbers become two real arrays."""
        arrays: list[Strided] = []
        for index, (given, (strides, _)) in enumerate(zip(self.inputs, placed, strict=False)):
            steps = tuple(step * (size > 1) for step, size in zip(strides, given.shape, strict=True))
            steps, real = (0,) * (len(self.shape) - len(steps)) + steps, dtypes.real_part(given.dtype)
            for start in range(0, given.dtype.itemsize, real.itemsize):
                pad = pads[index][start : start + real.itemsize] if index < len(pads) else None
                arrays.append(Strided(FIRST_OPERAND + index - 1 if index else IMAGE, steps, real, pad, start))
        real = dtypes.real_part(self.dtype)
        arrays.append(Strided(RESULT, placed[-1].strides, real, None, part * real.itemsize))

        found: list[tuple[Axis, tuple[int, ...]]] = []  # innermost first
        plain: list[LoopDim] = []
        sizes = self.inputs[0].shape
        for at in sorted(range(len(sizes)), key=lambda at: (sizes[at] == 1, abs(placed[0].strides[at]), -at)):
            steps = tuple(array.steps[at] for array in arrays)
            if self.layout[at] not in self.spatial:
                plain.append(LoopDim(sizes[at], steps))
                continue
            spatial = self.spatial.index(self.layout[at])
            dim = self.dims[spatial]
            found += [(plain_axis(extent), own) for extent, own in coalesce(plain)]
            found.append((Axis(*dim[:5], dim.windows, self.borders[spatial], spatial), steps))
            plain = []
        found += [(plain_axis(extent), own) for extent, own in coalesce(plain)]
        axes, columns = zip(*reversed(found), strict=True)
        *sources, result = (
            array._replace(steps=own) for array, own in zip(arrays, zip(*columns, strict=True), strict=True)
        )
        return WindowsPlan(
            axes, tuple(sources), result, function, tuple(numbers), min(each.alignment for each in placed)
        )

    def stacked(self, count: int, varying: Sequence[bool]) -> Stacked:
        """Along any axis that the window does not slide over."""
        layout, axis = with_batch_axis(self.layout)
        spec, images = self.spec._replace(sliding=self.spec.sliding._replace(layout=layout)), self.images
        return Stacked(spec, [axis] * images + self.operand_axes_for(axis, varying, images), axis)

    @property
    def images(self) -> int:
        """So many of the first inputs give windows. Any others are operands."""
        return 1

    def halo_with(self, spec: Any, pad: Any, **more: Any) -> Halo:
        """Blocks get their padding as pixels."""
        windowed = {
            letter: FromPixels(dim, border, pad)
            for letter, dim, border in zip(self.spatial, self.dims, self.borders, strict=True)
        }
        sliding = Sliding(*explicit_window(self.dims, padded=False), self.layout, self.spec.sliding.pad_mode)
        axes = [(letter,) for letter in self.layout]
        return Halo(axes, axes, windowed, spec._replace(sliding=sliding), **more)
