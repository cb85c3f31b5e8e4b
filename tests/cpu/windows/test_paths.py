"""The CPU's paths for functions of windows, against the reference and at several sizes."""

import operator

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import numcol
from numcol.cpu.windows import boxes, tile
from numcol.runtime import dispatch
from tests.support import windows_reference as reference
from tests.support.cases import Guarded, fenced, pick
from tests.support.windows_reference import disk


def same(pad_mode, **options):
    return {"padding": "same", "pad_mode": pad_mode, **options}


# path, dtype, layout, window, reduction, options
CALLS = [
    ("stencil", "float32", "HW", (3, 3), "max", same("constant")),
    ("stencil", "uint8", "HWC", (3, 3), "mean", same("reflect", dtype="uint8")),
    ("stencil", "uint8", "NHW", (2, 2), "min", {"stride": 2}),
    ("stencil", "float16", "NHWC", (3, 3), "max", same("constant", stride=2, return_indices=True)),
    ("stencil", "float64", "W", (4,), "var", same("wrap", stride=7, dilation=3)),
    ("stencil", "float32", "HW", (5, 5), "median", same("symmetric")),
    ("stencil", "int16", "DHW", (3, 2, 3), "quantile", same("edge", q=0.3)),
    ("stencil", "float32", "HW", (3, 4), "median", same("constant", skipna=True, min_count=7)),
    ("boxes", "uint8", "HW", (21, 37), "var", same("edge", dtype="float32")),
    ("boxes", "uint16", "DHW", (7, 5, 7), "mean", same("constant", dilation=(2, 1, 1))),
    ("boxes", "float32", "HW", (17, 23), "sum", same("reflect")),
    ("boxes", "float32", "HWC", (6, 9), "std", same("symmetric", ddof=1)),
    ("boxes", "int8", "DHW", (4, 9, 11), "min", same(("wrap", "constant", "edge"), stride=(1, 2, 2))),
    ("boxes", "float64", "HW", (9, 12), "var", same("constant", skipna=True, dilation=(3, 2))),
    ("boxes", "float32", "HW", (7, 19), "max", same("constant", skipna=True, min_count=120)),
    ("boxes", "float32", "WHC", (11, 13), "min", same("constant", return_indices=True, dilation=(1, 2))),
    ("boxes", "uint64", "HW", (15, 14), "max", same("wrap", return_indices=True, stride=(1, 2))),
    ("boxes", "complex64", "HW", (30, 1), "var", same("wrap")),
    ("boxes", "float64", "W", (2003,), "mean", same("constant", skipna=True)),
    ("boxes", "float64", "WC", (2500,), "max", same("reflect")),
    ("runs", "uint8", "HW", (15, 15), "max", same("constant", footprint=disk((15, 15)))),
    ("runs", "float32", "HW", (13, 21), "var", same("edge", footprint=disk((13, 21)), stride=(1, 2))),
    ("runs", "float32", "DHW", (3, 5, 17), "min", same("constant", footprint=disk((3, 5, 17)), min_count=99)),
    ("runs", "int16", "HWC", (9, 19), "max", same("reflect", footprint=disk((9, 19)), return_indices=True)),
    ("histogram", "uint8", "HW", (11, 15), "median", same("edge")),
    ("histogram", "int8", "NHWC", (18, 20), "quantile", same("reflect", q=0.9, dtype="float32")),
    ("histogram", "uint8", "HW", (130, 2), "median", same("constant", pad_value=255)),
    ("ranks", "float32", "HW", (11, 14), "median", same("reflect")),
    ("ranks", "uint16", "DHW", (5, 5, 5), "median", same("constant", stride=(1, 2, 1))),
    ("ranks", "float64", "HWC", (9, 9), "quantile", same("wrap", q=0.2, skipna=True, footprint=disk((9, 9)))),
    ("ranks", "int64", "W", (150,), "quantile", same("symmetric", q=1, dilation=2)),
]  # fmt: skip


