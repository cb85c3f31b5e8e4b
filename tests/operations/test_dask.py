"""A Dask array in first place gives a lazy result, where the operation has one. Any other is refused."""

import numpy as np
import pytest

from tests.support.cases import assert_same_values

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

IN_MEMORY = r"{}.* must be in memory.*compute\(\)"


@pytest.fixture
def call(call_at):
    with dask.config.set(scheduler="synchronous"):
        yield call_at("usual")


@pytest.fixture
def reads():
    """One entry for each block that has been computed."""
    return []


@pytest.fixture
def chunked(reads):
    def put(values):
        def read(block):
            reads.append(block.shape)
            return block

        halves = da.from_array(values, chunks=[-(-size // 2) for size in values.shape])
        return halves.map_blocks(read, meta=values[(slice(0),) * values.ndim], name=f"read-{id(values)}")

    return put


def test_the_first_array(call, chunked, reads):
    for arrays, expected in call.twice():
        call(arrays)  # what this leaves in a cache must not serve
        lazy = arrays | {call.first: chunked(arrays[call.first])}
        reads.clear()
        if call.operation.lazy:
            result = call(lazy)
            assert (type(result), result.shape, result.dtype) == (da.Array, expected.shape, expected.dtype)
            with pytest.raises(TypeError, match="out cannot receive a lazy result"):
                call(lazy, out=np.zeros_like(expected))
            assert not reads
            assert_same_values(result.compute(), expected)
        else:
            with pytest.raises(TypeError, match=IN_MEMORY.format(call.first)):
                call(lazy)
            assert not reads


def test_any_other_beside_one_in_memory(call, chunked, reads):
    arrays = call.draw()
    out = call(arrays)
    for name, values in [*list(arrays.items())[1:], ("out", out)]:
        with pytest.raises(TypeError, match=IN_MEMORY.format(name)):
            call(arrays, **{name: chunked(values)})
    assert not reads


def test_a_delayed_value_is_no_array(call):
    arrays = call.draw()
    with pytest.raises(TypeError, match=IN_MEMORY.format(call.first)):
        call(arrays | {call.first: dask.delayed(arrays[call.first])})
