"""From a window, a layout and an order to the shape of the columns; from there, with strides, to a plan."""

import math
from collections.abc import Sequence

from numcol import indexmath
from numcol.errors import check_choice
from numcol.indexmath import ceil_div
from numcol.layout import PLAIN_LETTERS, Atom, parse_layout, parse_order, spatial_letters
from numcol.plan import Axis, Plan, coalesce, contiguous_strides, plain_axis
from numcol.window import MAX_LENGTH, Slide, Window, slides

# Up to this many channels inside a tap, each weight is repeated for them, so that runs of taps stay whole.
_MOST_REPEATS = 16
_LONG_STEP = 2**31


def tamed(slide: Slide) -> Slide:
    """Shortens a huge step that is never taken, and refuses steps whose arithmetic would overflow."""
    if slide.windows == 1 and slide.stride >= _LONG_STEP:
        slide = slide._replace(stride=1)
    if slide.kernel == 1 and slide.dilation >= _LONG_STEP:
        slide = slide._replace(dilation=1)
    steps = indexmath.lattice(slide.stride, slide.dilation)
    if steps.period * max(steps.inverse, slide.dilation) > MAX_LENGTH:
        raise ValueError(f"stride {slide.stride} with dilation {slide.dilation} is too large to index")
    return slide


def _overlap(slide: Slide, border: int) -> int:
    taps = ceil_div(slide.kernel, indexmath.lattice(slide.stride, slide.dilation).period)
    if border == indexmath.CONSTANT:
        return taps
    if border == indexmath.EDGE:
        reach = indexmath.reach(slide.windows, slide.kernel, slide.stride, slide.dilation)
        padding = max(slide.before, reach - slide.before - slide.size)
        windows = ceil_div(padding + 1, slide.stride)  # that reach an end pixel
        taps = max(taps, windows * min(slide.kernel, ceil_div(padding + 1, slide.dilation)) // 2)
    return max(taps, slide.windows * slide.kernel // slide.size)


class Geometry:
    """The shapes of an image and of its columns, and how their axes correspond."""

    def __init__(
        self,
        shape: tuple[int, ...],
        window: Window,
        layout: str | None,
        order: str | None,
        pad_mode: str,
        flip: bool,
    ) -> None:
        rank = len(window.kernel_size) if isinstance(window.kernel_size, tuple) else None
        self.image_shape, self.flip = shape, flip
        self.border = indexmath.BORDERS[check_choice("pad_mode", pad_mode, indexmath.BORDERS)]
        self.layout = parse_layout(layout, shape, rank)
        self.order = parse_order(order, self.layout)
        sizes = dict(zip(self.layout, shape, strict=True))
        spatial = tuple(sizes[letter] for letter in spatial_letters(self.layout))
        self.slides = tuple(map(tamed, slides(window, spatial)))
        if self.border != indexmath.CONSTANT and 0 in spatial:
            raise ValueError(
                f"pad_mode {pad_mode!r} cannot extend an empty axis; the image's shape is {shape}"
            )
        self.extents = {(letter, 0): sizes.get(letter, 1) for letter in PLAIN_LETTERS}
        for axis, slide in enumerate(self.slides):
            self.extents["K", axis], self.extents["L", axis] = slide.kernel, slide.windows
        self.kernel_shape = tuple(slide.kernel for slide in self.slides)
        self.cols_shape = tuple(math.prod(self.extents[atom] for atom in atoms) for atoms in self.order)
        if 0 in self.cols_shape and math.prod(filter(None, self.cols_shape)) > MAX_LENGTH // 16:
            raise ValueError(
                f"kernel_size and padding give columns of shape {self.cols_shape}, too large to index"
            )

    @property
    def overlap(self) -> int:
        """About how many taps the busiest pixel gets."""
        return math.prod(_overlap(slide, self.border) for slide in self.slides)

    def weight_repeats(self, parts: int) -> int:
        """How often each weight is stored in a row: once for every channel and part that follows a tap."""
        atoms = [atom for atoms in self.order for atom in atoms]
        inside = atoms[atoms.index(("K", len(self.slides) - 1)) + 1 :]
        if any(letter == "L" for letter, _ in inside):
            return 1
        count = parts * math.prod(self.extents[atom] for atom in inside)
        return count if 0 < count <= _MOST_REPEATS else 1

    def plan(
        self,
        image_strides: Sequence[int],
        cols_strides: Sequence[int],
        pixel_bytes: int,
        cols_bytes: int,
        weight_bytes: int = 0,
        parts: int = 1,
    ) -> Plan:
        """`parts` is 2 for complex numbers, whose halves then form a last plain axis."""
        image = dict(zip(self.layout, image_strides, strict=True))
        cols: dict[Atom, int] = {}
        for atoms, stride in zip(self.order, cols_strides, strict=True):
            cols.update(zip(atoms, contiguous_strides([self.extents[a] for a in atoms], stride), strict=True))

        repeats = self.weight_repeats(parts)
        weights: dict[Atom, int] = {}
        step = weight_bytes * parts if repeats > 1 else weight_bytes
        for atom in reversed(cols):
            if atom[0] == "K" or (repeats > 1 and ("K", len(self.slides) - 1) not in weights):
                weights[atom] = step
                step *= self.extents[atom]

        plain = [plain_axis(parts, pixel_bytes, cols_bytes, weight_bytes if repeats > 1 else 0)]
        for letter in PLAIN_LETTERS:
            if letter in image:
                atom = letter, 0
                plain.append(plain_axis(self.extents[atom], image[letter], cols[atom], weights.get(atom, 0)))

        spatial, cols_start, weights_start = [], 0, 0
        for axis, (letter, slide) in enumerate(zip(spatial_letters(self.layout), self.slides, strict=True)):
            tap_step, weight_step = cols["K", axis], weights["K", axis]
            if self.flip:
                cols_start += (slide.kernel - 1) * tap_step
                weights_start += (slide.kernel - 1) * weight_step
                tap_step, weight_step = -tap_step, -weight_step
            course = slide.size, slide.kernel, slide.stride, slide.dilation, slide.before, slide.windows
            spatial.append(Axis(*course, image[letter], tap_step, cols["L", axis], weight_step))
        return Plan(
            coalesce(plain), tuple(spatial), self.border, pixel_bytes, cols_bytes, cols_start, weights_start
        )
