"""Linear filters as users call them, drawn at random, and their check against PyTorch's FFT in float64."""

import dataclasses
import functools
import math

import numpy as np
import torch

import numcol
from tests.support import conv_reference
from tests.support.cases import pick
from tests.support.conv_problems import Problem
from tests.support.real_sizes import calls, draws, tensors
from tests.support.real_sizes.tensors import dtype_of, is_integer

KINDS = "separable", "dense", "dense fastmath", "separable", "dense fastmath", "separable fastmath"
_WIDTHS = {
    1: (2, 3, 9, 16, 17, 33, 64, 161, 256, 1001, 4001, 16001),
    2: (2, 3, 3, 4, 5, 5, 7, 9, 9, 11, 15, 17, 25, 31, 32, 41, 63, 81, 127, 161, 255),
    3: (2, 3, 3, 5, 7, 9, 15, 17, 41),
}
_LARGE_WIDTHS = {1: (256, 1001, 4001), 2: (16, 21, 31, 63), 3: (7, 9, 12)}
# Of the image, the weights and the result.
_DTYPES = (
    *[("float32", "float32", "float32")] * 10,
    *[("uint8", "float32", "uint8")] * 4,
    *[("float64", "float64", "float64")] * 2,
    ("uint8", "float32", "float32"),
    ("uint8", "float64", "uint8"),
    ("uint8", "int8", "int32"),
    ("uint16", "float32", "uint16"),
    ("uint16", "float32", "float32"),
    ("int16", "float32", "int16"),
    ("int32", "float64", "int32"),
    ("float16", "float16", "float16"),
    ("bfloat16", "float32", "bfloat16"),
    ("float32", "float64", "float32"),
    ("complex64", "float32", "complex64"),
    ("float32", "complex64", "complex64"),
)
_WEIGHTS = "random", "positive", "bell", "bell", "box", "even", "odd", "zero-sum"
_DENSE_WEIGHTS = *_WEIGHTS, "random", "rank 1", "rank 3", "nearly rank 1", "bell less its mean"
_DATA = "noise", "noise", "offset", "spike", "holes"
_FFT_GAIN = 30  # so many times the products are affordable under fastmath
_NEIGHBOURS = 4  # how far past its windows fastmath may carry a NaN


@dataclasses.dataclass(frozen=True)
class Family:
    """Calls that differ only in their images' sizes and their values, and so mostly share their kernels."""

    separable: bool
    kernel: tuple
    geometry: dict
    usage: calls.Usage
    weight_dtype: str
    skipped: tuple  # the axes whose weights are None
    most_elements: float


def draw_family(rng, kind, most_elements, most_products):
    separable, fastmath = "separable" in kind, "fastmath" in kind
    source, weight_dtype, result = pick(rng, _DTYPES)
    most_products *= _FFT_GAIN if fastmath and most_elements > 1 << 16 and "int" not in weight_dtype else 1
    while True:
        rank = pick(rng, [1, 2, 2, 2, 2, 3])
        kernel = (max(pick(rng, _WIDTHS[rank]) for _ in range(1 + 2 * fastmath)),) * rank  # the FFT's sizes
        if rng.random() < 0.3:
            kernel = tuple(pick(rng, (1, 1, 1, *_WIDTHS[rank])) for _ in kernel)
        geometry, cost = draws.filter_geometry(rng, kernel), (sum if separable else math.prod)(kernel)
        elements = min(most_elements, most_products / cost)
        if math.prod(2 * geometry["dilation"] * width for width in kernel) <= elements:
            break
    if rng.random() < 0.1:
        geometry["stride"] = tuple(pick(rng, [1, 2, 5]) for _ in kernel)
    geometry |= {"pad_value": pick(rng, [0, 0, 3]), "flip": bool(rng.random() < 0.3)}
    finish = pick(rng, ["", "", "", "", "residual", *["relu"] * ("complex" not in result)])
    usage = calls.Usage(
        source, result, draws.styles(rng), fresh=rng.random() < 0.4, finish=finish,
        packed=not separable and rng.random() < 0.25, fastmath=fastmath,
    )  # fmt: skip
    skipped = tuple(at for at, width in enumerate(kernel[: rank - (set(kernel) == {1})]) if width == 1)
    return Family(separable, kernel, geometry, usage, weight_dtype, skipped, elements)