def shapes(rng, layout, kernel):
    """Rows shorter than a vector, whole vectors, and several tiles. A window must fit twice."""
    windows = dict(zip([letter for letter in layout if letter not in "NC"], kernel, strict=True))
    for row in 0, 1, 16, 64, int(rng.integers(130, 300)):
        sizes = {letter: 2 * size + int(rng.integers(0, 9)) for letter, size in windows.items()}
        sizes[list(windows)[-1]] = max(row, kernel[-1] * 3 + row % 7) if row != 1 else kernel[-1] + 1
        yield tuple(sizes.get(letter, 3) for letter in layout)


@pytest.mark.parametrize(("path", "dtype", "layout", "kernel", "reduce", "options"), CALLS)
def test_a_path_is_right_and_keeps_to_its_memory(taken, path, dtype, layout, kernel, reduce, options):
    rng, options = np.random.default_rng(len(layout) + sum(kernel)), {"layout": layout, **options}
    for shape in shapes(rng, layout, kernel):
        image = reference.draw_image(rng, shape, dtype, pick(rng, reference.DATA))
        first = numcol.reduce_windows(fenced(image, False), kernel, reduce, backend="cpu", **options)
        geometry = {name: options[name] for name in ("stride", "dilation", "padding") if name in options}
        windows = reference.Windows(shape, kernel, layout=layout, **geometry)
        reference.check(first, image, kernel, reduce, at=windows.sample(rng, 1 << 18), note=shape, **options)
        dispatch.forget_plans()  # other tiles must agree in every window
        values = first[0] if "return_indices" in options else first
        out = Guarded(rng, np.zeros_like(values))
        again = numcol.reduce_windows(
            fenced(image, True), kernel, reduce, out=out.array, backend="cpu", **options
        )
        if kernel[-1] < 1000:
            np.testing.assert_array_equal(again, first)
        assert out.intact()
    assert path in taken


@pytest.mark.parametrize(
    ("dtype", "kernel", "reduce"),
    [("float32", 3, "min"), ("uint8", 9, "sum"), ("uint8", 13, "median"), ("int32", 13, "median")],
)
def test_an_image_in_another_order_than_its_result(taken, dtype, kernel, reduce):
    rng = np.random.default_rng(0)
    for shape in (20, 15), (150, 70):
        image = np.asfortranarray(reference.draw_image(rng, shape, dtype))
        reference.check(numcol.reduce_windows(image, kernel, reduce, backend="cpu"), image, kernel, reduce)


@pytest.mark.parametrize(
    ("dtype", "taps", "options"),
    [
        ("float64", 20, same("reflect", q=0.3)),
        ("float16", 23, same("constant", q=1, pad_value=2)),
        ("int8", 70, {"q": 0.5, "dtype": "float32"}),
    ],
)
def test_long_rows_keep_their_windows_sorted(taken, dtype, taps, options):
    rng, options = np.random.default_rng(0), {"layout": "NW", **options}
    for data in reference.DATA:
        image = reference.draw_image(rng, (2, int(rng.integers(66 * taps, 200 * taps))), dtype, data)
        found = numcol.reduce_windows(fenced(image, True), taps, "quantile", backend="cpu", **options)
        reference.check(found, image, taps, "quantile", **options)
    assert set(taken) == {"insertion"}


def _steps_to_fall(w, limit):
    steps, value = 0, w[1, 1]
    while value > limit:
        value, steps = value - abs(w[steps % 3, 0]) - 0.25, steps + 1
    return steps


