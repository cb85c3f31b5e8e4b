"""im2col and col2im need little memory besides their result."""

import tracemalloc

import numpy as np
import pytest

import numcol


def peak_bytes(function, *arguments, **options):
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("layout", "pad_mode"), [("NCHW", "constant"), ("NHWC", "reflect")])
def test_extra_memory_is_under_a_twentieth_of_the_result(layout, pad_mode):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "layout": layout, "pad_mode": pad_mode}

    def peaks(side):
        image = np.ones([{"N": 1, "C": 4}.get(letter, side) for letter in layout], np.float32)
        cols, forward = peak_bytes(numcol.im2col, image, **options)
        _, back = peak_bytes(numcol.col2im, cols, image.shape, reduce="mean", **options)
        _, into = peak_bytes(numcol.im2col, image, out=cols, **options)
        return forward / cols.nbytes, back / image.nbytes, into / cols.nbytes

    peaks(300)  # the compiler's memory does not count
    assert peaks(2050) == pytest.approx((1, 1, 0), abs=0.05)
