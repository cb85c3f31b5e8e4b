"""Which of SciPy's tests run, and which are expected to fail."""

import random
import re

import pytest

_MOST_OF_A_TEST = 5  # of its parameters, in the slice
_ROUNDS = "integer results round to nearest, where SciPy truncates"
# docs/ndimage.rst lists each of these.
DIFFERENCES = {
    r"test_generic_filter01\[u?int": _ROUNDS,
    "test_uniform_filter1d_roundoff_errors": _ROUNDS,
    "test_multiple_modes_sequentially": "a filter over several axes rounds once, not after each axis",
    "test_gaussian_filter_float16": "float16 works, where SciPy raises",
}


def pytest_configure(config):
    for name in "skip_xp_backends", "xfail_xp_backends", "uses_xp_capabilities":
        config.addinivalue_line("markers", f"{name}: SciPy's, for other array libraries than NumPy")


def pytest_collection_modifyitems(config, items):
    tests = {}
    for item in (each for each in items if "test_scipy_suite.py::" in each.nodeid):
        tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
        for pattern, reason in DIFFERENCES.items():
            if re.match(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    if not config.getoption("--all-of-scipy"):
        shuffled = random.Random(config.getoption("--seed")).sample
        left_out = {item for each in tests.values() for item in shuffled(each, len(each))[_MOST_OF_A_TEST:]}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