def test_idle_lanes_neither_hang_nor_fault(taken):
    """They hold noise, on which the loop would go on for ever, and the index would be out of range."""
    rng = np.random.default_rng(0)
    for width in 3, 10, 70, 300:
        image = rng.integers(0, 3, (9, width)).astype(np.float32)
        limit, windows = rng.random(width - 2, np.float32), sliding_window_view(image, (3, 3))
        expected = [[*map(_steps_to_fall, row, limit)] for row in windows]
        assert (
            numcol.map_windows(_steps_to_fall, image, 3, operands=(limit,), backend="cpu").tolist()
            == expected
        )
        found = numcol.map_windows(lambda w: w[int(w[0, 0]), 2], image, 3, backend="cpu")
        assert found.tolist() == [[w[int(w[0, 0]), 2] for w in row] for row in windows]
    assert set(taken) == {"stencil"}


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
def test_narrowed_integers_keep_their_values(taken, dtype):
    def mixed(w):
        wide = np.int64(w[0]) * -3 + np.int64(w[1]) - 200
        wrapped = np.uint64(w[1] & 63) - np.uint64(w[2] & 127)
        return (
            wide,
            wrapped,
            wrapped < 9,
            min(wide, w[2] - np.int32(7)),
            (w[0] > w[1]) * 200 + (w[1] > w[2]) * 100,
        )

    image = reference.draw_image(np.random.default_rng(0), (500,), dtype, "huge")
    with np.errstate(over="ignore"):
        expected = [mixed(w) for w in sliding_window_view(image, 3)]
    for at, found in enumerate(numcol.map_windows(mixed, image, 3, backend="cpu")):
        assert found.tolist() == [*map(operator.itemgetter(at), expected)]


def test_another_size_compiles_nothing():
    def compiled(shape):
        for kernel, reduce in (3, "max"), (9, "mean"), (11, "median"):
            numcol.reduce_windows(np.ones(shape, np.float32), kernel, reduce, **same("edge"), backend="cpu")
        return tile._compiled.cache_info().currsize

    assert compiled((200, 300)) == compiled((531, 277))


@pytest.mark.parametrize("reduce", ["sum", "var"])
def test_bits_do_not_depend_on_the_threads(monkeypatch, reduce):
    image, found = np.random.default_rng(0).random((700, 900), np.float32), set()
    for threads in 1, 64:
        monkeypatch.setattr("numcol.cpu.runtime.threads.available", lambda threads=threads: threads)
        dispatch.forget_plans()
        found.add(numcol.reduce_windows(image, 13, reduce, backend="cpu").tobytes())
    dispatch.forget_plans()
    assert len(found) == 1


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "WCNH"])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 3, "pad_value": 1.5, "dilation": (1, 2)},
        {"padding": ((9, 0), (0, 9)), "stride": (1, 2), "skipna": True, "min_count": 4},
    ],
)
def test_scattered_gradients(taken, layout, options):
    rng, options = np.random.default_rng(0), {"layout": layout, **options}
    for sizes in {"N": 2, "C": 19, "H": 13, "W": 21}, {"N": 17, "C": 1, "H": 12, "W": 14}:
        image = reference.draw_image(rng, tuple(map(sizes.get, layout)), "float64", "non-finite")
        grad = rng.random(numcol.reduce_windows(image, (6, 7), "min", **options).shape)
        out = fenced(np.full_like(image, np.nan), True)
        numcol.reduce_windows_grad(grad, image, (6, 7), "min", out=out, backend="cpu", **options)
        np.testing.assert_allclose(out, reference.reduce_windows_grad(grad, image, (6, 7), "min", **options))
    assert "scatter" in taken


@pytest.mark.parametrize(
    ("dtype", "kernel", "reduce", "options"),
    [
        ("float32", (9, 15), "var", same("reflect")),
        ("uint8", (12, 3, 7), "sum", same("wrap", stride=(5, 1, 1))),
        ("float64", (8, 21), "max", same("constant", skipna=True, return_indices=True)),
    ],
)
def test_tiles_that_are_shorter_than_the_window(taken, monkeypatch, dtype, kernel, reduce, options):
    monkeypatch.setattr(boxes, "_MOST_RING_BYTES", 0)
    monkeypatch.setattr(boxes, "_method", boxes._method.__wrapped__)
    rng = np.random.default_rng(0)
    for rows in 2, 9, 40:
        image = reference.draw_image(rng, (rows, *[5] * (len(kernel) - 2), 70), dtype, "spikes")
        found = numcol.reduce_windows(image, kernel, reduce, backend="cpu", **options)
        reference.check(found, image, kernel, reduce, **options)
    assert "boxes" in taken
