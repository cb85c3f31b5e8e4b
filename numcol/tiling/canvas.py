"""Sums patches in a band that moves down the first spatial axis, and writes the rows that it leaves behind.

So the memory is that of two rows of boxes, however long that axis is. The band has the padding too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numcol.core import dtypes, indexmath
from numcol.core.layout import SPATIAL_LETTERS
from numcol.core.window import WindowDim, explicit_window
from numcol.jit import arithmetic
from numcol.ops.columns.geometry import Windows
from numcol.ops.columns.operation import Col2im, Col2imSpec
from numcol.ops.conv.operation import Conv
from numcol.ops.conv.spec import ConvSpec, Options, as_epilogue
from numcol.runtime import dispatch
from numcol.runtime.arrays import Array
from numcol.tiling import means, views
from numcol.tiling.cutting import PLAIN, Box

_WIDEST = 16  # bytes in an element
_LEAST_FLOAT32_WEIGHT = 2.0**-60  # beside a largest of 1


def overlap(dims: Sequence[WindowDim]) -> int:
    """The most patches on one pixel."""
    return math.prod(
        min(
            dim.windows,
            indexmath.ceil_div(dim.kernel, dim.stride // math.gcd(dim.stride, dim.dilation)),
        )
        for dim in dims
    )


@functools.lru_cache(maxsize=64)
def accumulator(given: np.dtype, result: np.dtype, terms: int) -> np.dtype:
    """float32, unless the patches or the result have more digits, or so many roundings would add up."""
    wanted = result if dtypes.is_float(result) or dtypes.is_complex(result) else given
    least = dtypes.FLOAT64 if terms > dtypes.LONGEST_FLOAT32_SUM else dtypes.FLOAT32
    return functools.reduce(arithmetic.promote, (given, wanted), least)


def _can_overflow(given: np.dtype, sums: np.dtype) -> bool:
    """Whether the patches have the range of their sums."""
    real = dtypes.FLOAT32 if given.type.__name__ == "bfloat16" else dtypes.real_part(given)
    return real == dtypes.real_part(sums)


def _low_halves(integers: Array) -> Array:
    order = integers.dtype.str[0]
    halves = views.retyped(integers, np.dtype(f"{order}i4"))
    return views.restrided(halves, halves.shape, halves.strides, 4 * (order == ">"))


class Canvas:
    """Blends into `result`, whose axes are (N, G, C, *pixels). Its boxes must come in row-major order.

    A sum may overflow though its mean would not. Sums with *headroom* cannot, but are slower: so the CPU goes
    without until one is not finite. A GPU starts with it, since looking would make the host wait.
    """

    def __init__(
        self, result: Array, dims: Sequence[WindowDim], extents: Sequence[int], tapers: Any, given: np.dtype,
        channels_last: bool, backend: Any, on_cpu: bool,
    ) -> None:  # fmt: skip
        """`tapers` has a factor of the weights for each axis, or is one array if they have none."""
        self.result, self.dims, self.backend, self.channels_last = result, dims, backend, channels_last
        given, wanted, first = dtypes.native(given), dtypes.native(result.dtype), dims[0]
        self.terms, layout = overlap(dims), "NGC" + SPATIAL_LETTERS[: len(dims)]
        self.windows = Windows(*explicit_window(dims, padded=False), layout, "N G C *L *K")
        dtype = accumulator(given, wanted, self.terms)
        if isinstance(tapers, np.ndarray):
            tapers = np.ldexp(tapers, -np.frexp(np.abs(tapers).max())[1])  # exact, and the mean is the same
            if np.abs(tapers).min(initial=1, where=tapers != 0) < _LEAST_FLOAT32_WEIGHT:
                dtype = arithmetic.promote(dtype, dtypes.FLOAT64)
        self.tapers, self.zeros = tapers, views.from_host(np.zeros(_WIDEST, np.uint8), result)
        lengths = [max(_reach(dim, dim.windows), dim.before + dim.size) for dim in dims]
        lengths[0] = min(lengths[0], 2 * max(_reach(first, extents[1]), extents[1] * first.stride))
        self.shape = extents[0], *result.shape[1:PLAIN], *lengths
        risky = self.terms > 1 and _can_overflow(given, dtype)
        self.watchful = risky and on_cpu
        self._prepare(*(self._headroom(dtype) if risky and not on_cpu else (dtype, 1.0)))
        self.lows: Array | None = None
        if all(kind in (dtypes.INT64, dtypes.UINT64) for kind in (given, wanted)):
            self.lows = _band(self.shape, dtype, channels_last, result)
            self.mean = means.of_long_integers(given, self.terms)
        self.images, self.top, self.filled, self.written = range(0), 0, 0, 0

    def _headroom(self, dtype: np.dtype) -> tuple[np.dtype, float]:
        """A wider dtype, or failing that a factor for the weights."""
        wider = arithmetic.promote(dtype, dtypes.FLOAT64)
        return wider, 1.0 if wider != dtype else 0.5 ** (self.terms.bit_length() + 1)

    def _prepare(self, dtype: np.dtype, factor: float) -> None:
        """The bands and the weights, for sums of that dtype."""
        real, result, tapers = dtypes.real_part(dtype), self.result, self.tapers
        self.one = views.from_host(np.ones((), dtype), result)
        self.real_one = views.retyped(self.one, real)
        self.sums, self.mean = _band(self.shape, dtype, self.channels_last, result), means.of_floats(dtype)
        self.shares: Array | None = None
        self.weights: np.ndarray | None
        if isinstance(tapers, np.ndarray):
            self.weights = (tapers * factor).astype(real)
            self.shares = _band((1, 1, 1, *self.shape[PLAIN:]), real, False, result)
            return
        tapers = [tapers[0] * factor, *tapers[1:]]
        even = all((taper == 1).all() for taper in tapers)
        self.weights = None if even else functools.reduce(np.multiply.outer, tapers).astype(real)
        down, *others = (axis_shares(*both).astype(real) for both in zip(self.dims, tapers, strict=True))
        self.down = views.from_host(down, result)
        self.across = views.from_host(functools.reduce(np.multiply.outer, others, np.ones((), real)), result)

    def _gain_headroom(self) -> None:
        dtype, factor = self._headroom(self.sums.dtype)
        self.watchful, before = False, self._bands
        self._prepare(dtype, factor)
        for bands in zip(before, self._bands, strict=True):
            old, new = (self._rows(band, self.top, self.filled).numpy() for band in bands)
            new[...] = old
            for part in (new.real, new.imag) if np.iscomplexobj(new) else (new,):
                with np.errstate(all="ignore"):
                    part *= factor

    @property
    def _bands(self) -> list[Array]:
        """The sums come first, and any shares last."""
        sums = [views.cut(band, 0, 0, len(self.images)) for band in (self.sums, self.lows) if band]
        return sums if self.shares is None else [*sums, self.shares]

    def add(self, box: Box, patches: Array) -> None:
        """`patches` is (N, G, C, *windows, *taps)."""
        if box.images != self.images:
            self.finish()
            self.images, self.top, self.filled, self.written = box.images, 0, 0, 0
        start, filled = box.windows[0].start * self.dims[0].stride, self.filled
        self._make_room(start, start + _reach(self.dims[0], len(box.windows[0])))
        sums = self._under(box, self._bands[0])
        if self.watchful:
            values = sums.numpy().swapaxes(0, PLAIN)
            before = values[: max(filled - start, 0)].copy("K")  # the other rows are zero
        self._add_to(sums, patches)
        if self.watchful and not np.isfinite(values).all():
            values[: len(before)], values[len(before) :] = before, 0
            self._gain_headroom()
            self._add_to(self._under(box, self._bands[0]), patches)
        if self.lows:
            self._add_to(self._under(box, self._bands[1]), _low_halves(patches))
        if self.shares:
            ones = views.restrided(self.real_one, (1, 1, 1, *patches.shape[PLAIN:]), [0] * len(patches.shape))
            self._add_to(self._under(box, self.shares), ones)

    def _under(self, box: Box, band: Array) -> Array:
        for axis, (dim, windows) in enumerate(zip(self.dims, box.windows, strict=True), PLAIN):
            at = windows.start * dim.stride - (self.top if axis == PLAIN else 0)
            band = views.cut(band, axis, at, at + _reach(dim, len(windows)))
        return band

    def _add_to(self, sums: Array, entries: Array) -> None:
        spec = Col2imSpec(sums.shape, "sum", self.windows, accumulate=True)
        given = [entries] if self.weights is None else [entries, self.weights]
        dispatch.run(Col2im, spec, given, None, sums, self.backend)

    def _make_room(self, start: int, stop: int) -> None:
        """For the places from `start` to `stop` along the first axis. Earlier ones are complete."""
        if stop > self.top + self.sums.shape[PLAIN]:
            self._write(start)
            for band in self._bands if self.filled > start else ():
                views.copy(
                    self._rows(band, start, self.filled), views.cut(band, PLAIN, 0, self.filled - start)
                )
            self.top, self.filled = start, max(start, self.filled)
        for band in self._bands if stop > self.filled else ():
            self._clear(self._rows(band, self.filled, stop))
        self.filled = max(self.filled, stop)

    def _clear(self, array: Array) -> None:
        zero = views.retyped(self.zeros, dtypes.native(array.dtype))
        views.copy(views.restrided(zero, array.shape, [0] * len(array.shape)), array)

    def _rows(self, band: Array, start: int, stop: int) -> Array:
        return views.cut(band, PLAIN, start - self.top, stop - self.top)

    def finish(self) -> None:
        if self.images:
            self._write(self.dims[0].before + self.dims[0].size)

    def _write(self, stop: int) -> None:
        """The result's rows, up to a place."""
        first, result = self.dims[0], views.cut(self.result, 0, self.images.start, self.images.stop)
        covered, end = (
            min(max(place - first.before, self.written), first.size)
            for place in (min(stop, self.filled), stop)
        )
        if covered > self.written:
            self._divide(self.written, covered, views.cut(result, PLAIN, self.written, covered))
        if end > covered:
            self._clear(views.cut(result, PLAIN, covered, end))
        self.written = end

    def _divide(self, start: int, stop: int, target: Array) -> None:
        bands = [
            self._rows(band, start + self.dims[0].before, stop + self.dims[0].before) for band in self._bands
        ]
        for axis, dim in enumerate(self.dims[1:], PLAIN + 1):
            bands = [views.cut(band, axis, dim.before, dim.before + dim.size) for band in bands]
        if self.shares is None:
            down = views.cut(self.down, 0, start, stop)
            others = len(self.dims) - 1
            shares = (
                views.restrided(down, down.shape + (1,) * others, down.strides + (0,) * others),
                self.across,
            )
        else:
            shares = (
                views.restrided(bands[-1], bands[-1].shape[PLAIN:], bands[-1].strides[PLAIN:]),
                self.real_one,
            )
        # Element by element: a convolution with the number one, for its epilogue and its rounding.
        spatial = SPATIAL_LETTERS[: len(self.dims)]
        one = views.restrided(self.one, [1] * len(spatial), [0] * len(spatial))
        options = Options(1, 0, 1, 1, "NC" + spatial, spatial, "constant", False, None, False)
        spec = ConvSpec(options, as_epilogue(self.mean))
        for group in range(target.shape[1]):
            out, sums, *lows = (
                views.in_order(views.cut(array, 1, group, group + 1), "NGC" + spatial, "NC" + spatial)
                for array in (target, *bands[: 2 if self.lows else 1])
            )
            dispatch.run(Conv, spec, [sums, one, None, *shares, *lows], None, out, self.backend)


def _reach(dim: WindowDim, windows: int) -> int:
    return indexmath.reach(windows, dim.kernel, dim.stride, dim.dilation)


def axis_shares(dim: WindowDim, taper: np.ndarray) -> np.ndarray:
    """The sum of the weights on each pixel of one axis."""
    shares = np.zeros(max(_reach(dim, dim.windows), dim.before + dim.size))
    for tap, weight in enumerate(taper):
        shares[tap * dim.dilation :: dim.stride][: dim.windows] += weight
    return shares[dim.before :][: dim.size]


def _band(shape: tuple[int, ...], dtype: np.dtype, channels_last: bool, like: Array) -> Array:
    """Its rows lie one after the other in memory, so that some can be copied over others in one piece."""
    letters = "NGC" + SPATIAL_LETTERS[: len(shape) - PLAIN]
    stored = "ANG" + (letters[4:] + "C" if channels_last else "C" + letters[4:])
    memory = views.scratch(tuple(shape[letters.index(letter)] for letter in stored), dtype, like)
    return views.in_order(memory, stored, letters)
