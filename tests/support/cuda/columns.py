"""Checks of one call of the GPU's im2col or col2im against the reference."""

import numcol
from tests.support import cases, reference


def check_im2col(rng, case, dtype, backend):
    image = cases.random_bits(rng, case.shape, dtype)
    expected = reference.fast_im2col(image, **case.options, pad_value=5)
    actual = numcol.im2col(image, **case.options, pad_value=5, backend=backend)
    cases.assert_same_bits(actual, expected, (case, dtype))


def check_col2im(rng, case, dtype, backend, **options):
    cols = cases.whole_numbers(rng, case.cols_shape, dtype)
    expected = reference.rounded(reference.fast_col2im(cols, case.shape, **case.options, **options), dtype)
    actual = numcol.col2im(cols, case.shape, **case.options, **options, dtype=dtype, backend=backend)
    cases.assert_same_values(actual, expected, (case, dtype), roundings=1)
