"""Hopper's TMA fetches the operands that lie as the result does. On its twin, and on the GPU if it is one."""

import numpy as np
import pytest

import numcol
from numcol.cuda import backend as cuda_backend
from numcol.cuda.conv.igemm import launching
from numcol.cuda.runtime import driver
from numcol.cuda.runtime.launch import Launch
from numcol.jit.epilogue.formula import Formula, Step
from numcol.runtime import dispatch
from tests.support import conv_reference, formulas
from tests.support.cases import assert_same_values, whole_numbers
from tests.support.cuda.conv_cases import HOPPER, features, layer, simulate_small_gpu, small_gpu, steer

WEIGHED = Formula(4, (Step("mul", (0, 1)), Step("add", (4, 2)), Step("sub", (5, 3))))


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request, monkeypatch):
    """A backend whose blocks each take several tiles."""
    if request.param == "simulator":
        simulate_small_gpu(HOPPER, monkeypatch)
    else:
        request.getfixturevalue("gpu")
        if driver.device(driver.current_device()).capability != HOPPER:
            pytest.skip("needs compute capability 9.0")
        monkeypatch.setattr(cuda_backend, "limits", lambda device: small_gpu(HOPPER))
    blocks = Launch.blocks
    monkeypatch.setattr(Launch, "blocks", lambda launch, resident: blocks(launch, 1))
    yield request.param
    dispatch.forget_plans()


def pointwise(channels, filters, size, layout="NHWC", **options):
    return layer(channels, filters, size, layout, 1, batch=2, padding=0, **options)


@pytest.mark.parametrize(
    ("problem", "formula", "kinds", "has"),
    [
        (pointwise(64, 72, (9, 17)), formulas.ADD_RELU, "w", "rows=128 columns=96 fetches=1"),
        (pointwise(256, 24, (10, 15)), formulas.ADD_RELU, "s", "rows=256 fetches=1"),
        (pointwise(16, 40, (13, 24), "NCHW"), WEIGHED, "cww", "exchange=rows fetches=2"),
        (pointwise(64, 32, (5, 7), groups=2), WEIGHED, "wcs", "exchange=columns fetches=2"),
        (pointwise(16, 24, (5, 7)), WEIGHED, "fpw", "stores_in_bulk fetches=1"),
        (layer(32, 24, (318,), "NWC", batch=2), WEIGHED, "cww", "taps=3 cropped fetches=2"),
        (layer(32, 24, (70,), "NWC", batch=1), formulas.ADD, "w", "taps=3 cropped fetches=1"),
    ],
    ids=["residual", "tall tiles", "planes", "groups", "not all fetched", "padded rows", "one padded row"],
)
def test_fetched_operands(rng, hopper, monkeypatch, problem, formula, kinds, has):
    """An operand is whole, a slice of a wider array, float32, or the same for all channels or all pixels.
    Runs of 320 rows have a divisor whose multiplier takes all 32 bits."""
    factors = [whole_numbers(rng, shape, "float16") for shape in problem.factor_shapes("conv")]
    bias, keywords = whole_numbers(rng, problem.bias_shape("conv")), problem.keywords("conv")
    value = conv_reference.conv(*factors, bias, **keywords)
    shape, channel = value.shape, problem.layout.index("C")
    shapes = {
        "s": (*shape[:-1], shape[-1] + 8),
        "c": [size if axis == channel else 1 for axis, size in enumerate(shape)],
        "p": [1 if axis == channel else size for axis, size in enumerate(shape)],
    }
    operands = [
        whole_numbers(rng, shapes.get(kind, shape), "float32" if kind == "f" else "float16")[..., : shape[-1]]
        for kind in kinds
    ]
    made, launch = [], launching.launch
    steer(monkeypatch, has)
    monkeypatch.setattr(launching, "launch", lambda *given: made.append(launch(*given)) or made[-1])
    options = {"epilogue": formula, "operands": operands, "dtype": np.float16, "backend": hopper}
    result = numcol.conv(*factors, bias, **options, **keywords)
    assert_same_values(result, formulas.computed(formula, value, *operands).astype(np.float16))
    assert set(has.split()) <= features(made[-1:])
