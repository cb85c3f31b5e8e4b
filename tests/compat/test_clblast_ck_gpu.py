"""CLBlast's and Composable Kernel's interfaces on arrays that live on a real GPU."""

import numpy as np
import pytest

from numcol.compat import clblast
from numcol.compat.buffers import Region
from tests.support.compat import ck_cases, clblast_cases
from tests.support.compat.clblast_cases import ROUTINES, SMALL

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("routine", ROUTINES)
def test_clblast(routine, mutable, rng):
    clblast_cases.check(
        clblast, routine, SMALL, rng, put=lambda flat: mutable.put(flat.reshape(1, -1)), get=mutable.get
    )


@pytest.mark.parametrize(
    "check",
    [
        ck_cases.check_image_to_column,
        ck_cases.check_column_to_image,
        ck_cases.check_conv,
        ck_cases.check_host_col2im,
    ],
)
def test_ck(check, mutable, rng):
    check(ck_cases.SMALL, rng, put=mutable.put, get=mutable.get)


def test_buffers_on_two_devices_are_refused(mutable, rng):
    (im, col), _ = clblast_cases.contents("im2col", SMALL, rng, np.float32)
    there = mutable.put(col)
    with pytest.raises(ValueError, match="col must be on cpu"):
        clblast.im2col(*SMALL.geometry, im, 0, there, 0)
    np.testing.assert_array_equal(mutable.get(there), col)


def test_a_part_of_a_numba_array_keeps_its_stream(numba_cuda):
    buffer = numba_cuda.device_array((2, 5), np.float32, stream=numba_cuda.stream())
    whole = buffer.__cuda_array_interface__
    part = Region("im", buffer, 3, (2, 2)).view().__cuda_array_interface__
    assert whole["stream"]
    assert (part["stream"], part["data"][0]) == (whole["stream"], whole["data"][0] + 3 * 4)
