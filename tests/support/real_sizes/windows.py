"""Functions of windows as users call them, drawn at random, and their check on a sample of the windows."""

import dataclasses
import math

import numpy as np
import torch

import numcol
from tests.support import windows_reference as reference
from tests.support.cases import pick
from tests.support.real_sizes import draws
from tests.support.real_sizes.tensors import STYLES, Placed, dtype_of

KINDS = "filter", "median", "pooling", "gradient", "function", "filter", "median"
_SAMPLED_TAPS = 1 << 21
_SOURCES = ("float32", "uint8", "uint16") * 8 + ("float16", "bfloat16", "float64", "int16") * 2 + draws.DTYPES
_WIDTHS = {
    1: (2, 3, 5, 16, 31, 64, 101, 500),
    2: (2, 3, 3, 3, 4, 5, 5, 7, 9, 11, 15, 21, 31, 64, 101),
    3: (2, 3, 3, 5, 7, 11),
}
_POOLS = (
    (2, 2, 0),
    (2, 2, 0),
    (3, 2, 1),
    (3, 2, 0),
    (3, 1, 1),
    (5, 1, 2),
    (4, 4, 0),
    (7, 7, 0),
    (2, 2, "cover"),
)


def _range(w):
    return w.max() - w.min()


def _brighter(w):
    count = 0
    for tap in w.flat:
        if tap > w.flat[w.size // 2]:
            count += 1
    return count


def _nearest_above(w, level):
    return np.where(w > level, w, w.max()).min()


# Each with its twin, which has a row of taps for each window. None rounds, so any dtype must agree exactly.
_FUNCTIONS = {
    "range": (_range, lambda taps: taps.max(1) - taps.min(1)),
    "brighter": (_brighter, lambda taps: (taps > taps[:, [taps.shape[1] // 2]]).sum(1)),
    "argmax": (lambda w: w.argmax(), lambda taps: taps.argmax(1)),
    "nearest above": (
        _nearest_above,
        lambda taps, level: np.where(taps > level[:, None], taps, taps.max(1, keepdims=True)).min(1),
    ),
}


@dataclasses.dataclass(frozen=True)
class Family:
    """Calls that differ only in their images' sizes and values, and so mostly share their kernels."""

    kind: str
    name: str  # of the reduction or the function
    source: str
    kernel: tuple
    geometry: dict
    options: dict
    styles: tuple  # of the image, and of `out`

    def shape(self, rng, most_elements, most_taps):
        is_layer = self.kind in ("pooling", "gradient") and "N" in self.geometry["layout"]
        elements = min(most_elements, most_taps / math.prod(self.kernel))
        return draws.image_shape(rng, self.kernel, self.geometry, elements, is_layer)


def _geometry(rng, kind):
    rank = pick(rng, [1, 2, 2, 2, 2, 3])
    if kind == "pooling" or (kind == "gradient" and rng.random() < 0.6):
        width, stride, padding = pick(rng, _POOLS)
        layout = pick(rng, ["NC{}", "N{}C"]).format("DHW"[-rank:])
        return (width,) * rank, {"layout": layout, "stride": stride, "padding": padding, "dilation": 1}
    widths = _WIDTHS[rank][: -2 if kind in ("function", "gradient") else None]
    kernel = (
        (pick(rng, widths),) * rank
        if rng.random() < 0.8
        else tuple(pick(rng, (1, *widths)) for _ in range(rank))
    )
    return kernel, draws.filter_geometry(rng, kernel)


def draw_family(rng, kind):
    kernel, geometry = _geometry(rng, kind)
    names = {
        "filter": reference.REDUCTIONS[:6],
        "median": ("median", "median", "quantile"),
        "function": list(_FUNCTIONS),
    }
    name = pick(rng, names.get(kind, ("max", "max", "mean", "mean", "min", "sum")))
    sources = {
        "function": ("float32", "float32", "float64", "uint8", "uint16", "int32"),
        "gradient": ("float32", "float32", "float16", "bfloat16", "float64"),
        "pooling": (*draws.COMMON, "float32", "float64", "uint8", "int8"),
    }.get(kind, [each for each in _SOURCES if name not in reference.ORDERED or "complex" not in each])
    source = pick(rng, sources)
    options = reference.draw_options(rng, name, source, kernel, plain=0.4)
    if kind == "function":
        options = {"pad_value": pick(rng, [0, 1])}
    elif kind == "gradient":
        options = {key: value for key, value in options.items() if key not in ("dtype", "return_indices")}
    elif not hasattr(torch, options.get("dtype", "bool")):
        del options["dtype"]
    styles = tuple(pick(rng, STYLES) if rng.random() < 0.2 else "dense" for _ in range(2))
    return Family(kind, name, source, kernel, geometry, options, styles)


def _to_numpy(tensor):
    raw = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).cpu().numpy()
    return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


class Trial:
    """One call of a family."""

    def __init__(self, rng, family, shape, place):
        self.rng, self.family, self.place, self.note = rng, family, place, f"{shape} of {family}"
        self.windows = reference.Windows(shape, family.kernel, **family.geometry)
        self.at, self.keywords = self.windows.sample(rng, _SAMPLED_TAPS), family.geometry | family.options
        data = pick(rng, reference.DATA[: 4 if family.kind == "function" else None])
        self.values = reference.draw_image(rng, shape, family.source, data)
        self.image = self._given(self.values, family.styles[0])

    def _given(self, values, style):
        dtype = dtype_of(values.dtype.name)
        tensor = torch.from_numpy(values.reshape(-1).view(np.uint8)).view(dtype).reshape(values.shape)
        return Placed(self.rng, values.shape, dtype, self.place.device, style, tensor).filled()

    def _results(self, function, arguments, shape, dtype, **more):
        """Calls twice, on an `out` of ones and then of zeros: an element that is not written then differs."""
        out = Placed(
            self.rng, shape, dtype_of(np.dtype(dtype).name), self.place.device, self.family.styles[1]
        )
        found = []
        for tensor in (make() for make in (out.filled, out.cleared)):
            try:
                result = function(*arguments, out=tensor, backend=self.place.backend, **self.keywords, **more)
            except Exception as error:
                error.add_note(self.note)
                raise
            found.append([_to_numpy(each) for each in (result if type(result) is tuple else [result])])
        for first, second in zip(*found, strict=True):
            assert first.tobytes() == second.tobytes(), f"unwritten or unsteady elements in {self.note}"
        out.assert_no_stray_writes(self.note)
        return found[0] if len(found[0]) > 1 else found[0][0]

    def _reduction(self):
        family = self.family
        dtype = family.options.get("dtype") or reference.default_dtype(family.name, family.source)
        arguments = family.kernel, family.name
        result = self._results(numcol.reduce_windows, (self.image, *arguments), self.windows.shape, dtype)
        reference.check(result, self.values, *arguments, at=self.at, note=self.note, **self.keywords)

    def _gradient(self):
        """Only the sampled windows have a gradient, so that every pixel can be checked."""
        family, grad = self.family, np.zeros(self.windows.shape, self.family.source)
        grad.reshape(-1)[self.at] = self.rng.integers(1, 8, len(self.at))
        arguments = family.kernel, family.name
        given = self._given(grad, family.styles[1]), self.image, *arguments
        result = self._results(numcol.reduce_windows_grad, given, self.values.shape, family.source)
        exact = reference.reduce_windows_grad(grad, self.values, *arguments, at=self.at, **self.keywords)
        slack = exact * (family.name == "mean") * (1e-12 if family.source == "float64" else 1e-5)
        self._assert_agrees(result.ravel(), reference.Exact(exact.ravel(), slack.ravel()))

    def _function(self):
        family, (function, twin) = self.family, _FUNCTIONS[self.family.name]
        levels = [self.rng.choice(self.values.ravel(), self.windows.shape[-1:])] * (
            function is _nearest_above
        )
        taps = reference.gathered(self.values, self.windows.pixels(self.at)[0], family.options["pad_value"])
        exact = twin(taps, *(level[self.at % len(level)] for level in levels))
        operands = tuple(self._given(level, "dense") for level in levels)
        arguments = function, self.image, family.kernel
        result = self._results(
            numcol.map_windows, arguments, self.windows.shape, exact.dtype, operands=operands
        )
        self._assert_agrees(result.ravel()[self.at], reference.Exact(exact))

    def _assert_agrees(self, actual, exact):
        wrong = np.flatnonzero(~reference.agrees(actual, exact))
        assert not wrong.size, f"{actual[wrong]} for {exact.value[wrong]}, at {wrong}; {self.note}"

    def run(self):
        {"gradient": self._gradient, "function": self._function}.get(self.family.kind, self._reduction)()
