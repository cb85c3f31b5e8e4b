"""reduce_windows_grad against the plain NumPy reference."""

import numpy as np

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
