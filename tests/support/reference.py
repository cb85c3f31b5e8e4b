"""im2col and col2im as plain loops, and again in vectorised NumPy for larger arrays. No code is numcol's.

Every function takes numcol's keywords, but needs a `layout`, and one `kernel_size` for each spatial axis.
"""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np


def pads(size, kernel, stride, dilation, padding):
    """(before, after) on one axis. The names are worked out by search, from their definitions."""
    span = dilation * (kernel - 1) + 1
    if not isinstance(padding, str):
        return (padding, padding) if np.ndim(padding) == 0 else tuple(padding)
    if padding in ("valid", "full"):
        return (0, 0) if padding == "valid" else (span - 1, span - 1)
    for total in itertools.count():
        starts = range(0, size + total - span + 1, stride)
        if padding == "cover":
            if starts and starts[-1] + span >= size:
                return 0, total
        elif len(starts) == math.ceil(size / stride):
            half = total // 2
            return (half, total - half) if padding == "same" else (total - half, half)


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]

    @property
    def windows(self):
        return len(range(0, self.size + sum(self.pads) - self.dilation * (self.kernel - 1), self.stride))


def modes(pad_mode, rank):
    return [pad_mode] * rank if isinstance(pad_mode, str) else list(pad_mode)


def padded(array, widths, pad_mode, pad_value=0):
    """`numpy.pad` of the last axes, one at a time."""
    for axis, (width, mode) in enumerate(
        zip(widths, modes(pad_mode, len(widths)), strict=True), -len(widths)
    ):
        along = [(0, 0)] * array.ndim
        along[axis] = width
        array = np.pad(array, along, mode, **{"constant_values": pad_value} if mode == "constant" else {})
    return array


class Arrangement:
    """Takes images to and from (N, G, C, *spatial), and columns to and from (N, G, C, *taps, *windows)."""

    def __init__(
        self, shape, kernel_size, *, layout, stride=1, padding=0, dilation=1, order=None, pad_mode="constant",
        flip=False,
    ):  # fmt: skip
        sizes = dict(zip(layout, shape, strict=True))
        spatial = [letter for letter in layout if letter not in "NGC"]
        rank = len(spatial)
        steps = [
            value if isinstance(value, tuple | list) else [value] * rank
            for value in (kernel_size, stride, dilation, padding)
        ]
        self.axes = [
            Axis(size, *window, pads(size, *window, pad))
            for size, *window, pad in zip([sizes[letter] for letter in spatial], *steps, strict=True)
        ]
        self.shape, self.pad_mode, self.flip = tuple(shape), pad_mode, flip
        self.plain = tuple(sizes.get(letter, 1) for letter in "NGC")
        self.sizes = tuple(axis.size for axis in self.axes)
        self.taps = tuple(axis.kernel for axis in self.axes)
        self.windows = tuple(axis.windows for axis in self.axes)
        self._image_axes = [layout.index(letter) for letter in [*"NGC", *spatial] if letter in layout]

        if order is None:
            order = "N G L (K C)" if layout[-1] == "C" else "N G (C K) L"
            order = "".join(letter for letter in order if letter in layout or letter not in "NGC")
        places = {"N": [0], "G": [1], "C": [2], "K": range(3, 3 + rank), "L": range(3 + rank, 3 + 2 * rank)}
        groups = []
        for word in re.findall(r"\(.*?\)|\*?[A-Z]", order):
            merged = [place for letter in word if letter in places for place in places[letter]]
            groups += [[place] for place in merged] if word[0] == "*" else [merged]
        self._groups, named = groups, [place for group in groups for place in group]
        self._cols_axes = named + [place for place in range(3) if place not in named]

    @property
    def _extents(self):
        return self.plain + self.taps + self.windows

    @property
    def cols_shape(self):
        return tuple(math.prod(self._extents[place] for place in group) for group in self._groups)

    def from_image(self, image):
        return image.transpose(self._image_axes).reshape(self.plain + self.sizes)

    def to_image(self, pixels):
        present = [self.shape[axis] for axis in self._image_axes]
        return pixels.reshape(present).transpose(np.argsort(self._image_axes)).copy()

    def from_cols(self, cols):
        assert cols.shape == self.cols_shape
        apart = cols.reshape([self._extents[place] for place in self._cols_axes])
        return apart.transpose(np.argsort(self._cols_axes))

    def to_cols(self, entries):
        return entries.transpose(self._cols_axes).copy().reshape(self.cols_shape)

    def visits(self):
        """Yields (tap, window, pixel) for every entry of one channel. In constant padding, pixel is None."""
        axes = zip(self.axes, modes(self.pad_mode, len(self.axes)), strict=True)
        origins = [padded(np.arange(axis.size), [axis.pads], mode, -1).tolist() for axis, mode in axes]
        for tap, window in itertools.product(np.ndindex(self.taps), np.ndindex(self.windows)):
            pixel = []
            for axis, origin, t, w in zip(self.axes, origins, tap, window, strict=True):
                offset = axis.kernel - 1 - t if self.flip else t
                pixel.append(origin[w * axis.stride + offset * axis.dilation])
            yield tap, window, None if -1 in pixel else tuple(pixel)

    def slide(self, pixels, pad_value):
        """The entries of all windows at once."""
        extended = padded(pixels, [axis.pads for axis in self.axes], self.pad_mode, pad_value)
        entries = np.empty(pixels.shape[:3] + self.taps + self.windows, pixels.dtype)
        for tap in np.ndindex(self.taps):
            cuts = []
            for axis, t in zip(self.axes, tap, strict=True):
                start = (axis.kernel - 1 - t if self.flip else t) * axis.dilation
                cuts.append(slice(start, start + axis.windows * axis.stride, axis.stride))
            entries[:, :, :, *tap] = extended[:, :, :, *cuts]
        return entries


