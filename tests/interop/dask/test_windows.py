"""Functions of windows on Dask arrays: whatever the chunks, results equal the in-memory ones."""

import pickle

import numpy as np
import pytest

from numcol import map_windows, reduce_windows
from tests.interop.dask.test_chunks import _synchronous, chunked, computed, da, untouchable  # noqa: F401
from tests.support import cases
from tests.support.cases import assert_same_values, whole_numbers

WINDOW = {"kernel_size": (3, 4), "padding": ((2, 3), (4, 1)), "stride": (2, 1), "dilation": (1, 2)}
MODES = pytest.mark.parametrize("pad_mode", [*cases.PAD_MODES, ("wrap", "constant")], ids=str)


def assert_lazy_equals(lazy, expected):
    assert type(lazy) is tuple if type(expected) is tuple else type(lazy) is da.Array
    for each, values in zip(lazy, expected, strict=True) if type(lazy) is tuple else [(lazy, expected)]:
        assert_same_values(computed(each), values)


@MODES
def test_chunks_smaller_than_the_window(rng, pad_mode):
    image, options = whole_numbers(rng, (5, 7)), WINDOW | {"pad_mode": pad_mode, "pad_value": 7}
    for call in (
        lambda array: reduce_windows(array, reduce="sum", **options),
        lambda array: map_windows(lambda w: w[0, 0] - 2 * w[2, 3], array, **options),
    ):
        assert_lazy_equals(call(da.from_array(image, chunks=(1, 2))), call(image))


@pytest.mark.parametrize(
    "options",
    [
        {"reduce": "mean", "min_count": 5},
        {"reduce": "median", "skipna": True},
        {"reduce": "var", "ddof": 1, "footprint": np.arange(12).reshape(3, 4) % 3 > 0},
        {"reduce": "max"},
        {"reduce": "max", "return_indices": True},
        {"reduce": "min", "return_indices": True, "pad_mode": ("reflect", "constant"), "pad_value": 0},
    ],
    ids=lambda options: " ".join(options),
)
def test_padding_that_does_not_count_and_indices_are_the_whole_images(rng, options):
    image, options = whole_numbers(rng, (9, 11, 2), "float64"), WINDOW | options | {"layout": "HWC"}
    image[4, 5] = np.nan
    lazy, expected = (reduce_windows(array, **options) for array in (chunked(rng, image, 12), image))
    if options["reduce"] == "var":
        np.testing.assert_allclose(computed(lazy), expected, 1e-12)
    else:
        assert_lazy_equals(lazy, expected)


def test_tuples_of_images_and_of_results_with_operands(rng):
    first, second = whole_numbers(rng, (2, 8, 9)), rng.integers(0, 99, (2, 8, 9), np.uint8)
    full, row = whole_numbers(rng, (2, 8, 9)), whole_numbers(rng, (9,))

    def call(cut):
        return map_windows(
            lambda a, b, full, row, scale: (a[0, 0] * scale + full, b.min() > row),
            (cut(first), cut(second)), 3, padding=1, pad_value=50, layout="CHW",
            operands=(cut(full), row, 2.0), dtype=(np.float64, None),
        )  # fmt: skip

    assert_lazy_equals(call(lambda array: chunked(rng, array, 8)), call(np.asarray))


def test_a_graph_pickles_with_what_was_captured_at_the_call(rng):
    image, weights = whole_numbers(rng, (6, 8)), np.ones((2, 2), np.float32)

    def call(array):
        return map_windows(lambda w: np.sum(w * weights), array, 2)

    lazy, expected = da.from_array(image, chunks=4), call(image)
    before = call(lazy)
    weights *= 2
    after = call(lazy)
    assert before.name != after.name
    restored = pickle.loads(pytest.importorskip("cloudpickle").dumps((before, after)))
    assert_lazy_equals(restored, (expected, 2 * expected))


def test_a_bad_function_is_refused_at_the_call():
    with pytest.raises(IndexError, match="outside"):
        map_windows(lambda w: w[3, 0], untouchable(), 3)
    with pytest.raises(TypeError, match="must return a number"):
        map_windows(lambda w: w, untouchable(), 3)
