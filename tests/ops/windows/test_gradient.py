"""reduce_windows_grad against the plain NumPy reference."""

import ml_dtypes
import numpy as np
import pytest

import numcol
from tests.support import windows_reference as reference
from tests.support.cases import Guarded, pick, whole_numbers

REDUCTIONS = "sum", "mean", "min", "max"


def check(rng, image, kernel_size, reduce, backend="cpu", strided=False, dtype="float64", **options):
    geometry = {
        name: options[name] for name in options.keys() - {"pad_value", "footprint", "skipna", "min_count"}
    }
    grad = whole_numbers(rng, reference.Windows(image.shape, kernel_size, **geometry).shape, dtype)
    out = Guarded(rng, np.full(image.shape, 77, dtype), strided)
    arrays = (Guarded(rng, each, strided).array for each in (grad, image))
    numcol.reduce_windows_grad(*arrays, kernel_size, reduce, out=out.array, backend=backend, **options)
    expected = reference.reduce_windows_grad(grad, image, kernel_size, reduce, **options)
    tolerance = (reduce == "mean") * (1e-11 if dtype == "float64" else 1e-4)
    note = f"{image.shape} {image.dtype} {kernel_size} {reduce} {options}"
    np.testing.assert_allclose(out.array, expected, tolerance, tolerance, err_msg=note)
    assert out.intact(), note


def check_random(rng, backend, **fixed):
    source = pick(rng, ["float32", "float32", "float64", "uint8", "float16"])
    call = reference.draw(rng, source=source, dtype=None, return_indices=None, **fixed)
    image, dtype = reference.draw_image(rng, call.shape, source, call.data), pick(rng, ["float32", "float64"])
    check(rng, image, call.kernel_size, call.reduce, backend, call.strided, dtype, **call.options)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_random_calls(reduce, backend, simulated, rng, request):
    for _ in range(8 if request.config.getoption("--sweep") else 1):
        check_random(
            rng, backend, reduce=reduce, **{"most": 30, "longest": 3} if simulated else {"most": 2000}
        )


@pytest.mark.parametrize(
    ("shape", "kernel", "reduce", "options"),
    [
        ((131, 129), (3, 3), "max", {"stride": 2, "padding": 1}),  # partial cells
        ((3, 97, 64), (3, 2), "mean", {"stride": (2, 3), "padding": 1, "layout": "CHW"}),
        ((150, 120), (13, 11), "mean", {"padding": "same"}),  # a box sum of shares
        ((40, 33), (13, 11), "mean", {"footprint": np.tri(13, 11, 4, bool), "padding": 3}),
        ((40, 33), (13, 11), "sum", {"footprint": np.tri(13, 11, 4, bool), "stride": (1, 2)}),
        ((20, 9), (3, 4), "mean", {"skipna": True, "min_count": 11, "padding": 2, "pad_value": 1}),
        ((20, 9), (3, 4), "min", {"padding": 12, "pad_mode": ("wrap", "reflect"), "dilation": 2}),
        ((300,), (256,), "max", {"padding": 3, "min_count": 256}),  # one tap more than a byte numbers
        ((200,), (3,), "max", {"stride": 7, "dilation": 30}),  # as columns
    ],
)
def test_each_route(shape, kernel, reduce, options, compiled_backend, rng):
    image = reference.draw_image(rng, shape, "float32", "ties")
    image[rng.random(shape) < 0.05] = np.nan
    check(rng, image, kernel, reduce, compiled_backend, dtype="float32", **options)


def test_the_work_is_that_of_the_reduction():
    """Visiting every tap of a window for each pixel, or every pixel of the padding, would take hours."""
    signal, far = np.zeros(3_000_000, np.float32), 2**40
    assert (numcol.reduce_windows_grad([3e6], signal, signal.size, "mean") == 1).all()
    assert numcol.reduce_windows_grad([1, 2], signal, signal.size - 1, "sum")[[0, 1, -1]].tolist() == [
        1,
        3,
        2,
    ]
    spread = numcol.reduce_windows_grad(
        [1, 2, 4], [0, 0, 0], 2, "sum", stride=far, padding=far, pad_mode="edge"
    )
    assert spread.tolist() == [4, 2, 8]


@pytest.mark.parametrize(
    ("grad", "reduce", "dtype", "expected"),
    [
        (np.uint8([200, 200]), "sum", None, np.uint64([200, 400, 200])),
        (np.int16([200, 200]), "sum", "uint8", np.uint8([200, 255, 200])),
        (np.int8([1, 2]), "mean", None, np.float64([0.5, 1.5, 1])),
        (np.array([1, 2], ml_dtypes.bfloat16), "max", None, np.array([0, 3, 0], ml_dtypes.bfloat16)),
        (np.complex64([1j, 2]), "mean", None, np.complex64([0.5j, 1 + 0.5j, 1])),
        (np.float32([1, 2]), "min", "complex128", np.complex128([1, 0, 2])),
        (np.float32([np.nan, np.inf]), "min", None, np.float32([np.nan, 0, np.inf])),
    ],
)
def test_dtypes(grad, reduce, dtype, expected):
    result = numcol.reduce_windows_grad(grad, np.uint8([1, 5, 2]), 2, reduce, dtype=dtype)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (ValueError, r"grad must have the shape .* \(3,\)", (np.ones(4), np.ones(4), 2, "sum"), {}),
        (ValueError, "reduce must be", (np.ones(3), np.ones(4), 2, "median"), {}),
        (TypeError, "real image", (np.ones(3), np.ones(4, complex), 2, "max"), {}),
        (TypeError, "must be complex", (np.ones(3, complex), np.ones(4), 2, "sum"), {"dtype": float}),
        (TypeError, "grad must", (np.array(["a"] * 3), np.ones(4), 2, "sum"), {}),
        (ValueError, "footprint must have", (np.ones(3), np.ones(4), 2, "sum"), {"footprint": [1, 0, 1]}),
    ],
)  # fmt: skip
def test_refusals(error, message, arguments, options):
    with pytest.raises(error, match=message):
        numcol.reduce_windows_grad(*arguments, **options)


@pytest.mark.parametrize("pad_mode", ["constant", "reflect", "wrap"])
@pytest.mark.parametrize(("reduce", "stride"), [("max", 2), ("mean", 1), ("sum", 5)])
def test_dask(reduce, stride, pad_mode, rng):
    da = pytest.importorskip("dask.array")
    image, options = rng.standard_normal((2, 90)), {"stride": stride, "padding": 3, "pad_mode": pad_mode}
    grad = rng.standard_normal(reference.Windows(image.shape, (4,), layout="CT", **options).shape)
    lazy = numcol.reduce_windows_grad(
        da.from_array(grad, (1, 10 // stride)),
        da.from_array(image, (2, 17)),
        4,
        reduce,
        layout="CT",
        **options,
    )
    assert lazy.numblocks[1] > 5
    expected = reference.reduce_windows_grad(grad, image, (4,), reduce, layout="CT", **options)
    np.testing.assert_allclose(lazy.compute(scheduler="sync"), expected, atol=1e-12)