def _weight_values(rng, kind, shape):
    def outer(factor):
        return functools.reduce(np.multiply.outer, map(factor, shape))

    noise, bell = rng.standard_normal(shape), outer(lambda n: np.exp(-0.5 * np.linspace(-4, 4, n) ** 2))
    if kind in ("positive", "bell", "box"):
        values = {"positive": abs(noise), "bell": bell, "box": np.ones(shape)}[kind]
        return values / values.sum()
    return {
        "random": noise,
        "even": noise + np.flip(noise),
        "odd": noise - np.flip(noise),
        "zero-sum": noise - noise.mean(),
        "rank 1": outer(rng.standard_normal),
        "rank 3": sum(outer(rng.standard_normal) for _ in range(3)),
        "nearly rank 1": outer(rng.standard_normal) + noise * 10.0 ** -rng.integers(2, 7),
        "bell less its mean": bell - bell.mean(),
    }[kind] / math.sqrt(noise.size)


def _correlated(values, weight, axes, dilation=1):
    """At every place where the window fits. The lengths are few, since each costs a GPU a plan."""
    spans = [dilation * (weight.shape[at] - 1) + 1 for at in axes]
    spread = weight.new_zeros(
        [spans[axes.index(at)] if at in axes else n for at, n in enumerate(weight.shape)]
    )
    spread[tuple(slice(None, None, dilation if at in axes else 1) for at in range(weight.ndim))] = (
        weight.flip(axes)
    )
    lengths = [min(odd << (-(-values.shape[at] // odd) - 1).bit_length() for odd in (1, 3, 5)) for at in axes]
    is_complex = values.is_complex() or weight.is_complex()
    forward, inverse = (
        (torch.fft.fftn, torch.fft.ifftn) if is_complex else (torch.fft.rfftn, torch.fft.irfftn)
    )
    result = inverse(forward(values, lengths, axes) * forward(spread, lengths, axes), lengths, axes)
    for at, span in zip(axes, spans, strict=True):
        result = result.narrow(at, span - 1, values.shape[at] - span + 1)
    return result


class Layers(calls.Convolutions):
    """A few channels under large windows with fastmath, whose columns PyTorch could not hold."""

    def __init__(self, rng, most_elements, place):
        rank = pick(rng, [1, 2, 2, 3])
        kernel = tuple(pick(rng, _LARGE_WIDTHS[rank]) for _ in range(rank))
        counts = {name: pick(rng, [1, 1, 2, 3]) for name in ("batch", "groups", "channels", "filters")}
        side = (most_elements / math.prod(counts.values())) ** (1 / rank)
        geometry = draws.filter_geometry(rng, kernel) | {
            "layout": pick(rng, ["NC{}", "N{}C"]).format("DHW"[-rank:])
        }
        size = tuple(max(int(side * rng.uniform(0.5, 1)), geometry["dilation"] * taps) for taps in kernel)
        geometry |= {"pad_value": pick(rng, [0, 0, 1]), "flip": bool(rng.random() < 0.3)}
        usage = draws.conv_usage(rng, pick(rng, ["float32", "float32", "float64", "complex64"]))
        usage = dataclasses.replace(usage, result=None, compute_dtype=None, fastmath=True)
        super().__init__(rng, Problem(size=size, kernel=kernel, **counts, **geometry), usage, place)

    @staticmethod
    def reference_function(image, weight, bias, strides, padding, dilations, groups):
        image, weight = image.unflatten(1, (groups, 1, -1)), weight.unflatten(0, (1, groups, -1))
        result = _correlated(image, weight, [*range(4, image.ndim)], dilations[0]).sum(3).flatten(1, 2)
        return result[(..., *(slice(None, None, stride) for stride in strides))]


class Trial(calls.Trial):
    """One image of a family. Each call has other weights, which a cached plan must not have relied on."""

    def __init__(self, rng, family, place):
        super().__init__(rng, family.usage, place)
        self.family, layout = family, family.geometry["layout"]
        self.spatial = layout.strip("NC")
        self.axes = [layout.index(letter) for letter in self.spatial]
        options = {name: value for name, value in family.geometry.items() if name != "pad_value"}
        while True:  # wide padding round many small planes would make the reference huge
            shape = draws.image_shape(rng, family.kernel, family.geometry, family.most_elements)
            self.form = conv_reference.Geometry(shape, family.kernel, weight_layout=self.spatial, **options)
            growth = math.prod(1 + sum(axis.pads) / axis.size for axis in self.form.axes)
            if math.prod(shape) * growth <= 4 * family.most_elements:
                break
        self.data, dtype = pick(rng, _DATA), dtype_of(self.usage.dtype)
        self.pixels = self._pixels(shape, dtype) if place.computes else torch.empty(shape, device="meta")
        self.image = self.given(self.pixels, self.usage.styles[0], dtype)

    def _pixels(self, shape, dtype):
        values = tensors.draw_values(self.rng, shape, dtype, self.place.device, whole=False).contiguous()
        if is_integer(dtype):  # clipped at both ends of the range
            low, high = max(torch.iinfo(dtype).min, -(1 << 20)), min(torch.iinfo(dtype).max, 1 << 20)
            return (low + (values / 4 + 0.5).clamp(0, 1) * (high - low)).round()
        some = [0, values.numel() - 1, *self.rng.integers(values.numel(), size=2)][self.rng.integers(4) :]
        if self.data == "offset":
            values += 1000 if dtype.itemsize > 2 else 10
        elif self.data == "spike":
            values.view(-1)[some] = 1e6 if dtype.itemsize > 2 else 100
        elif self.data == "holes" and self.usage.finish != "relu":
            values.view(-1)[some] = pick(self.rng, [math.nan, math.nan, math.inf])
        return values.to(dtype).to(values.dtype)

    def _weight(self, kind, shape):
        values, dtype = _weight_values(self.rng, kind, shape), dtype_of(self.family.weight_dtype)
        if is_integer(dtype):
            values = self.rng.integers(-2, 3, shape)
            values = values + np.flip(values) * (kind == "even")
        elif dtype.is_complex:
            values = values + 1j * _weight_values(self.rng, kind, shape)
        return torch.from_numpy(values).to(dtype).to(torch.complex128 if dtype.is_complex else torch.float64)

    def _placed(self, weight, may_be_on_host):
        dtype = dtype_of(self.family.weight_dtype)
        if may_be_on_host and self.rng.random() < 0.5:
            return weight.to(dtype).numpy()
        return tensors.Placed(
            self.rng, weight.shape, dtype, self.place.device, self.usage.styles[1], weight
        ).filled()

    def _filtered(self, pixels, factors, pad_value):
        """By each of `factors` in turn: a weight, and its axes."""
        geometry, axes = self.family.geometry, self.form.axes
        values = calls.padded(
            pixels, self.axes, [axis.pads for axis in axes], geometry["pad_mode"], pad_value
        )
        for weight, along in factors:
            weight = weight.reshape(
                [weight.shape[along.index(at)] if at in along else 1 for at in range(values.ndim)]
            )
            weight = weight.flip(along) if geometry["flip"] else weight
            values = _correlated(values, weight.to(values.device), along, geometry["dilation"])
        steps = dict(zip(self.axes, (axis.stride for axis in axes), strict=True))
        return values[tuple(slice(None, None, steps.get(at)) for at in range(values.ndim))]

    def _without_holes(self, result, factors):
        """Checks that each NaN or infinity has reached its windows, and gives where to compare the rest."""
        ones = [(torch.ones(weight.shape, dtype=torch.float64), along) for weight, along in factors]
        reached = self._filtered((~self.pixels.isfinite()).double(), ones, 0) > 0.5
        assert not (reached & result.isfinite()).any(), "a NaN or an infinity is lost"
        for at in self.axes * self.usage.fastmath:
            wide = calls.padded(reached.double(), [at], [(_NEIGHBOURS, _NEIGHBOURS)], "constant", 0)
            reached = wide.unfold(at, 2 * _NEIGHBOURS + 1, 1).amax(-1) > 0
        return ~reached | result.isfinite()

    def _slack(self, exact, pixels, factors):
        """A share of the largest output, and the few roundings of the terms that remain where they cancel."""
        names = self.usage.dtype, self.family.weight_dtype
        if "int" in self.family.weight_dtype:
            return 0
        terms = max(pixels.abs().max().item(), self.family.geometry["pad_value"])
        terms *= math.prod(weight.abs().sum().item() for weight, _ in factors)
        largest = exact.abs().max().item()
        if "float64" in names and not (self.usage.fastmath and self.usage.result != "float64"):
            return 1e-12 * largest + 16 * 2.0**-52 * terms
        return max(
            self.usage.fastmath * calls.FASTMATH_SLACK * largest, 1e-5 * largest + 4 * 2.0**-23 * terms
        )

    def _separable(self, kind):
        family, by_width = self.family, {}
        for width in set(family.kernel):
            by_width[width] = (weight := self._weight(kind, (width,))), self._placed(weight, True)
        chosen = [by_width[width] for width in family.kernel]
        if self.rng.random() < 0.3:  # or the axes of one width have one array
            weight = self._weight(pick(self.rng, _WEIGHTS), family.kernel[-1:])
            chosen[-1] = weight, self._placed(weight, True)
        factors = [(chosen[at][0], [axis]) for at, axis in enumerate(self.axes) if at not in family.skipped]
        weights = [None if at in family.skipped else given for at, (_, given) in enumerate(chosen)]
        return factors, functools.partial(numcol.conv_separable, self.image, weights)

    def _dense(self, kind):
        weight = self._weight(kind, self.family.kernel)
        given = self._placed(weight, False)

        def call(out, operands=(), **keywords):
            keywords["weight_layout"] = self.spatial
            if self.usage.packed:
                return numcol.Conv(given, **keywords)(self.image, *operands, out=out)
            return numcol.conv(self.image, given, operands=operands, out=out, **keywords)

        return [(weight, self.axes)], call

    def run(self):
        family, usage, shape = self.family, self.usage, self.form.result_shape
        kind = pick(self.rng, _WEIGHTS if family.separable else _DENSE_WEIGHTS)
        factors, function = (self._separable if family.separable else self._dense)(kind)
        keywords = {"dtype": usage.result_dtype, "fastmath": usage.fastmath, "backend": self.place.backend}
        residual = 0
        if usage.finish == "residual":
            residual = self.values(shape, usage.styles[2], usage.result_dtype)
            operand = self.given(residual, usage.styles[2], usage.result_dtype)
            keywords |= {"epilogue": calls.with_residual, "operands": (operand,)}
        elif usage.finish:
            keywords["epilogue"] = usage.finish
        exact, slack, has_holes = None, 0, False
        if self.place.computes:
            finite, has_holes = self.pixels.nan_to_num(0, 0, 0), not self.pixels.isfinite().all()
            exact = self._filtered(finite, factors, family.geometry["pad_value"]) + residual
            slack, exact = (
                self._slack(exact, finite, factors),
                exact.relu() if usage.finish == "relu" else exact,
            )

        def call(out):
            nonlocal exact
            result = function(out=out, **family.geometry, **keywords)
            if has_holes:
                compared = self._without_holes(result, factors)
                result, exact = result.where(compared, 0), exact.where(compared, 0)
            return result

        note = f"{self.data} of shape {tuple(self.image.shape)} under {kind} weights, in {family}"
        self.check(call, shape, lambda: exact, lambda: slack, note)
