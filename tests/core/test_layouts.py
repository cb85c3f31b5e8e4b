"""What `layout` and `order` mean, what they default to, and how they go wrong."""

import re

import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases
from tests.support.cases import assert_same_bits


@pytest.mark.parametrize(
    ("shape", "kernel_size", "layout", "expected"),
    [
        ((9,), 3, None, (3, 7)),
        ((6, 7), 3, None, (9, 20)),
        ((2, 5, 9), (3,), None, (2, 15, 7)),
        ((4, 5, 6), (3, 3, 3), None, (27, 24)),
        ((2, 5, 6, 7), 3, None, (2, 45, 20)),
        ((3, 3, 4, 5), (2, 2, 2, 2), None, (16, 48)),
        ((2, 5, 4, 5, 6), 3, None, (2, 135, 24)),
        ((5, 9), 3, "CT", (15, 7)),
        ((2, 9), 3, "NT", (2, 3, 7)),
        ((6, 7, 5), 3, "HWC", (20, 45)),
        ((6, 7, 1), 3, "HWC", (20, 9)),
        ((4, 2, 6, 7, 5), 3, "GNHWC", (2, 4, 20, 45)),
        ((2, 6, 7, 4, 5), 3, "NHWGC", (2, 4, 20, 45)),
        ((2, 6, 7, 5, 4), 3, "NHWCG", (2, 4, 45, 20)),
    ],
)
def test_default_layouts_and_orders(shape, kernel_size, layout, expected):
    cols = im2col(np.zeros(shape, np.float32), kernel_size, layout=layout)
    assert cols.shape == expected
    assert col2im(cols, shape, kernel_size, layout=layout).shape == shape


@pytest.mark.parametrize(
    ("order", "axes", "shape"),
    [
        ("N (C K) L", "ncijyx", (2, 18, 6)),
        ("N L (K C)", "nyxijc", (2, 6, 18)),
        ("(C K) (N L)", "cijnyx", (18, 12)),
        ("G (N L) (K C)", "nyxijc", (1, 12, 18)),
        ("(N L) *K C", "nyxijc", (12, 2, 3, 3)),
        ("N C *L *K", "ncyxij", (2, 3, 3, 2, 2, 3)),
        ("(N C K L)", "ncijyx", (216,)),
        ("  N(C K)L ", "ncijyx", (2, 18, 6)),
    ],
)
def test_orders_against_sliding_window_view(rng, backend, order, axes, shape):
    image = cases.whole_numbers(rng, (2, 3, 4, 4))
    views = np.lib.stride_tricks.sliding_window_view(image, (2, 3), axis=(2, 3))
    expected = np.einsum(f"ncyxij->{axes}", views).reshape(shape)
    assert_same_bits(im2col(image, (2, 3), order=order, backend=backend), expected)


def test_flip_reverses_the_taps_and_not_the_windows(backend):
    cols = im2col(np.arange(6).reshape(2, 3), 2, order="L K", flip=True, backend=backend)
    assert cols.tolist() == [[4, 3, 1, 0], [5, 4, 2, 1]]


@pytest.mark.parametrize("kernel_size", [3, (3, 3)])
def test_an_ambiguous_image_gets_the_choices(kernel_size):
    with pytest.raises(ValueError, match=r'\(8, 8, 3\).*ambiguous.*"HWC".*"CHW"'):
        im2col(np.zeros((8, 8, 3)), kernel_size)


@pytest.mark.parametrize(
    "layout", ["", "nchw", "NCH", "NCDHW", "NCHH", "NNHW", "NC H", "NC12", "NCHÉ", "NCHW\n"]
)
def test_bad_layouts(layout):
    with pytest.raises(ValueError, match=f"layout.*{re.escape(repr(layout))}"):
        im2col(np.zeros((2, 3, 4, 5)), 2, layout=layout)


@pytest.mark.parametrize(
    ("shape", "kernel_size", "layout"),
    [
        ((2, 3), 1, "NC"),
        ((1,) * 7, 1, "ABDEFHW"),
        ((1,) * 9, 1, None),
        ((), 1, None),
        ((4, 4, 4), (2, 2), "DHW"),
    ],
)
def test_a_wrong_number_of_spatial_axes(shape, kernel_size, layout):
    with pytest.raises(ValueError, match="spatial axes"):
        im2col(np.zeros(shape), kernel_size, layout=layout)


@pytest.mark.parametrize(
    "order",
    [
        "", "N C K", "N C L", "N K L", "C K L", "N C K L L", "N C K *K L", "N G G C K L", "N C K L H",
        "n c k l", "N (C K L", "N C K) L", "N ((C K) L)", "N () C K L", "*N C K L", "N C K L*",
        "N C **K L", "N, C, K, L",
    ],
)  # fmt: skip
def test_bad_orders(order):
    message = f"order.*{re.escape(repr(order))}"
    with pytest.raises(ValueError, match=message):
        im2col(np.zeros((2, 3, 4, 5)), 2, order=order)
    with pytest.raises(ValueError, match=message):
        col2im(np.zeros((2, 12, 12)), (2, 3, 4, 5), 2, order=order)
