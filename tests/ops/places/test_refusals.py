import numpy as np
import pytest

import numcol

AT = [[0, 0], [1, 2]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 2}, ValueError, "at .* takes no stride; got stride=2"),
        ({"padding": ((0, 1), 0)}, ValueError, "at takes no padding"),
        ({"padding": "same"}, ValueError, "at takes no padding.*'same'"),
        ({"kernel_size": numcol.Window(2, stride=(1, 2))}, ValueError, "takes no stride"),
        ({"dilation": 2**61}, ValueError, r"at most 2\*\*60 pixels"),
        ({"at": [[0.0, 1.0]] * 2}, TypeError, "at must hold integers.*float64"),
        ({"at": [[True, False]] * 2}, TypeError, "at must hold integers.*bool"),
        ({"at": [[2**70, 0]] * 2}, TypeError, "at must hold integers of at most 64 bits"),
        ({"at": [[0, 0], [1]]}, ValueError, "at must be an array"),
        ({"at": 3}, ValueError, r"at must have shape \(L, 2\)"),
        ({"at": [0, 1]}, ValueError, r"at must have shape \(L, 2\).*got \(2,\)"),
        ({"at": [[0, 0, 0]] * 2}, ValueError, r"at must have shape \(L, 2\)"),
        ({"at": [AT] * 2}, ValueError, r"or \(3, L, 2\) for places of each image's own; got \(2, 2, 2\)"),
    ],
)
def test_bad_arguments(options, error, message):
    image, cols = np.ones((3, 1, 4, 4)), np.zeros((3, 4, 2))
    options = {"kernel_size": 2, "at": AT} | options
    with pytest.raises(error, match=message):
        numcol.im2col(image, out=cols, **options)
    with pytest.raises(error, match=message):
        numcol.col2im(cols, image.shape, out=image, **options)
    assert image.all() and not cols.any()


def test_columns_for_other_places():
    with pytest.raises(ValueError, match=r"cols must have shape \(4, 2\).*got \(4, 9\)"):
        numcol.col2im(np.ones((4, 9)), (4, 4), 2, at=AT)
    with pytest.raises(ValueError, match=r"whole shape.*pass \(5, 3, 4, 4\)"):
        numcol.col2im(np.ones((5, 12, 2)), (4, 4), 2, at=AT)
