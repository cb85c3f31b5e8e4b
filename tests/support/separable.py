"""Separable convolution by its definition, in NumPy, and random calls to check against it."""

import functools
import math

import numpy as np

import numcol
from tests.support import conv_checks
from tests.support.cases import PAD_MODES, Guarded, draw_layout, pick
from tests.support.conv_problems import random_values
from tests.support.cpu.conv import placed


def _each(value, rank):
    return value if isinstance(value, tuple) else (value,) * rank


def _wide(values):
    values = np.asarray(values)
    return values.astype(
        np.int64 if values.dtype.kind in "biu" else complex if values.dtype.kind == "c" else float
    )


def conv_separable(
    image, weights, *, layout, stride=1, padding=0, dilation=1, pad_mode="constant", pad_value=0, flip=False
):
    """In 64 bits. `padding` is in numbers."""
    axes, values = [at for at, letter in enumerate(layout) if letter not in "NGC"], _wide(image)
    pads, modes, strides, dilations = (
        _each(each, len(axes)) for each in (padding, pad_mode, stride, dilation)
    )
    for axis, pad, mode in zip(axes, pads, modes, strict=True):
        widths = [_each(pad, 2) if at == axis else (0, 0) for at in range(values.ndim)]
        values = np.pad(values, widths, mode, **{"constant_values": pad_value} if mode == "constant" else {})
    for axis, taps, step, spacing in zip(axes, weights, strides, dilations, strict=True):
        taps = _wide([1] if taps is None else taps)[:: -1 if flip else 1]
        starts = np.arange(0, values.shape[axis] - (len(taps) - 1) * spacing, step)
        with np.errstate(invalid="ignore"):
            values = sum(
                weight * values.take(starts + tap * spacing, axis) for tap, weight in enumerate(taps)
            )
    return values


def draw(rng, most, longest=9, rank=None, dtype="float32", weight_dtype="float32", plain=0.7):
    """An image of about `most` pixels, weights and options. A share of the axes has `plain` steps."""
    rank = rank or pick(rng, [1, 2, 2, 2, 3, 3, 4])
    layout = draw_layout(rng, rank)
    sizes = {letter: pick(rng, [1, 2, 3, 3, 4, 19]) for letter in layout if letter in "NGC"}
    if math.prod(sizes.values()) > most // 4:
        sizes = dict.fromkeys(sizes, 2)
    side, axes = max(most / math.prod(sizes.values()), 2) ** (1 / rank), []
    for letter in layout:
        if letter not in "NGC":
            length = int(rng.integers(1, longest + 1)) if rng.random() < 0.85 else 0
            stride, dilation = (1, 1) if rng.random() < plain else rng.integers(1, 4, 2).tolist()
            span = (max(length, 1) - 1) * dilation + 1
            pads = pick(
                rng, [(0, 0), (span // 2, (span - 1) // 2), tuple(rng.integers(0, span + 2, 2).tolist())]
            )
            sizes[letter] = max(int(side * rng.uniform(0.4, 1.5)), span - sum(pads), 1)
            axes.append(
                (random_values(rng, length, weight_dtype) if length else None, stride, pads, dilation)
            )
    weights, stride, padding, dilation = zip(*axes, strict=True)
    options = {
        "layout": layout, "stride": stride, "padding": padding, "dilation": dilation,
        "pad_mode": pick(rng, [*PAD_MODES, "constant", tuple(pick(rng, PAD_MODES) for _ in axes)]),
        "pad_value": pick(rng, [0, 0, 1]), "flip": pick(rng, [False, True]),
    }  # fmt: skip
    return random_values(rng, [sizes[letter] for letter in layout], dtype), weights, options


def expect(image, weights, **options):
    """The exact result, and how far the roundings of the sums may take each element from it."""
    exact, given = conv_separable(image, weights, **options), [taps for taps in weights if taps is not None]
    if exact.dtype.kind == "i":
        return exact, 0
    is_double = {each.dtype.name for each in (image, *given)} & {"float64", "complex128"}
    share = (8 + 2 * math.sqrt(math.prod(map(len, given)))) * np.finfo("f8" if is_double else "f4").eps
    sizes = [taps if taps is None else np.nan_to_num(abs(_wide(taps)), posinf=0) for taps in weights]
    return exact, share * conv_separable(np.nan_to_num(abs(_wide(image)), posinf=0), sizes, **options)


def as_dense(image, weights, *, layout, **options):
    """The same through `conv`, with the outer product."""
    weight = functools.reduce(np.multiply.outer, [[True] if taps is None else taps for taps in weights])
    spatial = "".join(letter for letter in layout if letter not in "NGC")
    return numcol.conv(image, weight, layout=layout, weight_layout=spatial, **options)


def check(rng, image, weights, options, function=numcol.conv_separable, backend="cpu", dtype=None):
    """With the arrays in odd places, and with guard bands round the result."""
    exact, slack = expect(image, weights, **options)
    note = image.shape, image.dtype, [None if taps is None else len(taps) for taps in weights], options
    if backend == "cpu":
        image, weights = placed(rng, image), [taps if taps is None else placed(rng, taps) for taps in weights]
    result = function(image, weights, dtype=dtype, backend=backend, **options)
    conv_checks.assert_close(result, exact, slack, note)
    out = Guarded(rng, np.zeros_like(result), strided=rng.random() < 0.3)
    function(image, weights, out=out.array, backend=backend, **options)
    conv_checks.assert_close(out.array, exact, slack, note)
    assert out.intact(), note
    return result
