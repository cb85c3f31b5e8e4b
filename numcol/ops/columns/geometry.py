"""From a window, a layout and an order to the shape of the columns; from there, with strides, to a plan."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numcol.core import indexmath
from numcol.core.axes import contiguous_strides
from numcol.core.indexmath import ceil_div
from numcol.core.layout import PLAIN_LETTERS, Atom, parse_layout, parse_order, spatial_letters
from numcol.core.pad_modes import PadModes, borders_over, unified
from numcol.core.window import (
    MAX_LENGTH,
    Pads,
    Shape,
    Steps,
    WindowDim,
    WindowSpec,
    checked_window,
    window_dims,
    without_idle_steps,
)
from numcol.ops.columns.plan import Axis, Plan, plain_axes, plain_axis

# Up to this many channels inside a tap, each weight is repeated for them, so that runs of taps stay whole.
_MOST_REPEATS = 16


class Windows(NamedTuple):
    """The options that im2col and col2im share."""

    kernel_size: Steps
    stride: Steps
    padding: Pads
    dilation: Steps
    layout: str | None = None
    order: str | None = None
    pad_mode: PadModes = "constant"
    flip: bool = False


def _overlap(dim: WindowDim, border: int) -> int:
    taps = indexmath.most_taps(dim.kernel, dim.stride, dim.dilation)
    if border == indexmath.CONSTANT:
        return taps
    if border == indexmath.EDGE:
        reach = indexmath.reach(dim.windows, dim.kernel, dim.stride, dim.dilation)
        padding = max(dim.before, reach - dim.before - dim.size)
        windows = ceil_div(padding + 1, dim.stride)  # that reach an end pixel
        taps = max(taps, windows * min(dim.kernel, ceil_div(padding + 1, dim.dilation)) // 2)
    return max(taps, dim.windows * dim.kernel // dim.size)


class Geometry:
    """The shapes of an image and of its columns, and how their axes correspond."""

    def __init__(self, shape: Shape, windows: Windows) -> None:
        window, (layout, order, pad_mode, flip) = checked_window(*windows[:4]), windows[4:]
        rank = len(window.kernel_size) if isinstance(window.kernel_size, tuple) else None
        self.image_shape, self.flip = shape, flip
        self.layout = parse_layout(layout, shape, rank)
        self.order = parse_order(order, self.layout)
        sizes = dict(zip(self.layout, shape, strict=True))
        spatial = tuple(sizes[letter] for letter in spatial_letters(self.layout))
        self._lay_out(window, spatial, pad_mode)
        self.extents = {(letter, 0): sizes.get(letter, 1) for letter in PLAIN_LETTERS}
        for axis, dim in enumerate(self.dims):
            self.extents["K", axis], self.extents["L", axis] = dim.kernel, dim.windows
        self.kernel_shape = tuple(dim.kernel for dim in self.dims)
        self.cols_shape = tuple(math.prod(self.extents[atom] for atom in atoms) for atoms in self.order)
        if 0 in self.cols_shape and math.prod(filter(None, self.cols_shape)) > MAX_LENGTH // 16:
            raise ValueError(
                f"kernel_size and padding give columns of shape {self.cols_shape}, too large to index"
            )

    def _lay_out(self, window: WindowSpec, sizes: Shape, pad_mode: PadModes) -> None:
        self.dims = tuple(map(without_idle_steps, window_dims(window, sizes)))
        self.borders = unified(borders_over(pad_mode, self.dims, self.image_shape), self.dims)

    @property
    def image_atoms(self) -> list[Atom]:
        """For each axis of the image, the atom of the columns that runs along it."""
        spatial = spatial_letters(self.layout)
        return [("L", spatial.index(letter)) if letter in spatial else (letter, 0) for letter in self.layout]

    @property
    def split_order(self) -> str:
        """The same order, with no axes merged."""
        letters = (letter for atoms in self.order for letter, axis in atoms if axis == 0)
        return " ".join("*" * (letter in "KL") + letter for letter in letters)

    @property
    def overlap(self) -> int:
        """About how many taps the busiest pixel gets."""
        return math.prod(map(_overlap, self.dims, self.borders))

    def weight_repeats(self, parts: int) -> int:
        """How often each weight is stored in a row: once for every channel and part that follows a tap."""
        atoms = [atom for atoms in self.order for atom in atoms]
        inside = atoms[atoms.index(("K", len(self.dims) - 1)) + 1 :]
        if any(letter == "L" for letter, _ in inside):
            return 1
        count = parts * math.prod(self.extents[atom] for atom in inside)
        return count if 0 < count <= _MOST_REPEATS else 1

    def cols_steps(self, strides: Sequence[int]) -> dict[Atom, int]:
        steps: dict[Atom, int] = {}
        for atoms, stride in zip(self.order, strides, strict=True):
            steps.update(
                zip(atoms, contiguous_strides([self.extents[a] for a in atoms], stride), strict=True)
            )
        return steps

    def plan(
        self,
        image_strides: Sequence[int],
        cols_strides: Sequence[int],
        pixel_bytes: int,
        cols_bytes: int,
        weight_bytes: int = 0,
        parts: int = 1,
        *,
        letters: str = PLAIN_LETTERS,
    ) -> Plan:
        """`parts` is 2 for complex numbers, whose halves then form a plain axis after those of `letters`."""
        image, cols = dict(zip(self.layout, image_strides, strict=True)), self.cols_steps(cols_strides)

        repeats = self.weight_repeats(parts)
        weights: dict[Atom, int] = {}
        step = weight_bytes * parts if repeats > 1 else weight_bytes
        for atom in reversed(cols):
            if atom[0] == "K" or (repeats > 1 and ("K", len(self.dims) - 1) not in weights):
                weights[atom] = step
                step *= self.extents[atom]

        plain = [plain_axis(parts, pixel_bytes, cols_bytes, weight_bytes if repeats > 1 else 0)]
        for letter in letters:
            if letter in image:
                atom = letter, 0
                plain.append(plain_axis(self.extents[atom], image[letter], cols[atom], weights.get(atom, 0)))

        spatial, cols_start, weights_start = [], 0, 0
        for axis, (letter, dim) in enumerate(zip(spatial_letters(self.layout), self.dims, strict=True)):
            tap_step, weight_step = cols["K", axis], weights["K", axis]
            if self.flip:
                cols_start += (dim.kernel - 1) * tap_step
                weights_start += (dim.kernel - 1) * weight_step
                tap_step, weight_step = -tap_step, -weight_step
            counts = dim.size, dim.kernel, dim.stride, dim.dilation, dim.before, dim.windows
            steps = image[letter], tap_step, cols.get(("L", axis), 0), weight_step
            spatial.append(Axis(*counts, *steps, border=self.borders[axis]))
        return Plan(plain_axes(plain), tuple(spatial), pixel_bytes, cols_bytes, cols_start, weights_start)


MakeGeometry = Callable[[Shape, Windows], Geometry]


def geometry_of_cols(cols_shape: Shape, image_shape: Shape, windows: Windows, make: MakeGeometry) -> Geometry:
    """The image's geometry, which must yield these columns."""
    try:
        geometry = make(image_shape, windows)
    except ValueError as error:
        if _completed_shape(cols_shape, image_shape, windows, make) is None:
            raise
        problem = str(error)
    else:
        if geometry.cols_shape == cols_shape:
            return geometry
        problem = (
            f"cols must have shape {geometry.cols_shape} for image_shape {image_shape}; got {cols_shape}"
        )
    whole = _completed_shape(cols_shape, image_shape, windows, make)
    if whole is not None:
        problem += (
            ". image_shape is the image's whole shape, not its spatial sizes alone as in PyTorch's fold: "
            f"pass {whole}"
        )
    raise ValueError(problem)


def _completed_shape(cols_shape: Shape, sizes: Shape, windows: Windows, make: MakeGeometry) -> Shape | None:
    """The image shape that was meant, if `sizes` holds only the spatial sizes of a batch with channels."""
    letters = windows.layout or "NC" + "abcdef"[: len(sizes)]
    spatial = spatial_letters(letters)
    if len(spatial) != len(sizes) or len(sizes) == len(letters) or not cols_shape:
        return None
    known = dict(zip(spatial, sizes, strict=True), N=cols_shape[0], G=1)

    def cols_shape_for(channels: int) -> Shape:
        known["C"] = channels
        return make(tuple(map(known.__getitem__, letters)), windows).cols_shape

    with contextlib.suppress(ValueError, ZeroDivisionError):
        if cols_shape_for(math.prod(cols_shape) // math.prod(cols_shape_for(1))) == cols_shape:
            return tuple(map(known.__getitem__, letters))
    return None
