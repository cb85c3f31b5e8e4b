"""From layouts, groups and a window to a convolution's shapes, views and passes."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from numcol.core import indexmath
from numcol.core.indexmath import ceil_div, span
from numcol.core.layout import parse_layout, spatial_letters
from numcol.core.pad_modes import borders_over, unified
from numcol.core.window import (
    MAX_RANK,
    Shape,
    WindowDim,
    WindowSpec,
    checked_window,
    integer,
    per_axis,
    window_dims,
    without_idle_steps,
)
from numcol.ops.conv.plan import Pass, PassDim
from numcol.ops.conv.spec import Options

_SAMPLED_PHASES = 64
_VOLUMES = "DHW", "TDHW", "ATDHW", "ABTDHW"  # layouts of three or more axes, all spatial


def _layout(layout: str | None, image: Shape, weight: Shape) -> str:
    if layout is not None:
        return parse_layout(layout, image, None)
    if len(image) != len(weight) or not 1 <= len(image) <= MAX_RANK + 2:
        raise ValueError(
            f"without a layout, image and weight must have the same number of axes, 1 to {MAX_RANK + 2}; got "
            f'shapes {image} and {weight}. For one filter on each channel of a picture, pass layout="HWC", '
            'weight_layout="HW"'
        )
    return parse_layout(None, image, len(image) if len(image) <= 2 else len(image) - 2)


def _weight_layout(given: str | None, layout: str, image: Shape, weight: Shape) -> str:
    spatial = spatial_letters(layout)
    if {"O", "I"} & set(spatial):
        raise ValueError(f"layout cannot use O or I, which name the weight's axes; got {layout!r}")
    letters = given
    if letters is None:
        letters = spatial if "C" not in layout else f"O{spatial}I" if layout[-1] == "C" else f"OI{spatial}"
        if "G" in layout and ("C" in layout or len(weight) > len(spatial)):
            letters = "G" + letters
    elif sorted(re.sub("[OIG]", "", letters)) != sorted(spatial) or len(set(letters)) < len(letters):
        raise ValueError(
            f"weight_layout must name each spatial axis ({spatial}) of layout {layout!r} once, and any of "
            f"O, I and G; got {letters!r}"
        )
    if len(letters) != len(weight):
        hint = f'. For one filter on each channel, pass weight_layout="{spatial}"'
        raise ValueError(
            f"weight_layout {letters!r} names {len(letters)} axes, but the weight's shape is {weight} (the "
            f"image's is {image}, in layout {layout!r}){hint if len(weight) == len(spatial) else ''}"
        )
    return letters


class ConvGeometry:
    """The shapes of a forward convolution's three arrays.

    With `output_padding`, `known` is the shape of its result, as a transposed convolution is given it.
    """

    def __init__(self, known: Shape, weight: Shape, options: Options, output_padding: Any = None) -> None:
        self.weight_shape, self.flip = weight, options.flip
        self.layout = _layout(options.layout, known, weight)
        self.weight_layout = _weight_layout(options.weight_layout, self.layout, known, weight)
        self.spatial = spatial_letters(self.layout)
        sizes, groups = dict(zip(self.layout, known, strict=True)), integer("groups", options.groups, 1)
        try:
            self._count_channels(sizes, groups, output_padding is not None)
        except ValueError as error:
            if options.layout or options.weight_layout or not 3 <= len(known) <= len(_VOLUMES) + 2:
                raise
            axes, layout = len(known), _VOLUMES[len(known) - 3]
            raise ValueError(f'{error}. If all {axes} axes are spatial, pass layout="{layout}"') from None

        kernel = tuple(weight[self.weight_layout.index(letter)] for letter in self.spatial)
        if 0 in kernel:
            raise ValueError(f"weight must have a tap along each spatial axis; got shape {weight}")
        window = checked_window(kernel, options.stride, options.padding, options.dilation)
        pixels = tuple(sizes[letter] for letter in self.spatial)
        if output_padding is None:
            self.dims = tuple(map(without_idle_steps, window_dims(window, pixels)))
        else:
            self.dims = tuple(map(without_idle_steps, _transposed_dims(window, pixels, output_padding)))
        pixels = tuple(dim.size for dim in self.dims)
        self.borders = unified(borders_over(options.pad_mode, self.dims, known), self.dims)
        self.short_dims = tuple(map(shortened, self.dims, self.borders))
        self.batch = sizes.get("N", 1)
        self.image_shape = self.shape_of(self.channels, pixels)
        self.result_shape = self.shape_of(self.filters, [dim.windows for dim in self.dims])

    def _count_channels(self, sizes: dict[str, int], groups: int, transposed: bool) -> None:
        """Sets the number of groups, and the channels and filters of each."""
        weight = dict(zip(self.weight_layout, self.weight_shape, strict=True))
        shapes = (
            f"got an image of shape {tuple(sizes.values())} in layout {self.layout!r}, and a weight of shape "
            f"{self.weight_shape} in layout {self.weight_layout!r}"
        )
        self.shared = self.weight_layout == "".join(filter(self.spatial.__contains__, self.weight_layout))
        named = [axes["G"] for axes in (sizes, weight) if "G" in axes]
        if self.shared and "G" not in sizes:
            named = [sizes.get("C", 1)]
        if named and (named[0] != named[-1] or groups not in (1, named[0])):
            raise ValueError(f"groups={groups} and the G axes must agree; {shapes}")
        self.groups = groups = named[0] if named else groups
        given, self.channels, self.filters = sizes.get("C", 1), weight.get("I", 1), weight.get("O", 1)
        if "G" not in weight and not self.shared:
            if self.filters % groups if groups else self.filters:
                raise ValueError(f"the {self.filters} filters must divide into {groups} groups; {shapes}")
            self.filters //= max(groups, 1)
        needed, made = (self.filters, self.channels) if transposed else (self.channels, self.filters)
        merged = 1 if "G" in sizes else groups
        if given != needed * merged:
            raise ValueError(
                f"the image must have {needed * merged} channels for this weight in {groups} groups; {shapes}"
            )
        if "C" not in sizes and made * merged != 1:
            raise ValueError(f"layout needs a C axis for the result's {made * merged} channels; {shapes}")

    def shape_of(self, channels: int, spatial: Sequence[int]) -> Shape:
        """Of an array in the image's layout, with so many channels in each group."""
        sizes = dict(zip(self.spatial, spatial, strict=True), N=self.batch, G=self.groups)
        sizes["C"] = channels if "G" in self.layout else channels * self.groups
        return tuple(sizes[letter] for letter in self.layout)

    def image_axes(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        """An array in the image's layout, as (batch, groups, channels, *pixels)."""
        axes = dict(zip(self.layout, zip(shape, strides, strict=True), strict=True))
        return _canonical(self._split(axes, "C"), "NGC" + self.spatial)

    def weight_axes(self, strides: Shape) -> tuple[Shape, Shape]:
        """The weight, as (groups, filters, channels, *taps)."""
        axes = dict(zip(self.weight_layout, zip(self.weight_shape, strides, strict=True), strict=True))
        return _canonical(
            axes | {"G": (self.groups, 0)} if self.shared else self._split(axes, "O"), "GOI" + self.spatial
        )

    def _split(self, axes: dict[str, tuple[int, int]], letter: str) -> dict[str, tuple[int, int]]:
        if "G" in axes:
            return axes
        size, stride = axes.get(letter, (1, 0))
        size //= max(self.groups, 1)
        return axes | {"G": (self.groups, size * stride), letter: (size, stride)}

    def forward_pass(self) -> Pass:
        return tuple(
            self._flipped(PassDim(dim.kernel, dim.stride, dim.dilation, dim.before, dim.windows), dim)
            for dim in self.short_dims
        )

    def transposed_passes(self, unpadded: bool) -> tuple[Pass, ...]:
        """Pixels a stride apart see the same taps, so each such phase is a convolution at stride 1.
        Where `unpadded`, the padding counts among the pixels."""
        axes = [padded_out(dim) if unpadded else dim for dim in self.short_dims]
        phases = [[self._flipped(pass_dim, dim) for pass_dim in _phases(dim)] for dim in axes]
        passes = tuple(itertools.product(*phases))
        if all(
            sum(c.windows for c in pass_dims) == s.size for pass_dims, s in zip(phases, axes, strict=True)
        ):
            return passes
        return tuple(PassDim(0, 1, 1, 0, dim.size) for dim in axes), *passes

    def spaced_pass(self) -> Pass:
        """The transpose as one pass, over an image whose pixels lie a stride apart."""
        passes = []
        for dim in self.short_dims:
            before, last = (dim.kernel - 1) * dim.dilation - dim.before, dim.kernel - 1
            spaced = PassDim(dim.kernel, 1, dim.dilation, before, dim.size, last, -1, spacing=dim.stride)
            passes.append(self._flipped(spaced, dim))
        return tuple(passes)

    def count_phases(self) -> tuple[int, int]:
        """About how many `transposed_passes` there are, and how many differ in more than their starts."""
        counts, forms = [], []
        for dim in self.short_dims:
            counts.append(min(dim.kernel, dim.stride // math.gcd(dim.stride, dim.dilation)))
            forms.append(len({pass_dim[:5] for pass_dim in itertools.islice(_phases(dim), _SAMPLED_PHASES)}))
        return math.prod(counts), math.prod(forms)

    def _flipped(self, pass_dim: PassDim, dim: WindowDim) -> PassDim:
        if not self.flip:
            return pass_dim
        return pass_dim._replace(
            first_tap=dim.kernel - 1 - pass_dim.first_tap, tap_stride=-pass_dim.tap_stride
        )


def _canonical(axes: dict[str, tuple[int, int]], letters: str) -> tuple[Shape, Shape]:
    found = [axes.get(letter, (1, 0)) for letter in letters]
    return tuple(size for size, _ in found), tuple(stride if size > 1 else 0 for size, stride in found)


def shortened(dim: WindowDim, border: int) -> WindowDim:
    """With less padding where that is far wider than the image. Its taps show the same pixels."""
    size, kernel, stride, dilation, before, after, windows = dim
    if max(before, after) <= 2 * size:
        return dim
    if border > indexmath.EDGE:
        period = indexmath.border_period(size, border)
        stride, dilation, before = (stride - 1) % period + 1, (dilation - 1) % period + 1, before % period
    elif dilation > size + (run := indexmath.span(windows, stride)):
        # At most one tap meets the image: it stays where it is, and the others move closer.
        tap = min(max(ceil_div(before - run + 1, dilation), 0), kernel - 1)
        start, dilation = min(max(tap * dilation - before, -run), size), size + run
        before = tap * dilation - start
    else:
        return dim
    after = max(indexmath.reach(windows, kernel, stride, dilation) - before - size, 0)
    return WindowDim(size, kernel, stride, dilation, before, after, windows)


def padded_out(dim: WindowDim) -> WindowDim:
    """The same dimension, over an image that already has its padding."""
    return dim._replace(size=dim.before + dim.size + dim.after, before=0, after=0)


def _phases(dim: WindowDim) -> Iterator[PassDim]:
    """One for each of the first pixels that some tap reaches. Its taps run backwards, as its windows do."""
    steps = indexmath.lattice(dim.stride, dim.dilation)
    for tap in range(min(dim.kernel, steps.period)):
        count = ceil_div(dim.kernel - tap, steps.period)
        last = tap + (count - 1) * steps.period
        window, pixel = divmod(last * dim.dilation - dim.before, dim.stride)
        if pixel < dim.size:
            outputs = ceil_div(dim.size - pixel, dim.stride)
            yield PassDim(count, 1, steps.retreat, window, outputs, last, -steps.period, pixel, dim.stride)


def _transposed_dims(window: WindowSpec, windows: Shape, output_padding: Any) -> tuple[WindowDim, ...]:
    """The dimensions that have so many windows, over an image that is longer by `output_padding`."""
    rank, sizes, name = len(windows), [], window.padding
    steps = [per_axis(field, getattr(window, field), rank) for field in ("kernel_size", "stride", "dilation")]
    extras = per_axis("output_padding", output_padding, rank)
    for axis, (count, extra, kernel, stride, dilation) in enumerate(
        zip(windows, extras, *steps, strict=True)
    ):
        limit = 1 if name in ("same", "same_lower") else max(stride, dilation)
        if extra >= limit:
            raise ValueError(
                f"output_padding must be less than {limit} for stride {stride}, dilation {dilation} and "
                f"padding {name!r}; got {extra}"
            )
        length = span(kernel, dilation)
        pads = sum(name[axis]) if isinstance(name, tuple) else 2 * (length - 1) * (name == "full")  # type: ignore[arg-type]
        size = (
            count * stride if name in ("same", "same_lower") else (count - 1) * stride + length - pads + extra
        )
        if count < 1 or size < 0:
            raise ValueError(
                f"spatial axis {axis} of the image, of {count} pixels, is too short for kernel size {kernel} "
                f"with stride {stride} and padding {name!r}"
            )
        sizes.append(size)
    if name == "cover":
        window = window._replace(padding=0)
    dims = window_dims(window, tuple(sizes))
    return tuple(dim._replace(windows=count) for dim, count in zip(dims, windows, strict=True))
