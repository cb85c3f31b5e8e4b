"""Convolution and its adjoints as loops over the taps, in 64 bits. No code is numcol's.

Every function takes numcol's keywords for the geometry, but needs a `layout`. Results are float64, complex128
or, for integers, exact.
"""

import math

import ml_dtypes
import numpy as np

from tests.support.reference import Axis, modes, padded, pads


def spatial_letters(layout):
    return "".join(letter for letter in layout if letter not in "NGC")


def default_weight_layout(layout):
    spatial = spatial_letters(layout)
    if "C" not in layout:
        return spatial
    return "G" * ("G" in layout) + (f"O{spatial}I" if layout.endswith("C") else f"OI{spatial}")


def per_axis(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def _to_plain(array, letters, plain_letters, plain_shape):
    return array.transpose([letters.index(a) for a in plain_letters if a in letters]).reshape(plain_shape)


def _from_plain(array, letters, plain_letters, shape):
    present = [letters.index(a) for a in plain_letters if a in letters]
    return array.reshape([shape[axis] for axis in present]).transpose(np.argsort(present)).copy()


def _widened(*arrays):
    kinds = {array.dtype.kind for array in arrays}
    wide = np.uint64 if kinds <= {*"bu"} else np.int64 if kinds <= {*"bui"} else np.float64
    with np.errstate(invalid="ignore"):
        return [array.astype(np.complex128 if "c" in kinds else wide) for array in arrays]


class Geometry:
    """The plain axes are (N, G, C, *pixels), (G, O, I, *taps) and (N, G, O, *windows)."""

    def __init__(
        self, image_shape, weight_shape, *, layout, weight_layout=None, groups=1, stride=1, padding=0,
        dilation=1, pad_mode="constant", flip=False,
    ):  # fmt: skip
        self.layout, self.weight_layout = layout, weight_layout or default_weight_layout(layout)
        self.image_shape, self.weight_shape = tuple(image_shape), tuple(weight_shape)
        self.spatial, self.pad_mode, self.flip = spatial_letters(layout), pad_mode, flip
        image = dict(zip(layout, image_shape, strict=True))
        weight = dict(zip(self.weight_layout, weight_shape, strict=True))

        planes = image.get("G", 1) * image.get("C", 1)
        self.shared = weight.keys() == {*self.spatial}  # one filter for every channel
        self.batch = image.get("N", 1)
        self.groups = planes if self.shared else image.get("G", weight.get("G", groups))
        self.channels = 1 if self.shared else planes // self.groups
        self.filters = 1 if self.shared else weight.get("G", 1) * weight.get("O", 1) // self.groups

        self.axes = []
        steps = (per_axis(value, len(self.spatial)) for value in (stride, dilation, padding))
        for letter, *step, pad in zip(self.spatial, *steps, strict=True):
            window = image[letter], weight[letter], *step
            self.axes.append(Axis(*window, pads(*window, pad)))
        self.sizes = tuple(axis.size for axis in self.axes)
        self.taps = tuple(axis.kernel for axis in self.axes)
        self.windows = tuple(axis.windows for axis in self.axes)

    @property
    def result_shape(self):
        counts = dict(zip(self.layout, self.image_shape, strict=True))
        counts |= dict(zip(self.spatial, self.windows, strict=True))
        counts["C"] = self.groups * self.filters // counts.get("G", 1)
        return tuple(counts[letter] for letter in self.layout)

    def plain(self, array):
        """Of an image, a result or a gradient."""
        counts = dict(zip(self.layout, array.shape, strict=True))
        depth = 1 if self.shared else counts.get("G", 1) * counts.get("C", 1) // self.groups
        shape = self.batch, self.groups, depth, *map(counts.get, self.spatial)
        return _to_plain(array, self.layout, "NGC" + self.spatial, shape)

    def arranged(self, plain, shape):
        return _from_plain(plain, self.layout, "NGC" + self.spatial, shape)

    def plain_weight(self, weight):
        shape = self.groups, self.filters, self.channels, *self.taps
        stored = _to_plain(
            weight, self.weight_layout, "GOI" + self.spatial, self.taps if self.shared else shape
        )
        return np.broadcast_to(stored, shape)

    def arranged_weight(self, plain):
        plain = plain.sum(0) if self.shared else plain
        return _from_plain(plain, self.weight_layout, "GOI" + self.spatial, self.weight_shape)

    def padded(self, pixels, pad_value=0):
        return padded(pixels, [axis.pads for axis in self.axes], self.pad_mode, pad_value)

    def unpadded(self, padded):
        """The adjoint of `padded`: each position is added to the pixel that it repeats."""
        for place, axis in enumerate(self.axes, 3):
            padded = np.moveaxis(padded, place, 0)
            pixels = np.zeros((axis.size, *padded.shape[1:]), padded.dtype)
            origins = np.pad(
                np.arange(1, axis.size + 1), axis.pads, modes(self.pad_mode, len(self.axes))[place - 3]
            )
            for position in np.flatnonzero(origins):
                pixels[origins[position] - 1] += padded[position]
            padded = np.moveaxis(pixels, 0, place)
        return padded

    def landings(self, windows):
        """Yields each tap, and the index of the padded pixels on which it lands."""
        for tap in np.ndindex(self.taps):
            cuts = []
            for axis, t, count in zip(self.axes, tap, windows, strict=True):
                start = (axis.kernel - 1 - t if self.flip else t) * axis.dilation
                cuts.append(slice(start, start + count * axis.stride, axis.stride))
            yield (..., *tap), (..., *cuts)

    def biased(self, plain, bias):
        if bias is None:
            return plain
        plain, bias = _widened(plain, np.asarray(bias))
        return plain + bias.reshape((self.groups if bias.size > 1 else 1, -1) + (1,) * len(self.axes))


@np.errstate(invalid="ignore", over="ignore")
def conv(image, weight, bias=None, *, pad_value=0, **options):
    form = Geometry(image.shape, weight.shape, **options)
    image, weight = _widened(image, weight)
    padded, weight = form.padded(form.plain(image), pad_value), form.plain_weight(weight)
    sums = np.zeros((form.batch, form.groups, form.filters, *form.windows), image.dtype)
    for tap, pixels in form.landings(form.windows):
        sums += np.einsum("ngc...,goc->ngo...", padded[pixels], weight[tap])
    return form.arranged(form.biased(sums, bias), form.result_shape)


@np.errstate(invalid="ignore", over="ignore")
def _scatter(source, weight, bias, image_shape, **options):
    form = Geometry(image_shape, weight.shape, **options)
    source, weight = _widened(source, weight)
    source, weight = form.plain(source), form.plain_weight(weight)
    room = [axis.size + sum(axis.pads) for axis in form.axes]
    padded = np.zeros((form.batch, form.groups, form.channels, *room), source.dtype)
    for tap, pixels in form.landings(source.shape[3:]):
        padded[pixels] += np.einsum("ngo...,goc->ngc...", source, weight[tap])
    return form.arranged(form.biased(form.unpadded(padded), bias), image_shape)


def _transposed_size(count, kernel, stride, dilation, padding, extra):
    if padding in ("same", "same_lower"):
        return count * stride
    cropped = 0 if padding == "cover" else sum(pads(None, kernel, stride, dilation, padding))
    return (count - 1) * stride + dilation * (kernel - 1) + 1 - cropped + extra


def transposed_shape(image_shape, weight_shape, *, output_padding=0, **options):
    layout, spatial = options["layout"], spatial_letters(options["layout"])
    counts = dict(zip(layout, image_shape, strict=True))
    taps = dict(zip(options.get("weight_layout") or default_weight_layout(layout), weight_shape, strict=True))
    steps = options.get("stride", 1), options.get("dilation", 1), options.get("padding", 0), output_padding
    for letter, *step in zip(spatial, *(per_axis(value, len(spatial)) for value in steps), strict=True):
        counts[letter] = _transposed_size(counts[letter], taps[letter], *step)
    if "C" in counts and taps.keys() != {*spatial}:
        counts["C"] = taps.get("I", 1) * (1 if "G" in counts else taps.get("G", options.get("groups", 1)))
    return tuple(counts.values())


def conv_transpose(image, weight, bias=None, *, output_padding=0, **options):
    shape = transposed_shape(image.shape, weight.shape, output_padding=output_padding, **options)
    return _scatter(image, weight, bias, shape, **options)


def conv_grad_image(grad, weight, image_shape, *, pad_value=0, **options):
    return _scatter(grad, _widened(weight)[0].conj(), None, image_shape, **options)


@np.errstate(invalid="ignore", over="ignore")
def conv_grad_weight(grad, image, weight_shape, *, pad_value=0, **options):
    form = Geometry(image.shape, weight_shape, **options)
    grad, image = _widened(grad, image)
    rest = form.batch, form.groups, math.prod(form.windows)
    grad, padded = form.plain(grad), form.padded(form.plain(image), pad_value).conj()
    sums = np.zeros((form.groups, form.filters, form.channels, *form.taps), image.dtype)
    for tap, pixels in form.landings(form.windows):
        factors = (
            np.moveaxis(array, 2, 0).reshape(array.shape[2], *rest) for array in (grad, padded[pixels])
        )
        sums[tap] = np.einsum("ongl,cngl->goc", *factors)
    return form.arranged_weight(sums)


def in_format(values, compute_dtype):
    """Rounded to nearest even as `compute_dtype` says, in float64. Only float8 saturates."""
    info = ml_dtypes.finfo(np.dtype("float32" if compute_dtype == "tf32" else compute_dtype).type)
    fraction_bits, largest = 10 if compute_dtype == "tf32" else info.nmant, float(info.max)
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.asarray(values).astype(np.float64)
        step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - fraction_bits)
        nearest = np.rint(values / step) * step
    if not compute_dtype.startswith("float8"):
        return np.where(np.abs(nearest) > largest, np.copysign(np.inf, values), nearest)
    return np.where(
        np.isinf(values) & compute_dtype.endswith("fnuz"), np.nan, nearest.clip(-largest, largest)
    )
