"""`generic_filter` compiles its function where it can, and otherwise says why it cannot."""

import ctypes

import numba
import numpy as np
import pytest

import numcol
from numcol.compat.ndimage import generic_filter
from tests.support.compat.ndimage_cases import Case, random_image

pytestmark = pytest.mark.filterwarnings("error:generic_filter")
RING = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 1]])


def second_least(buffer):
    buffer.sort()
    return buffer[1]


@pytest.mark.parametrize(
    "options",
    [
        {"function": lambda buffer: buffer[2] - buffer[5] + len(buffer)},  # in float64, so it does not wrap
        {"function": np.dot, "extra_arguments": (np.arange(7) / 20,)},
        {"function": np.std, "extra_keywords": {"ddof": 1}},
        {"function": second_least},
        {"function": np.amax},
    ],
)
def test_compiled_functions(rng, options):
    image = random_image(rng, (5, 6), "uint8")
    case = Case("generic_filter", image, options | {"footprint": RING, "origin": (1, 0)}, "float64")
    case.check(case.run())


@pytest.mark.parametrize("function", [np.nansum, np.nanmedian])
def test_functions_that_skip_nans(rng, function):
    image = np.where(rng.random((6, 7)) < 0.6, np.nan, rng.random((6, 7)))
    case = Case(
        "generic_filter", image, {"function": function, "size": 2, "mode": "constant", "cval": np.nan}
    )
    case.check(case.run())


def test_a_captured_value_may_change():
    def scaled(buffer):
        return gain * buffer[0]

    for gain in 2.0, 3.0:
        assert generic_filter([1.0, 2.0], scaled, 1).tolist() == [gain, 2 * gain]


def test_a_function_with_a_state_sees_the_windows_in_order(rng):
    def record(buffer, seen):
        seen[len(seen)] = buffer.tolist()
        return len(seen)

    case = Case("generic_filter", random_image(rng, (4, 2, 5), "int16"), {"function": record})
    ours, theirs, options = {}, {}, {"footprint": RING, "axes": (0, 2), "mode": "mirror"}
    with pytest.warns(RuntimeWarning, match="from Python.*of type dict") as caught:
        result = case.run(extra_arguments=(ours,), **options)
    case._replace(options=case.options | options | {"extra_arguments": (theirs,)}).check(result)
    assert ours == theirs and caught[0].filename.endswith("ndimage_cases.py")


def test_a_function_that_numba_refuses_runs_in_python():
    with pytest.warns(RuntimeWarning, match="cannot be compiled"):
        assert generic_filter([1, 20, 300], lambda buffer: len(f"{buffer[0]:.0f}"), 2).tolist() == [1, 1, 2]


def test_its_exception_leaves_the_output_as_it_was():
    out = np.zeros(3)
    with pytest.raises(KeyError), pytest.warns(RuntimeWarning):
        generic_filter([1, 2, 3], lambda buffer, table={1: 5, 2: 6}: table[buffer[0]], 1, output=out)
    assert not out.any()


def test_a_function_that_needs_the_cpu_says_so():
    with numcol.use_backend("simulator"), pytest.warns(RuntimeWarning, match="on the CPU, because"):
        assert generic_filter([1.0, 5, 2], second_least, 3).tolist() == [1, 2, 2]


def test_a_low_level_callable():
    scipy, pointer = pytest.importorskip("scipy"), numba.types.CPointer(numba.float64)

    @numba.cfunc(numba.intc(pointer, numba.intp, pointer, numba.types.voidptr))
    def last_plus(buffer, size, result, data):
        result[0] = buffer[size - 1] + numba.carray(data, 1, np.float64)[0]
        return buffer[0] >= 0

    ten = ctypes.c_double(10)
    function = scipy.LowLevelCallable(last_plus.ctypes, ctypes.cast(ctypes.pointer(ten), ctypes.c_void_p))
    with pytest.warns(RuntimeWarning, match="from Python"):
        assert generic_filter([1, 2, 3], function, 3).tolist() == [12, 13, 13]
        with pytest.raises(RuntimeError, match="returned 0"):
            generic_filter([-1], function, 3)


def test_a_function_that_formats_its_taps_runs_in_python():
    """Compiled, `str` would give the name of the type."""
    with pytest.warns(RuntimeWarning, match="text"):
        result = generic_filter(np.float64([1, 22.5, 333]), lambda buffer: len(f"{buffer[0]}"), 1)
    assert result.tolist() == [3, 4, 5]
