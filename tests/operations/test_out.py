"""`out` may lie in memory in any way and overlap any input. One that cannot serve is refused, untouched."""

import re

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tests.support.cases import Guarded, assert_same_values, whole_numbers
from tests.support.memory_layouts import WRITABLE


@pytest.mark.parametrize("store", WRITABLE.values(), ids=WRITABLE)
def test_any_memory_layout(rng, backend, call, store):
    for arrays, expected in call.twice():
        start = whole_numbers(rng, expected.shape)
        out = store(start)
        assert call(arrays, out=out, backend=backend) is out
        np.testing.assert_array_equal(out, call.expected_in(start, expected))


def test_nothing_round_it_is_written_and_nothing_in_it_is_read(rng, backend, call):
    for arrays, expected in call.twice():
        start = np.full_like(expected, 99 if call.operation.accumulates else np.nan)
        out = Guarded(rng, start)
        call(arrays, out=out.array, backend=backend)
        assert_same_values(out.array, call.expected_in(start, expected))
        assert out.intact()


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_any_kind(rng, mutable_kind, call_at, name):
    call = call_at(mutable_kind.size)
    for arrays, expected in call.twice(mutable_kind.put):
        start = whole_numbers(rng, expected.shape, call.dtype)
        out = mutable_kind.put(start)
        assert call(arrays, out=out, backend=name) is out
        assert_same_values(mutable_kind.get(out), call.expected_in(start, expected))


@pytest.mark.parametrize("where", ["same start", "one further", "middle", "last element"])
def test_it_may_overlap_any_input(backend, call, where):
    values = call.draw()
    expected = call.expected(values)
    offset = {"same start": 0, "one further": 1, "middle": expected.size // 2}.get(where, expected.size - 1)
    call(values, out=np.zeros_like(expected), backend=backend)  # what this leaves in a cache must not serve
    for name, array in values.items():
        block = np.zeros(offset + array.size + expected.size, call.dtype)
        moved, out = (
            block[offset:][: array.size].reshape(array.shape),
            block[: expected.size].reshape(expected.shape),
        )
        moved[...] = array
        after = call.expected_in(out, expected)
        assert_same_values(call(values | {name: moved}, out=out, backend=backend), after, name)


def _read_only(array):
    array.flags.writeable = False
    return array


BAD_OUTS = {
    "shape": (lambda out: out[1:], ValueError, "shape {shape}; got {shorter}"),
    "flat": (np.ravel, ValueError, "shape"),
    "read-only": (lambda out: _read_only(out[...]), ValueError, "read-only"),
    "broadcast": (lambda out: as_strided(out, strides=(0,) * out.ndim), ValueError, "strides"),
    "sliding": (lambda out: as_strided(out, strides=(out.itemsize,) * out.ndim), ValueError, "strides"),
    "list": (np.ndarray.tolist, TypeError, "list"),
    "masked": (np.ma.array, TypeError, "mask"),
    "objects": (lambda out: out.astype(object), TypeError, "object"),
}


@pytest.mark.parametrize(("spoil", "error", "words"), BAD_OUTS.values(), ids=BAD_OUTS)
def test_a_bad_one_is_refused(compiled_backend, call_at, spoil, error, words):
    call = call_at("usual")
    for arrays, expected in call.twice():
        out = call(arrays, out=np.zeros_like(expected), backend=compiled_backend)
        out[...] = -1
        message = re.escape(words.format(shape=out.shape, shorter=out[1:].shape))
        with pytest.raises(error, match=f"out.*{message}"):
            call(arrays, out=spoil(out), backend=compiled_backend)
        assert (out == -1).all()


def test_it_must_have_the_results_dtype(call_at, operation):
    call = call_at("usual")
    takes_dtype = any(name == "dtype" for name, *_ in operation.mistakes) or call.first == "cols"
    for arrays, expected in call.twice():
        out = np.full(expected.shape, -1, np.int32)
        with pytest.raises(TypeError, match=r"out.*float32.*int32"):
            call(arrays, out=out, **{"dtype": "float32"} if takes_dtype else {})
        assert (out == -1).all()


def test_a_jax_array_is_refused(call_at):
    jax = pytest.importorskip("jax")
    call, cpu = call_at("usual"), jax.devices("cpu")[0]
    for arrays, expected in call.twice(lambda values: jax.device_put(values, cpu)):
        out = jax.device_put(np.zeros_like(expected), cpu)
        with pytest.raises(TypeError, match=r"out.*immutable"):
            call(arrays, out=out)
        assert not out.any()


def test_it_must_be_on_the_inputs_device(gpu, mutable, call_at):
    call = call_at("unaligned")
    for put_inputs, put_out, get_out in (
        (mutable.put, np.copy, np.asarray),
        (np.copy, mutable.put, mutable.get),
    ):
        for arrays, expected in call.twice(put_inputs):
            out = put_out(np.zeros_like(expected))
            with pytest.raises(ValueError, match=r"out.*cuda:0") as caught:
                call(arrays, out=out)
            assert "cpu" in str(caught.value)
            assert not get_out(out).any()
