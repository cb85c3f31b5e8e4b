"""The real CLBlast and numcol on the same cases. Opt in with NUMCOL_TEST_CLBLAST=1."""

import math
import os

import numpy as np
import pytest

from numcol.compat import clblast
from tests.support.compat.clblast_cases import COMMON_FACTORS, ROUTINES, check, draw

pytestmark = pytest.mark.skipif(
    os.environ.get("NUMCOL_TEST_CLBLAST") != "1", reason="needs NUMCOL_TEST_CLBLAST=1"
)


@pytest.fixture(scope="module")
def real():
    from benchmarks.clblast_library import CLBlast

    return CLBlast()


@pytest.mark.parametrize("routine", ROUTINES)
def test_both_give_the_same_results(routine, real, rng):
    cases = [draw(rng) for _ in range(100)]
    if routine == "col2im":  # CLBlast is wrong on the others
        cases = [case for case in cases if all(math.gcd(a.stride, a.dilation) == 1 for a in case.axes)]
    assert cases
    for seed, case in enumerate(cases):
        check(real, routine, case, np.random.default_rng(seed), put=real.put, get=real.get)
        check(clblast, routine, case, np.random.default_rng(seed))


@pytest.mark.parametrize(("case", "right"), COMMON_FACTORS)
def test_its_col2im_has_the_documented_faults(case, right, real):
    """A failure here means that CLBlast has been mended, and that the manual must say so."""
    im = real.put(np.zeros(len(right)))
    real.col2im(*case.geometry, real.put(np.ones(3)), 0, im, 0)
    assert real.get(im).tolist() != right
