"""Chains of pointwise operations as epilogues, against PyTorch in float64."""

import math

import numpy as np
import pytest

import numcol
from numcol.jit.epilogue.formula import OPERATIONS, Formula, Step, named
from tests.support import conv_reference, formulas
from tests.support.cases import Guarded, assert_same_values, whole_numbers
from tests.support.conv_problems import Problem, draw

NAMES = [name for name, arguments in OPERATIONS.items() if arguments]
SPECIAL = [0, np.nan, np.inf, -np.inf, 1, -1]


def exactly(name, x, *others):
    """PyTorch's GELUs cancel to the left of zero, even in float64. At -inf, two of ours give the limit."""
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        value = formulas.by_torch(name, x, *others)
        if name == "gelu":
            value = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
        if name == "gelu_tanh":
            value = x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return np.where(np.isneginf(x), 0, value) if name in ("gelu", "silu") else value


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_operation_errs_by_a_few_last_places(rng, backend, simulated, dtype):
    if dtype != "float32" and backend != "cuda":
        pytest.skip("only a GPU approximates for 16 bits")
    info = pytest.importorskip("ml_dtypes").finfo(dtype)
    count = 2 if simulated else 5000
    sizes = np.concatenate([
        np.geomspace(1e-44, 3e38, count), rng.uniform(0, 15, 2 * count), rng.uniform(80, 110, count // 4),
        rng.integers(1, 5000, count // 2) * (np.pi / 2),
    ])  # fmt: skip
    values = np.float32([*sizes, *-sizes, *np.repeat(SPECIAL, 1 if simulated else 6)])
    others = [np.float32([*rng.permutation(values)[:-36], *SPECIAL * 6])[-len(values) :] for _ in range(2)]
    results = numcol.conv(
        np.tile(values, (len(NAMES), 1)), np.float32([[1]]), epilogue=formulas.any_of(NAMES),
        operands=(*others, np.arange(len(NAMES), dtype=np.float32)[:, None]),
        dtype=info.dtype, backend=backend,
    )  # fmt: skip
    for name, result in zip(NAMES, results.astype(np.float64), strict=True):
        exact = exactly(name, values, *others[: OPERATIONS[name] - 1])
        places = 6 if dtype == "float32" else 1.01
        if name == "gelu_tanh" and dtype == "float32":  # it magnifies the rounding of its cubic
            places += np.nan_to_num(values).clip(-12, 0) ** 2 * 1.5
        # The activations may give zero for what is next to the subnormal numbers.
        tiny = max(2e-36 * (name in formulas.NAMED), 2 * float(info.smallest_subnormal))
        with np.errstate(all="ignore"):
            wrong = ~(np.abs(result - exact) <= places * float(info.eps) * np.abs(exact) + tiny)
            rounded = exact.astype(info.dtype).astype(np.float64)
        wrong = np.where(np.isfinite(rounded), wrong, (result != rounded) & ~np.isnan(result + rounded))
        wrong |= np.isnan(result) != np.isnan(exact)
        assert not wrong.any(), (name, values[wrong][:5], result[wrong][:5], exact[wrong][:5])


def check_fused(rng, formula, problem, backend, operation="conv", dtype="float32", beside=None, strided=0.2):
    """Whole numbers keep all of it exact. The last operand has the result's shape, and the others less."""
    arguments = [whole_numbers(rng, shape, dtype) for shape in problem.factor_shapes(operation)]
    arguments.append(whole_numbers(rng, problem.bias_shape(operation), beside or dtype))
    keywords = problem.keywords(operation)
    value = getattr(conv_reference, operation)(*arguments, **keywords)
    shapes = [
        [size if rng.random() < 0.6 else 1 for size in value.shape][rng.integers(value.ndim) :]
        for _ in range(formula.inputs - 2)
    ]
    operands = [
        Guarded(rng, whole_numbers(rng, shape, beside or dtype), strided=rng.random() < strided).array
        for shape in [*shapes, value.shape][: formula.inputs - 1]
    ]
    exact = formulas.computed(formula, value, *operands).astype(dtype)
    function = getattr(numcol, operation)
    result = function(
        *arguments, epilogue=formula, operands=operands, dtype=dtype, backend=backend, **keywords
    )
    assert_same_values(result, exact, problem)


@pytest.mark.parametrize("operation", ["conv", "conv_transpose"])
def test_operands_broadcast_over_geometries(rng, backend, most, rounds, operation):
    for index in range(rounds):
        formula = (formulas.SCALED_SUM, formulas.ADD_RELU, formulas.ADD)[index % 3]
        check_fused(rng, formula, draw(rng, most), backend, operation)


@pytest.mark.parametrize(("dtype", "beside"), [("float32", None), ("float16", "float32")])
@pytest.mark.parametrize(
    ("kernel", "channels", "filters", "groups"), [(1, 64, 72, 1), (3, 16, 64, 1), (3, 1, 1, 72)]
)
def test_layers_at_two_sizes(rng, compiled_backend, kernel, channels, filters, groups, dtype, beside):
    """On the CPU, a second size runs on other tiles than the first."""
    for size in (15, 17), (9, 22):
        problem = Problem(
            "NHWC", size, (kernel, kernel), channels, filters, groups=groups, batch=2, padding=kernel // 2
        )
        for formula in formulas.ADD_RELU, formulas.LEAKY, formulas.SCALED_SUM:
            check_fused(rng, formula, problem, compiled_backend, dtype=dtype, beside=beside)


def bounded(*steps):
    """Each operation with a constant."""
    made = []
    for operation, number in steps:
        made += Step("constant", (), number), Step(operation, (len(made) + 1, len(made)))
    return Formula(1, tuple(made))


@pytest.mark.parametrize(
    "formula",
    [
        formulas.ADD,
        named("relu6"),
        bounded(("maximum", -3), ("minimum", 2.5)),
        bounded(("minimum", -1), ("maximum", 4)),
        bounded(("maximum", 1), ("sub", 2)),
    ],
)
@pytest.mark.parametrize(
    ("operation", "problem"),
    [
        ("conv", Problem("NHWC", (5, 9), (1, 1), 8, 70, batch=2)),
        ("conv", Problem("NHWC", (4, 5), (3, 3), 400, 32, padding=1)),
        ("conv", Problem("NHWC", (5, 6), (1, 1), 16, 32, groups=3)),
        ("conv", Problem("NHWC", (7, 19), (3, 3), groups=36, padding=1)),
        ("conv_transpose", Problem("NHWC", (8, 10), (4, 4), 32, 8, stride=2, padding=1)),
    ],
    ids=["ragged", "in chunks", "groups", "depthwise", "phases"],
)
def test_clamps_and_residuals_on_each_kind_of_tile(rng, operation, problem, formula):
    check_fused(rng, formula, problem, "cpu", operation, strided=0)


@pytest.mark.parametrize(
    ("formula", "operands", "error", "message"),
    [
        (formulas.ADD, (), TypeError, "formula of 2 float32 values.*got .float32."),
        (formulas.ADD, (np.float64([1]),), TypeError, "formula of 2 float32 values.*float64"),
        (Formula(1, (Step("relu", (1,)),)), (), ValueError, "earlier values"),
        (Formula(1, (Step("add", (0,)),)), (), ValueError, "one of its operations"),
    ],
)
def test_a_formula_that_does_not_fit_is_refused(formula, operands, error, message):
    with pytest.raises(error, match=message):
        numcol.conv(np.float32([1]), np.float32([1]), epilogue=formula, operands=operands)
