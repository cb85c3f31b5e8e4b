"""The inputs may be of any library, lie in memory in any way, and be empty."""

import numpy as np
import pytest

from tests.support.cases import assert_same_bits, assert_same_values, whole_numbers
from tests.support.memory_layouts import READABLE, WRITABLE


@pytest.mark.parametrize("store", READABLE.values(), ids=READABLE)
def test_any_memory_layout(backend, call, store):
    for arrays, expected in call.twice(store):
        before = [np.array(array) for array in arrays.values()]
        result = call(arrays, backend=backend)
        assert_same_values(result, expected)
        assert type(result) is np.ndarray and result.flags.carray
        for array, values in zip(arrays.values(), before, strict=True):
            assert_same_bits(np.asarray(array), values)
            assert not np.shares_memory(result, array)


def test_one_layout_after_another_at_a_size_for_vectors_and_threads(rng, compiled_backend, call_at):
    call = call_at("large")
    values = call.draw()
    expected = call.expected(values)
    start = whole_numbers(rng, expected.shape)
    for name, store in WRITABLE.items():
        out = call(
            {key: store(each) for key, each in values.items()}, out=store(start), backend=compiled_backend
        )
        assert np.array_equal(out, call.expected_in(start, expected)), name


@pytest.mark.parametrize("index", [np.s_[..., :1], np.s_[:1], np.s_[:1, :1]], ids=["last", "first", "two"])
def test_broadcast_inputs(backend, call, index):
    def broadcast(values):
        return np.broadcast_to(values[index] if values.ndim > 1 else values[:1], values.shape)

    for arrays, _ in call.twice(broadcast):
        assert_same_values(call(arrays, backend=backend), call.expected(arrays))


def test_a_result_does_not_change_with_the_next_call(backend, call):
    results = [(call(arrays, backend=backend), expected) for arrays, expected in call.twice()]
    for result, expected in results:
        assert_same_values(result, expected)


@pytest.mark.parametrize("empty", ["batch", "channels", "filters"])
def test_an_empty_axis_gives_an_empty_result_or_sums_of_nothing(backend, simulated, call_at, empty):
    call = call_at("tiny" if simulated else "usual", rounds=2 - simulated, **{empty: 0})
    for arrays, expected in call.twice():
        assert_same_values(call(arrays, backend=backend), expected)
        start = np.full_like(expected, 99)
        out = call(arrays, out=start.copy(), backend=backend)
        assert_same_values(out, call.expected_in(start, expected))


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_kind_and_device_are_kept(kind, call_at, name):
    call = call_at(kind.size)
    for arrays, expected in call.twice(kind.put):
        first, before = arrays[call.first], kind.get(arrays[call.first]).copy()
        result = call(arrays, backend=name)
        assert (type(result), kind.place(result)) == (type(first), kind.place(first))
        assert_same_values(kind.get(result), expected)
        assert_same_bits(kind.get(first), before)


def test_an_empty_batch_of_any_kind(kind, call_at):
    call = call_at(kind.size, batch=0)
    for arrays, expected in call.twice(kind.put):
        result = call(arrays)
        assert (type(result), tuple(result.shape)) == (type(arrays[call.first]), expected.shape)
        if expected.size:
            assert_same_values(kind.get(result), expected)


def test_other_arrays_may_be_of_another_kind_on_the_same_device(kind, call_at):
    """The first array decides the result's kind."""
    call = call_at(kind.size)
    values = call.draw()
    for odd in values:
        for arrays in (
            {name: kind.put(each) if name == odd else each for name, each in values.items()},
            {name: each if name == odd else kind.put(each) for name, each in values.items()},
        ):
            here = {name: type(array) is np.ndarray for name, array in arrays.items()}
            apart = [
                name
                for name in here
                if here[name] != here[call.first] and name not in call.operation.anywhere
            ]
            if kind.on_gpu and apart:
                with pytest.raises(ValueError, match=apart[0]) as caught:
                    call(arrays)
                assert "cuda:0" in str(caught.value) and "cpu" in str(caught.value)
            else:
                result = call(arrays)
                assert type(result) is type(arrays[call.first])
                assert_same_values(result if here[call.first] else kind.get(result), call.expected(values))


def test_tensors_in_pytorchs_channels_last_format(backend, call):
    torch = pytest.importorskip("torch")

    def put(values):
        tensor = torch.tensor(values)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    for arrays, expected in call.twice(put):
        assert_same_values(call(arrays, backend=backend).numpy(), expected)


def test_jax_arrays_on_every_backend(backend, call):
    jax = pytest.importorskip("jax")
    cpu = jax.devices("cpu")[0]
    for arrays, expected in call.twice(lambda values: jax.device_put(values, cpu)):
        result = call(arrays, backend=backend)
        assert result.devices() == {cpu}
        assert_same_values(np.asarray(result), expected)
