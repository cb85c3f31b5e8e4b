"""SciPy's own tests of its filters, as it installs them, with numcol's functions in place of its own.

Each compiles kernels, so conftest.py keeps a seeded slice of them unless `--all-of-scipy` is given.
"""

import contextlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from numcol.compat import ndimage

scipy = pytest.importorskip("scipy", minversion="1.17")
theirs, array_api = map(importlib.import_module, ("scipy.ndimage", "scipy._lib._array_api"))


def not_offered(name):
    def skip(*arguments, **options):
        pytest.skip(f"numcol has no {name}")

    skip.__name__ = name
    return skip


@contextlib.contextmanager
def without_hypothesis():
    """One of the tests needs it."""
    stand_in = mock.Mock(given=lambda **strategies: pytest.mark.skip(reason="needs Hypothesis"))
    names = ["hypothesis", "hypothesis.extra", "hypothesis.extra.numpy"]
    missing = [] if importlib.util.find_spec(names[0]) else names
    sys.modules.update(dict.fromkeys(missing, stand_in))
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


def their_tests():
    """SciPy's decorators look each function up in a table of its own, to choose among array libraries."""
    functions = {name: getattr(ndimage, name, not_offered(name)) for name in theirs.__all__}
    spec = importlib.util.find_spec("scipy.ndimage.tests.test_filters")
    module = importlib.util.module_from_spec(spec)
    with (
        without_hypothesis(),
        mock.patch.object(scipy, "ndimage", SimpleNamespace(**vars(theirs) | functions)),
        mock.patch.object(array_api, "make_xp_test_case", lambda *functions: lambda test: test),
        mock.patch.object(
            array_api,
            "make_xp_pytest_param",
            lambda first, *rest: pytest.param(first, *rest, id=first.__name__),
        ),
    ):
        spec.loader.exec_module(module)
    assert module.ndimage.median_filter is ndimage.median_filter
    return {name: value for name, value in vars(module).items() if name.lower().startswith("test")}


@pytest.fixture
def xp():
    return array_api.array_namespace(np.empty(0))


@pytest.fixture
def num_parallel_threads():
    return 1


globals().update(their_tests())
