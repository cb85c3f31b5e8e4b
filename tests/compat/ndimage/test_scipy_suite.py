"""SciPy's own tests of its filters, as it installs them, with numcol's functions in place of its own.

Each compiles kernels, so conftest.py keeps a seeded slice of them unless `--all-of-scipy` is given.
"""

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


def listing(parametrize):
    """pytest warns of iterators."""
    return lambda names, values, **options: parametrize(names, list(values), **options)


def their_tests():
    functions = {name: getattr(ndimage, name, not_offered(name)) for name in theirs.__all__}
    spec = importlib.util.find_spec("scipy.ndimage.tests.test_filters")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scipy, "ndimage", SimpleNamespace(**vars(theirs) | functions))
        # These look each function up in a table of SciPy's, to choose among array libraries.
        patch.setattr(array_api, "make_xp_test_case", lambda *functions: lambda test: test)
        patch.setattr(array_api, "make_xp_pytest_param", lambda *row: pytest.param(*row, id=row[0].__name__))
        patch.setitem(vars(pytest.mark), "parametrize", listing(pytest.mark.parametrize))
        unseeded = pytest.mark.skip(
            reason="Hypothesis draws unseeded calls, and its deadline allows no compiling"
        )
        for name in "hypothesis", "hypothesis.extra", "hypothesis.extra.numpy":
            patch.setitem(sys.modules, name, mock.Mock(given=lambda **strategies: unseeded))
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