def im2col(image, kernel_size, *, pad_value=0, **options):
    form = Arrangement(image.shape, kernel_size, **options)
    pixels = form.from_image(image)
    entries = np.full(form.plain + form.taps + form.windows, pad_value, image.dtype)
    for tap, window, pixel in form.visits():
        if pixel is not None:
            entries[..., *tap, *window] = pixels[..., *pixel]
    return form.to_cols(entries)


def col2im(cols, image_shape, kernel_size, *, reduce="sum", weights=None, fill_value=0, **options):
    """An object array of Python numbers, so integers are exact. `rounded` gives it a dtype."""
    form = Arrangement(image_shape, kernel_size, **options)
    wide = cols if cols.dtype.kind in "biuc" else cols.astype(np.float64)
    entries = form.from_cols(wide).astype(object)
    landed = {pixel: [] for pixel in np.ndindex(form.sizes)}
    for tap, window, pixel in form.visits():
        if pixel is not None:
            landed[pixel].append((tap, window))

    pixels = np.empty(form.plain + form.sizes, object)
    for pixel, visits in landed.items():
        shares = [1 if weights is None else float(weights[tap]) for tap, _ in visits]
        for plane in np.ndindex(form.plain):
            terms = [entries[*plane, *tap, *window] for tap, window in visits]
            if weights is not None:
                terms = [term * share for term, share in zip(terms, shares, strict=True)]
            if reduce == "sum":
                value = sum(terms)
            elif sum(shares) == 0:
                value = fill_value
            elif reduce == "mean":
                value = sum(terms) / sum(shares)
            elif any(map(math.isnan, terms)):
                value = math.nan
            else:
                value = {"max": max, "min": min}[reduce](terms)
            pixels[*plane, *pixel] = value
    return form.to_image(pixels)


def rounded(values, dtype):
    """The cast of a result: to integers it rounds to nearest even and saturates, and NaN is 0."""
    values, dtype = np.asarray(values), np.dtype(dtype)
    if dtype.kind not in "biu":
        with np.errstate(all="ignore"):
            return values.astype(np.complex128 if dtype.kind == "c" else np.float64).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    whole = [
        0 if math.isnan(value) else round(min(max(value, low), high)) for value in values.ravel().tolist()
    ]
    return np.array(whole, dtype).reshape(values.shape)


def fast_im2col(image, kernel_size, *, pad_value=0, arrangement=Arrangement, **options):
    form = arrangement(image.shape, kernel_size, **options)
    return form.to_cols(form.slide(form.from_image(image), pad_value))


def fast_col2im(
    cols,
    image_shape,
    kernel_size,
    *,
    reduce="sum",
    weights=None,
    fill_value=0,
    arrangement=Arrangement,
    **options,
):
    """In float64, or complex128."""
    form = arrangement(image_shape, kernel_size, **options)
    entries = form.from_cols(cols).astype(np.complex128 if cols.dtype.kind == "c" else np.float64)
    count = math.prod(image_shape)
    homes = form.slide(np.arange(count).reshape(form.plain + form.sizes), count)  # padding has a spare slot
    shares = np.ones(form.taps) if weights is None else np.asarray(weights, np.float64)
    shares = np.broadcast_to(shares.reshape(form.taps + (1,) * len(form.taps)), homes.shape).ravel()
    combine, start = {"max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}.get(reduce, (np.add, 0))
    totals = np.full(count + 1, start, entries.dtype)
    combine.at(totals, homes.ravel(), entries.ravel() * shares)
    if reduce != "sum":
        coverage = np.bincount(homes.ravel(), shares, count + 1)
        if reduce == "mean":
            np.divide(totals, coverage, out=totals, where=coverage != 0)
        totals[coverage == 0] = fill_value
    return form.to_image(totals[:count])
