"""Strides, dilations and paddings far longer than usual, on every backend."""

import numpy as np
import pytest

import numcol
from numcol.ops.conv import steps
from numcol.runtime import dispatch
from tests.support import conv_checks, conv_problems
from tests.support.cases import PAD_MODES, pick


def test_a_transpose_whose_stride_is_its_kernel(rng, compiled_backend):
    image, weight = (
        rng.integers(-9, 9, shape).astype(np.float32) for shape in [(1, 2, 2, 3), (2, 3, 256, 256)]
    )
    result = numcol.conv_transpose(image, weight, stride=256, backend=compiled_backend)
    np.testing.assert_array_equal(
        result, np.einsum("ncyx,cfij->nfyixj", image, weight).reshape(1, 3, 512, 768)
    )


def test_transposes_by_columns(rng, monkeypatch, backend, most, rounds):
    monkeypatch.setattr(steps, "_FEW_PHASES", 0)
    dispatch.forget_plans()
    for _ in range(2 * rounds):
        operation = pick(rng, ["conv_transpose", "conv_grad_image"])
        conv_checks.check(
            rng, operation, conv_problems.draw(rng, most), backend, biased=rng.random() < 0.5, strided=0.2
        )
    dispatch.forget_plans()


@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_dilation_and_padding_of_a_million(rng, compiled_backend, pad_mode):
    for stride, padding in (1, 10**6), (2, (10**6 + 3, 10**6 - 1)), (10**6, 2 * 10**6):
        options = {"stride": stride, "dilation": 10**6, "pad_mode": pad_mode, "backend": compiled_backend}
        options["padding"], shown = (padding, padding), []
        for size in 5, 8:  # for each window and tap, which pixel it reads
            line = np.pad(np.arange(1, size + 1), padding, pad_mode)
            shown.append(np.lib.stride_tricks.sliding_window_view(line, 2 * 10**6 + 1)[::stride, :: 10**6])
        rows, columns = (
            each[..., None] == np.arange(1, size + 1) for each, size in zip(shown, (5, 8), strict=True)
        )
        image, weight, grad = (
            rng.integers(-9, 9, shape).astype(np.float32)
            for shape in [(5, 8), (3, 3), (len(rows), len(columns))]
        )
        for result, formula, factors in (
            (numcol.conv(image, weight, **options), "hw,ij->yx", (image, weight)),
            (numcol.conv_grad_image(grad, weight, (5, 8), **options), "yx,ij->hw", (grad, weight)),
            (numcol.conv_grad_weight(grad, image, (3, 3), **options), "yx,hw->ij", (grad, image)),
        ):
            np.testing.assert_array_equal(result, np.einsum(f"yih,xjw,{formula}", rows, columns, *factors))


def test_a_volume_is_offered_its_layout():
    with pytest.raises(ValueError, match=r'must have 3 channels.*layout="DHW"'):
        numcol.conv(np.ones((8, 8, 8)), np.ones((3, 3, 3)))
