"""The argument names the backend, else `use_backend`, else NUMCOL_BACKEND, else the data's device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from numcol import BackendError, available_backends, use_backend
from tests.support.cases import assert_same_values


@pytest.fixture
def chosen(call_at, monkeypatch):
    """Makes a call, and names its backend. Results do not show that, so the simulator is set up to refuse."""
    call = call_at("usual")
    monkeypatch.setenv("NUMCOL_SIMULATE", "no such GPU")

    def run(**options):
        try:
            call.check(**options)
        except ValueError as error:
            if "NUMCOL_SIMULATE" in str(error):
                return "simulator"
            raise
        return "cpu"

    return run


def test_argument_then_block_then_variable_then_auto(chosen, monkeypatch):
    assert chosen() == "cpu"
    monkeypatch.setenv("NUMCOL_BACKEND", "simulator")
    assert chosen() == "simulator"
    assert chosen(backend="auto") == chosen(backend="cpu") == "cpu"
    for name in "cpu", "auto":
        with use_backend(name):
            assert chosen() == "cpu"
            assert chosen(backend="simulator") == "simulator"
    monkeypatch.setenv("NUMCOL_BACKEND", "")
    assert chosen() == "cpu"
    with use_backend("simulator"):
        assert chosen() == "simulator"
    assert chosen() == "cpu"


def test_each_way_to_name_a_backend_runs_it(backend, call, monkeypatch):
    call.check(backend=backend)
    with use_backend(backend):
        call.check()
    monkeypatch.setenv("NUMCOL_BACKEND", backend)
    call.check()


def test_an_unknown_name_in_the_variable_is_refused(call_at, monkeypatch):
    call = call_at("usual")
    call.check()
    monkeypatch.setenv("NUMCOL_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"NUMCOL_BACKEND.*'gpu'"):
        call(call.draw())


def test_a_missing_gpu_is_an_error_and_no_fallback(call_at):
    if "cuda" in available_backends():
        pytest.skip("needs a machine without a GPU")
    call = call_at("usual")
    for arrays, expected in call.twice():
        out = np.full_like(expected, -1)
        with pytest.raises(BackendError):
            call(arrays, out=out, backend="cuda")
        with use_backend("cuda"), pytest.raises(BackendError):
            call(arrays, out=out)
        assert (out == -1).all()


def test_calls_from_threads(kind, call_at):
    call = call_at(kind.size, rounds=4 if kind.size == "tiny" else 16)
    given, expected = zip(*call.twice(kind.put), strict=True)
    call(given[0])
    with ThreadPoolExecutor(4) as pool:  # new threads, which have no CUDA context yet
        for result, values in zip(pool.map(call, given), expected, strict=True):
            assert_same_values(kind.get(result), values)
