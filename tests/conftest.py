"""Which backends a test runs on, and the environment that every test starts from."""

import collections
import functools
import gc
import os
import re
import shutil
import tempfile
import zlib

import numba
import numpy as np
import pytest

import numcol

pytest.register_assert_rewrite("tests.support")
pytest_plugins = "tests.support.gpu_arrays", "tests.support.processes", "tests.support.torch_fixtures"

SIMULATING = bool(numba.config.ENABLE_CUDASIM)


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests on arrays past 2**31 elements")
    parser.addoption(
        "--geometries", type=int, default=0, help="how many tests/differential draws for each backend"
    )
    parser.addoption(
        "--sweep", type=int, default=0, help="how many calls tests/real_sizes draws for each backend"
    )
    parser.addoption("--all-of-scipy", action="store_true", help="run all of SciPy's tests of its filters")
    parser.addoption("--seed", type=int, default=0, help="other seeds make those draw others")


def pytest_configure(config):
    os.environ.pop("NUMCOL_BACKEND", None)
    os.environ.pop("NUMCOL_SIMULATE", None)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU
    if not os.environ.get("NUMCOL_CACHE_DIR"):  # workers and subprocesses inherit it, and share the kernels
        directory = os.environ["NUMCOL_CACHE_DIR"] = tempfile.mkdtemp(prefix="numcol-tests-")
        config.add_cleanup(functools.partial(shutil.rmtree, directory, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()) or re.search(r"\[.*(cuda|\bgpu\b)", item.name):
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("huge") and not config.getoption("--huge"):
            item.add_marker(pytest.mark.skip(reason="needs --huge"))


def pytest_collection_finish():
    """Compiling makes millions of objects, and each full collection that they cause walks over every test."""
    gc.freeze()
    gc.set_threshold(10_000, 10, 50)


def pytest_terminal_summary(terminalreporter, config):
    for option, what in ("--geometries", "geometries"), ("--sweep", "calls"):
        if config.getoption(option):
            counts = collections.Counter()
            for report in terminalreporter.getreports("passed"):
                for name, each in report.user_properties:
                    counts.update(each if name == what else {})
            terminalreporter.section(f"{what} that agree with the references")
            for name, count in sorted(counts.items()):
                terminalreporter.line(f"{count:7} {name}")


@functools.cache
def _why_no_gpu():
    if SIMULATING:
        return "NUMBA_ENABLE_CUDASIM is set"
    try:
        numcol.im2col([1], 1, backend="cuda")
    except numcol.BackendError as error:
        return str(error)
    return None


def _need_gpu():
    if reason := _why_no_gpu():
        stop = pytest.fail if os.environ.get("NUMCOL_REQUIRE_GPU") == "1" else pytest.skip
        stop(f"needs a GPU: {reason}")


@pytest.fixture(scope="session")
def gpu():
    """For tests that need a real GPU. Without one they skip, or fail under NUMCOL_REQUIRE_GPU=1."""
    _need_gpu()


@pytest.fixture(params=["cpu", "cuda"] if SIMULATING else ["cpu", "simulator", "cuda"])
def backend(request):
    """Each backend's name. Under NUMBA_ENABLE_CUDASIM=1 the simulator runs once, as "cuda"."""
    if request.param == "cuda" and not SIMULATING:
        _need_gpu()
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def compiled_backend(request):
    """The CPU and a real GPU: for sizes that the simulator would take minutes over."""
    if request.param == "cuda":
        _need_gpu()
    return request.param


@pytest.fixture
def simulated(backend):
    """Whether `backend` is the simulator, which manages a few thousand elements a second."""
    return backend == "simulator" or (backend == "cuda" and SIMULATING)


@pytest.fixture
def most(simulated):
    """How many products one convolution may have."""
    return 250 if simulated else 50_000


@pytest.fixture
def rounds(backend):
    """How many geometries a test of convolution draws. A GPU may compile for each one."""
    return 25 if backend == "cpu" else 2


@pytest.fixture
def rng(request):
    """Seeded by the test's name and parameters, so each backend meets other cases, the same in every run."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
