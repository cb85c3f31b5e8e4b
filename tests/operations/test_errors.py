"""Bad input gets the right kind of error, which names the argument, and leaves `out` as it was."""

import numpy as np
import pytest

from tests.support.mistakes import label
from tests.support.operations import OPERATIONS, Call


def assert_refused(call, name, value, error, words):
    arrays = call.draw()
    out = call(arrays)
    for _ in range(2):
        call(arrays, out=out)  # 3.0 and True must not pass for the 3 and 1 of a call that is remembered
        out[...] = -1
        with pytest.raises(error, match=name) as caught:
            call(arrays, out=out, **{name: value})
        assert words in str(caught.value)
        assert (out == -1).all()


@pytest.mark.parametrize(
    ("row", "name", "value", "error", "words"),
    [(row, *mistake) for row, operation in OPERATIONS.items() for mistake in operation.mistakes],
    ids=label,
)
def test_bad_arguments(rng, row, name, value, error, words):
    assert_refused(Call(rng, OPERATIONS[row], "plain"), name, value, error, words)


NO_NUMBERS = {
    "masked": (lambda shape: np.ma.ones(shape, np.float32), TypeError, "mask"),
    "objects": (lambda shape: np.zeros(shape, object), TypeError, "object"),
    "strings": (lambda shape: np.zeros(shape, "U1"), TypeError, "U1"),
    "dates": (lambda shape: np.zeros(shape, "M8[s]"), TypeError, "datetime64"),
    "records": (lambda shape: np.zeros(shape, "i4,i4"), TypeError, ""),
    "ragged": (lambda shape: [[1, 2], [3]], ValueError, ""),
}


@pytest.mark.parametrize(("make", "error", "words"), NO_NUMBERS.values(), ids=NO_NUMBERS)
def test_each_array_must_be_plain_numbers(call_at, make, error, words):
    call = call_at("plain")
    for name, shape in call.shapes.items():
        assert_refused(call, name, make(shape), error, words)


def test_none_is_no_array(call_at):
    call = call_at("plain")
    assert_refused(call, call.first, None, TypeError, "")
