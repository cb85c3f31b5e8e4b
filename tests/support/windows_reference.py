"""reduce_windows and its gradient in plain NumPy, the check of a result against them, and random calls.

    call = draw(rng, most=50_000, reduce="median")    # any field of `Call`, or option, may be fixed
    call.run(rng, "cpu")                              # calls numcol, and checks all that it returns
    check(result, image, (3, 3), "max", padding=1)    # or check a result of your own

The functions take numcol's keywords. Without a `layout` every axis is spatial. `at` holds flat indices into
the result, such as `Windows.sample` gives: only those windows are then computed.
"""

import dataclasses
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import numcol
from tests.support import cases, reference
from tests.support.cases import Guarded, pick

REDUCTIONS = "sum", "mean", "var", "std", "min", "max", "median", "quantile"
ORDERED = REDUCTIONS[4:]
DATA = "noise", "ties", "offset", "spikes", "non-finite"
_GEOMETRY = "layout", "stride", "padding", "dilation", "pad_mode"
_LONGEST_CHAIN = 128  # a float32 sum of any length must err no more than so many additions can


def _is_integer(dtype):
    return dtype.kind in "biu"


def _limits(dtype):
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _finfo(dtype):
    return ml_dtypes.finfo(np.dtype(dtype).type)


def _parts(values):
    return [values.real, values.imag] if values.dtype.kind == "c" else [values]


def _widened(values):
    """Long doubles hold 64-bit integers, and have digits to spare over float64."""
    return values.astype(np.longdouble if values.itemsize >= 8 else np.float64)


class Windows:
    """Which pixel lies under each tap of each window."""

    def __init__(
        self, shape, kernel_size, *, layout=None, stride=1, padding=0, dilation=1, pad_mode="constant"
    ):
        self.image_shape, layout = tuple(shape), layout or "ABDEFH"[: len(shape)]
        self.axes = reference.Arrangement(
            shape, kernel_size, layout=layout, stride=stride, padding=padding, dilation=dilation
        ).axes
        self.kernel = tuple(axis.kernel for axis in self.axes)
        self._spatial = [at for at, letter in enumerate(layout) if letter not in "NGC"]
        modes = [pad_mode] * len(self.axes) if isinstance(pad_mode, str) else pad_mode
        self._origins, sizes = [], list(shape)
        for at, axis, mode in zip(self._spatial, self.axes, modes, strict=True):
            outside = {"constant_values": -1} if mode == "constant" else {}
            padded = np.pad(np.arange(axis.size), axis.pads, mode, **outside)
            spans = sliding_window_view(padded, axis.dilation * (axis.kernel - 1) + 1)
            self._origins.append(spans[:: axis.stride, :: axis.dilation])
            sizes[at] = axis.windows
        self.shape = tuple(sizes)

    def sample(self, rng, most_taps):
        """All the windows if they are few. Else some from every border and corner, some lines, and any."""
        count = max(most_taps // math.prod(self.kernel), 64)
        if math.prod(self.shape) <= count:
            return np.arange(math.prod(self.shape))
        rims, spread = dict(zip(self._spatial, self.kernel, strict=True)), []
        for axis, size in enumerate(self.shape):
            depth = rng.integers(0, min(rims.get(axis, 1), size), count // 2) * rng.integers(0, 2, count // 2)
            spread.append(rng.integers(0, size, count // 2))
            spread[-1] = np.choose(
                rng.choice([0, 1, 2, 2], count // 2), [depth, size - 1 - depth, spread[-1]]
            )
        found = [np.ravel_multi_index(spread, self.shape)]
        for axis, size in enumerate(self.shape):  # a line crosses the seams between tiles
            length = min(size, count // 2 // len(self.shape))
            line = [rng.integers(each) for each in self.shape]
            line[axis] = rng.integers(size - length + 1) + np.arange(length)
            found.append(np.ravel_multi_index(line, self.shape))
        return np.unique(np.concatenate(found))

    def pixels(self, at=None):
        """(windows, taps) flat indices: into the image, and into its spatial axes. Constant padding is -1."""
        index = np.unravel_index(np.arange(math.prod(self.shape)) if at is None else at, self.shape)
        whole = spatial = np.zeros((len(index[0]), *[1] * len(self.kernel)), np.int64)
        inside = True
        for axis, (size, place) in enumerate(zip(self.image_shape, index, strict=True)):
            shape = [len(place), *[1] * len(self.kernel)]
            if axis in self._spatial:
                own = self._spatial.index(axis)
                shape[1 + own] = self.kernel[own]
                place = self._origins[own][place].reshape(shape)
                spatial, inside = spatial * size + place, inside & (place >= 0)
            whole = whole * size + place.reshape(shape)
        return [np.where(inside, each, -1).reshape(-1, math.prod(self.kernel)) for each in (whole, spatial)]


def gathered(image, pixels, pad_value):
    """The values at flat indices, where -1 is padding."""
    return np.append(image.ravel(), np.array(pad_value).astype(image.dtype))[pixels]


def default_dtype(reduce, dtype):
    dtype = np.dtype(dtype).newbyteorder("=") if not np.dtype(dtype).isnative else np.dtype(dtype)
    own = reduce in ORDERED or dtype.name in cases.SMALL_FLOATS
    return dtype if own else getattr(np, reduce)(np.ones(2, dtype)).dtype


def rounded(values, dtype):
    """The cast of a result: to integers it rounds to nearest even and saturates, and NaN is 0."""
    with np.errstate(all="ignore"):
        if _is_integer(dtype):
            whole = np.rint(np.where(np.isnan(values), 0, values).astype(np.longdouble))
            return np.clip(whole, *map(np.longdouble, _limits(dtype))).astype(dtype)
        return (values if dtype.name not in cases.SMALL_FLOATS else values.astype(np.float64)).astype(dtype)


class Exact(NamedTuple):
    """Of one part, real or imaginary, of each window's result."""

    value: np.ndarray
    slack: np.ndarray | float = 0  # the most that honest rounding, before the last, can move it
    may_overflow: np.ndarray | bool = False  # on the way, in NumPy too: then it need not be finite


class Taps:
    """The taps of some windows, a row for each, and the statistics of those that count."""

    def __init__(
        self, image, kernel_size, *, at=None, pad_value=None, footprint=None, skipna=False, min_count=1,
        q=None, ddof=0, **geometry,
    ):  # fmt: skip
        image = np.asarray(image)
        self.windows = Windows(image.shape, kernel_size, **geometry)
        self.pixels, self.spatial = self.windows.pixels(at)
        self.values = gathered(image, self.pixels, pad_value or 0)
        self.parts = [_widened(part) for part in _parts(self.values)]
        self.counts = (self.pixels >= 0) | (pad_value is not None)
        if footprint is not None:
            self.counts &= np.asarray(footprint, bool).ravel()
        self.skipna = skipna and not _is_integer(image.dtype)
        for part in self.parts if self.skipna else ():
            self.counts &= ~np.isnan(part)
        self.count, self.min_count, self.q, self.ddof = self.counts.sum(1), min_count, q, ddof

    def enough(self, reduce):
        return self.count >= max(self.min_count, reduce != "sum")

    def winners(self, reduce):
        """The number of the first tap that has the least or the greatest value. A NaN beats all."""
        (values,) = self.parts
        best = getattr(np, reduce)(np.where(self.counts, values, np.inf if reduce == "min" else -np.inf), 1)
        return np.argmax(self.counts & ((values == best[:, None]) | np.isnan(values)), 1)[:, None]

    def indices(self, reduce):
        return np.where(
            self.enough(reduce), np.take_along_axis(self.spatial, self.winners(reduce), 1)[:, 0], -1
        )

    def exact(self, reduce, dtype):
        """An `Exact` for each part of a result of that dtype."""
        source, real = _parts(self.values)[0].dtype, _parts(np.zeros(0, dtype))[0].dtype
        doubles = (
            real == np.float64 or source.name == "float64" or (_is_integer(source) and _is_integer(real))
        )
        info = _finfo("float64" if doubles else "float32")
        with np.errstate(all="ignore"):
            if reduce in ("sum", "mean"):
                found = [self._sum(part, reduce, real, info) for part in self.parts]
            elif reduce in ("var", "std"):
                found = [self._spread(reduce, info)]
            elif reduce in ("min", "max"):
                found = [Exact(np.take_along_axis(self.parts[0], self.winners(reduce), 1)[:, 0])]
            else:
                found = [self._quantile(0.5 if reduce == "median" else self.q, real, info)]
        found = [each._replace(value=np.where(self.enough(reduce), each.value, np.nan)) for each in found]
        return found + [Exact(np.zeros(len(self.count)))] * (1 + (dtype.kind == "c") - len(found))

    def _roundings(self, info):
        return (
            (np.minimum(self.count, _LONGEST_CHAIN if info.bits == 32 else np.inf) + 4) * float(info.eps) / 2
        )

    def _sum(self, part, reduce, result, info):
        terms, divisor = np.where(self.counts, part, 0), self.count if reduce == "mean" else 1
        if _is_integer(self.values.dtype) and _is_integer(result):
            if reduce == "sum":  # NumPy's wraps round at 64 bits
                return Exact(_widened(np.where(self.counts, self.values, False).sum(1)))
            if self.values.itemsize < 8:
                return Exact(terms.sum(1) / divisor)
        size = np.abs(np.where(np.isfinite(terms), terms, 0)).sum(1)
        return Exact(terms.sum(1) / divisor, size * self._roundings(info) / divisor, size > float(info.max))

    def _spread(self, reduce, info):
        """The slack is a share of the variance itself, so an offset excuses nothing."""
        squares = 0
        for part in self.parts:
            part = part.astype(np.float64).astype(part.dtype)  # as NumPy does with 64-bit integers
            shifted = np.where(
                self.counts, part - np.take_along_axis(part, self.counts.argmax(1)[:, None], 1), 0
            )
            deviations = np.where(self.counts, shifted - (shifted.sum(1) / self.count)[:, None], 0)
            squares += (deviations**2).sum(1)
        freedom = self.count - self.ddof
        variance = squares / np.where(freedom > 0, freedom, np.nan if self.skipna else 0)
        value, floor = (variance, info.tiny) if reduce == "var" else (np.sqrt(variance), np.sqrt(info.tiny))
        slack = 4 * self._roundings(info) * value + float(floor) * (value > 0)
        return Exact(value, slack, 4 * np.maximum(squares, variance) > float(info.max))

    def _quantile(self, q, result, info):
        ordered = np.sort(np.where(self.counts, self.parts[0], np.nan), 1)
        place = np.maximum(self.count - 1, 0) * q
        low, high = (ordered[np.arange(len(place)), to(place).astype(int)] for to in (np.floor, np.ceil))
        share, size = (place % 1).astype(low.dtype), np.abs(low) + np.abs(high)
        value = np.where(low == high, low, low * (1 - share) + high * share)
        value[(np.isnan(self.parts[0]) & self.counts).any(1)] = np.nan
        halves = (
            q == 0.5 and _is_integer(self.values.dtype) and _is_integer(result) and self.values.itemsize < 8
        )
        slack = 0 if halves else np.where(low == high, 0, 2 * float(info.eps) * size)
        return Exact(value, slack, (share > 0) & (size > float(info.max)) & (self.q is not None))


def reduce_windows(image, kernel_size, reduce, *, dtype=None, return_indices=False, **options):
    taps = Taps(image, kernel_size, **options)
    dtype = np.dtype(dtype or default_dtype(reduce, taps.values.dtype))
    result = np.empty(taps.windows.shape, dtype)
    for part, exact in zip(_parts(result), taps.exact(reduce, dtype), strict=True):
        part[...] = rounded(exact.value, part.dtype).reshape(part.shape)
    return (result, taps.indices(reduce).reshape(result.shape)) if return_indices else result


def reduce_windows_grad(grad, image, kernel_size, reduce, *, at=None, **options):
    """Of real arrays, in float64. With `at`, `grad` must be zero at the other windows."""
    taps = Taps(image, kernel_size, at=at, **options)
    grad = np.asarray(grad).ravel()[slice(None) if at is None else at].astype(np.float64)[:, None]
    gets = taps.counts & taps.enough(reduce)[:, None] & (taps.pixels >= 0)
    if reduce in ("min", "max"):
        gets &= np.arange(gets.shape[1]) == taps.winners(reduce)
    shares = np.broadcast_to(
        grad / np.maximum(taps.count, 1)[:, None] if reduce == "mean" else grad, gets.shape
    )
    return np.bincount(taps.pixels[gets], shares[gets], np.size(image)).reshape(np.shape(image))


def agrees(actual, exact):
    """Where real `actual` is the rounding of a value that `exact` allows."""
    dtype, slack = actual.dtype.newbyteorder("=") if not actual.dtype.isnative else actual.dtype, exact.slack
    with np.errstate(all="ignore"):
        if dtype.name in cases.SMALL_FLOATS:  # NumPy, or a kernel, may round to float32 first
            slack = slack + 2.0**-23 * np.abs(exact.value)
        slack, actual = np.where(np.isfinite(exact.value), slack, 0), _widened(actual)
        low, high = (_widened(rounded(exact.value + step, dtype)) for step in (-slack, slack))
        lost = [_widened(rounded(np.array([each]), dtype)) for each in (np.nan, np.inf, -np.inf)]

    def same(other):
        return (actual == other) | (np.isnan(actual) & np.isnan(other))

    overflowed = exact.may_overflow & np.any([same(each) for each in lost], 0)
    # A float8 without infinity rounds to NaN past its end.
    between = ~(actual < low) & ~(actual > high) & ~np.isnan(actual) & ~(np.isnan(low) & np.isnan(high))
    return same(low) | same(high) | between | overflowed


def check(
    result, image, kernel_size, reduce, *, dtype=None, return_indices=False, at=None, note="", **options
):
    """Integers, minima, maxima and medians of an odd count must be exact. The rest may err as sums do."""
    taps = Taps(image, kernel_size, at=at, **options)
    values, *indices = map(np.asarray, result if return_indices else [result])
    dtype = np.dtype(dtype or default_dtype(reduce, taps.values.dtype))
    assert (values.shape, values.dtype.name) == (taps.windows.shape, dtype.name), (
        values.shape,
        values.dtype,
        note,
    )
    at = np.arange(values.size) if at is None else at

    def assert_all(good, what, actual, expected):
        if not good.all():
            bad = np.argmin(good)
            where = tuple(map(int, np.unravel_index(at[bad], values.shape)))
            raise AssertionError(
                f"{(~good).sum()} of {good.size} {what} are wrong: {where} is {actual[bad]}, "
                f"not {expected[bad]}, of the taps {taps.values[bad][taps.counts[bad]].tolist()[:30]}\n{note}"
            )

    exacts = taps.exact(reduce, dtype)
    for part, (actual, exact) in enumerate(zip(_parts(values.ravel()[at]), exacts, strict=True)):
        is_missing = ~taps.enough(reduce) & (part == 1)  # NaN in the real part says so
        assert_all(agrees(actual, exact) | is_missing, "values", actual, exact.value)
    for each in indices:
        assert (each.shape, each.dtype) == (values.shape, np.int64), note
        assert_all(
            each.ravel()[at] == taps.indices(reduce), "indices", each.ravel()[at], taps.indices(reduce)
        )


def draw_image(rng, shape, dtype, data="noise"):
    """`data` is one of `DATA`. Integers have their extremes in place of what is huge or not finite."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        image = np.empty(shape, dtype)
        image.real, image.imag = (draw_image(rng, shape, image.real.dtype, data) for _ in range(2))
        return image
    if _is_integer(dtype):
        least, most = _limits(dtype)
        low, high = {"noise": (least, most), "offset": (most - 9, most), "ties": (-1, 2)}.get(data, (-9, 40))
        image = rng.integers(max(low, least), min(high, most), shape, dtype, endpoint=True)
        rare = [least, most]
    else:
        info, noise = (
            _finfo(dtype),
            rng.standard_normal(shape, np.float64 if dtype.itemsize == 8 else np.float32),
        )
        offset = min(1 / 64 / float(info.eps), float(info.max) / 4) * (data == "offset")
        image = (np.rint(noise) if data == "ties" else np.clip(noise, -4, 4) + offset).astype(dtype)
        huge = min(float(info.max), 1e15 if dtype.itemsize < 8 else 1e100)
        rare = [huge, -huge] if data == "spikes" else [np.nan, -np.nan, np.nan, np.inf, -np.inf]
    if data in ("spikes", "non-finite") and image.size:
        count = pick(rng, [1, 3, 1 + image.size // 300, 1 + image.size // 30, 1 + image.size // 3])
        with np.errstate(all="ignore"):
            rare = np.array(rare, dtype if _is_integer(dtype) else float).astype(dtype)
        image.reshape(-1)[rng.integers(0, image.size, count)] = rare[rng.integers(0, len(rare), count)]
    return image


def disk(kernel):
    """The ellipsoid that fills a window."""
    return (
        sum(
            ((at - (size - 1) / 2) / (size / 2)) ** 2
            for at, size in zip(np.indices(kernel), kernel, strict=True)
        )
        <= 1
    )


def draw_footprint(rng, kernel):
    holes = rng.random(kernel) < pick(rng, [0.2, 0.5, 0.9])
    cross = sum(at != size // 2 for at, size in zip(np.indices(kernel), kernel, strict=True)) <= 1
    return pick(rng, [disk(kernel), disk(kernel), cross, holes, holes, ~disk(kernel)])


def draw_options(rng, reduce, source, kernel, plain=0.0):
    """All but the geometry. `plain` is the chance of none but what is needed."""
    source, options = np.dtype(source), {}
    if reduce == "quantile":
        options["q"] = pick(rng, [0, 0.1, 0.25, 0.5, 0.75, 0.9, 1, round(rng.random(), 3)])
    if rng.random() < plain:
        return options
    results = cases.DTYPES + ("float32", "float64", source.name) * 5
    if source.kind == "c" and reduce in ("sum", "mean"):
        results = ["complex64", "complex128"]
    for name, chance, value in (
        ("pad_value", 0.35, pick(rng, [0, 1] if _is_integer(source) else [0, 0, 1, -2.5, np.nan])),
        ("footprint", 0.3, draw_footprint(rng, kernel)),
        ("skipna", 0.25, True),
        ("min_count", 0.2, int(pick(rng, [0, 2, rng.integers(math.prod(kernel) + 2), math.prod(kernel)]))),
        ("ddof", 0.4 * (reduce in ("var", "std")), pick(rng, [1, 1, 2, 0.5])),
        ("return_indices", 0.3 * (reduce in ("min", "max")), True),
        ("dtype", 0.3, pick(rng, results)),
    ):
        if rng.random() < chance:
            options[name] = value
    return options


@dataclasses.dataclass(frozen=True)
class Call:
    """`reduce_windows(image, kernel_size, reduce, **options)`. Its repr, with `np.array`, builds it again."""

    shape: tuple
    source: str  # the image's dtype
    kernel_size: tuple
    reduce: str
    options: dict
    data: str = "noise"
    strided: bool = False  # whether the image's axes are shuffled, stepped and reversed
    out: str | None = None  # "dense" or "strided"

    @property
    def windows(self):
        geometry = {name: self.options[name] for name in _GEOMETRY if name in self.options}
        return Windows(self.shape, self.kernel_size, **geometry)

    def run(self, rng, backend=None, most_taps=1 << 21):
        """Checks the result, in a sample of the windows if they have more taps, and the bytes round `out`."""
        values, windows = draw_image(rng, self.shape, self.source, self.data), self.windows
        image, out = Guarded(rng, values, self.strided).array, None
        if self.out:
            dtype = self.options.get("dtype") or default_dtype(self.reduce, self.source)
            out = Guarded(rng, cases.random_bits(rng, windows.shape, dtype), self.out == "strided")
        arguments = self.kernel_size, self.reduce
        try:
            result = numcol.reduce_windows(
                image, *arguments, out=out and out.array, backend=backend, **self.options
            )
        except Exception as error:
            error.add_note(repr(self))
            raise
        check(result, values, *arguments, at=windows.sample(rng, most_taps), note=self, **self.options)
        assert out is None or out.intact(), f"stray writes by {self}"


def draw(rng, most=2000, least=0, rank=None, longest=9, **fixed):
    """A call whose image and result have at most `most` elements, and the larger about `least` or more.

    A window has up to `longest` taps along an axis, and fewer from three axes on. `fixed` sets fields of the
    `Call`, or its options; None leaves an option out.
    """
    if "layout" in fixed or "kernel_size" in fixed:
        rank = len(fixed.get("kernel_size") or [letter for letter in fixed["layout"] if letter not in "NGC"])
    rank = rank or pick(rng, [1, 1, 2, 2, 2, 2, 3, 3, 4])
    layout = fixed.pop("layout", None) or cases.draw_layout(rng, rank)
    reduce = fixed.pop("reduce", None) or pick(rng, REDUCTIONS)
    sources = [name for name in cases.DTYPES if reduce not in ORDERED or "complex" not in name]
    source = fixed.pop("source", None) or pick(
        rng, sources + ["float32", "float32", "float64", "uint8", "uint16"] * 4
    )
    longest = longest if rank < 3 else min(longest, max(3, round(longest ** (2 / rank))))
    kernel = fixed.pop("kernel_size", None) or tuple(
        min(longest, pick(rng, [1, 2, 3, 3, 5, *rng.integers(1, longest + 1, 4).tolist()]))
        for _ in range(rank)
    )
    fields = {
        "data": pick(rng, DATA),
        "strided": bool(rng.random() < 0.3),
        "out": pick(rng, [None, None, "dense", "strided"]),
    }
    fields |= {name: fixed.pop(name) for name in fields if name in fixed}
    modes = ("constant",) * 3 + cases.PAD_MODES
    stride, dilation = (
        tuple(pick(rng, [1, 1, 2, 2, 3, 5]) if odd else 1 for _ in kernel)
        for odd in rng.random(2) < (0.35, 0.25)
    )
    pads = tuple(tuple(pick(rng, [0, 0, 1, 2, size // 2, size, 11]) for _ in "ab") for size in kernel)
    options = {
        "layout": layout,
        "stride": stride,
        "dilation": dilation,
        "padding": pick(rng, [pads, pads, pads, "same", "same", pick(rng, cases.PADDING_NAMES)]),
        "pad_mode": pick(rng, modes) if rng.random() < 0.75 else tuple(pick(rng, modes) for _ in kernel),
    }
    options |= draw_options(rng, reduce, source, kernel, plain=0.2) | fixed
    options = {name: value for name, value in options.items() if value is not None}
    spatial = [letter for letter in layout if letter not in "NGC"]
    free = {letter: int(rng.integers(1, 20 if letter in spatial else 5)) for letter in layout}

    def build():
        sizes, padding = dict(free), options.get("padding", 0)
        steps = np.broadcast_to(options.get("dilation", 1), rank).tolist()
        for at, letter in enumerate(spatial):
            pad = padding[at] if isinstance(padding, tuple | list) else 0 if padding == "valid" else padding
            if not isinstance(pad, str):
                room = int(np.broadcast_to(pad, 2).sum())
                sizes[letter] = max(sizes[letter], steps[at] * (kernel[at] - 1) + 1 - room)
        call = Call(tuple(sizes.values()), source, kernel, reduce, dict(options), **fields)
        return call, max(math.prod(call.shape), math.prod(call.windows.shape))

    wanted = least and math.exp(rng.uniform(math.log(least), math.log(most)))
    call, elements = build()
    while elements < wanted:
        letter = pick(rng, [*layout, *spatial, *spatial, spatial[-1]])
        free[letter] += 1 + int(free[letter] * rng.random())
        call, elements = build()
    while elements > most and (
        max(free.values()) > 1 or ("padding" not in fixed and options["padding"] != "same")
    ):
        if max(free.values()) == 1:  # the padding or the window alone is too large
            options["padding"], free = "same", {letter: int(rng.integers(1, 9)) for letter in layout}
        letter = pick(rng, layout)
        free[letter] = max(free[letter] * 3 // 4, 1)
        call, elements = build()
    return call
