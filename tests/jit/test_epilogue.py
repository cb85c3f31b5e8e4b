"""The bias, the named activations and a user's own function, fused into the kernel."""

import functools
import math
import types
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core import event

import numcol
from numcol.jit import epilogue
from tests.support import conv_reference, formulas
from tests.support.cases import Guarded, assert_same_values, whole_numbers
from tests.support.conv_checks import assert_close
from tests.support.conv_problems import Problem, draw

EPSILON = float(np.finfo(np.float32).eps)
ONE = np.float32([1])
SMALL = Problem("NHWC", (2, 3), (1, 2), channels=1, filters=3, batch=2, padding=(0, (1, 0)))


def applied(epilogue, values, backend, *operands, **options):
    """The epilogue of each value."""
    values = np.asarray(values, options.pop("data", np.float32))
    weight = ONE.astype(values.dtype)
    return numcol.conv(values, weight, epilogue=epilogue, operands=operands, backend=backend, **options)


def whole_factors(rng, problem, operation="conv", dtype="float32"):
    return [whole_numbers(rng, shape, dtype) for shape in problem.factor_shapes(operation)]


def add_relu_add(value, first, second):
    return max(value + first, 0) + 2 * second


def check_fused(rng, operation, problem, backend, dtype="float32"):
    """Whole numbers keep all of it exact. Each operand lacks, or has length 1 along, axes of its own."""
    arguments = [*whole_factors(rng, problem, operation, dtype)]
    arguments.append(whole_numbers(rng, problem.bias_shape(operation), dtype))
    keywords = problem.keywords(operation)
    value = getattr(conv_reference, operation)(*arguments, **keywords)
    partial = [size if rng.random() < 0.6 else 1 for size in value.shape][rng.integers(value.ndim) :]
    first, second = (
        Guarded(rng, whole_numbers(rng, shape, dtype), strided=rng.random() < 0.3).array
        for shape in (value.shape, partial)
    )
    function = getattr(numcol, operation)
    result = function(
        *arguments, epilogue=add_relu_add, operands=(first, second), backend=backend, **keywords
    )
    assert_same_values(result, (np.maximum(value + first, 0) + 2 * second).astype(dtype), problem)


@pytest.mark.parametrize("operation", ["conv", "conv_transpose"])
def test_operands_broadcast_over_geometries(rng, backend, most, rounds, operation):
    for _ in range(rounds):
        check_fused(rng, operation, draw(rng, most), backend)


@pytest.mark.parametrize(
    "problem",
    [
        Problem("NHWC", (15, 17), (3, 3), 64, 72, batch=2, padding=1),
        Problem("NCHW", (15, 17), (3, 3), 17, 65, batch=2, stride=2),
        Problem("NHWC", (15, 17), (3, 3), groups=65, batch=2, padding=1),
    ],
    ids=["dense", "channels first", "depthwise"],
)
def test_float16_layers_round_once_after_the_epilogue(rng, compiled_backend, problem):
    check_fused(rng, "conv", problem, compiled_backend, "float16")


def test_outputs_that_no_tap_reaches_get_the_epilogue_too(rng, backend):
    check_fused(rng, "conv_transpose", Problem("NHWC", (2, 8), (1, 2), 2, stride=(1, 4)), backend)


@pytest.mark.parametrize("shape", [(6,), (2, 3), ()])
def test_the_shapes_of_a_bias(rng, backend, shape):
    problem = Problem("NHWGC", (1, 3), (1, 2), filters=3, groups=2)
    factors, bias = whole_factors(rng, problem), whole_numbers(rng, shape)
    result = numcol.conv(*factors, bias, backend=backend, **problem.options)
    assert_same_values(result, conv_reference.conv(*factors, bias, **problem.options).astype(np.float32))


def test_a_python_number_as_the_bias(backend):
    assert_same_values(numcol.conv(np.float32([1, 2]), ONE, 0.5, backend=backend), np.float32([1.5, 2.5]))


@pytest.mark.parametrize("name", formulas.NAMED)
def test_named_activations_are_pytorchs(backend, simulated, name):
    spread = np.linspace(-24, 24, 9 if simulated else 999)
    values = np.float32([np.nan, np.inf, -np.inf, -1e30, 1e30, -200, 200, 1e-6, -1, 1, *spread])
    exact = formulas.by_torch(name, values)
    exact[1:3] = {"gelu": (np.inf, 0), "silu": (np.inf, 0)}.get(name, exact[1:3])  # the limits
    for data in np.float32, np.float64:
        slack = 4 * np.finfo(data).eps * np.nan_to_num(np.abs(exact)).clip(1, 1e30) * ("relu" not in name)
        result = applied(name, values, backend, data=data)
        assert result.dtype == data
        assert_close(result, exact, slack)


def test_an_activation_follows_the_bias(backend):
    values = np.linspace(-3, 3, 7)
    result = applied("gelu", values, backend, data=np.float64, bias=0.25)
    assert_close(result, formulas.by_torch("gelu", values + 0.25), 16 * np.finfo(np.float64).eps)


@pytest.mark.parametrize(("name", "dtype"), [("relu6", None), ("relu6", "uint8"), ("hardswish", "float32")])
def test_activations_of_integers(backend, name, dtype):
    values = np.int8([-128, -4, -1, 0, 2, 6, 7, 127])
    exact = formulas.by_torch(name, values).astype(dtype or np.int32)
    assert_same_values(applied(name, values, backend, data=np.int8, dtype=dtype), exact)


@pytest.mark.parametrize("name", formulas.NAMED)
def test_named_activations_have_pytorchs_gradients(name):
    torch = pytest.importorskip("torch")
    image = torch.linspace(-4.1, 4.1, 24, dtype=torch.float64, requires_grad=True)
    weight = torch.tensor([2.0], dtype=torch.float64, requires_grad=True)
    results = numcol.conv(image, weight, epilogue=name), formulas.torch_function(name)(image * weight)
    ours, theirs = ([each, *torch.autograd.grad(each.sum(), (image, weight))] for each in results)
    torch.testing.assert_close(ours, theirs)


def softplus(x):
    return math.log1p(math.exp(x))


def assorted(value, power):
    """Branches, a loop, a helper, and functions of `math` and of NumPy."""
    total = softplus(value) if value > 0 else np.sin(value) * abs(value)
    for _ in range(2):
        total = min(total + math.sqrt(power), 7.5)
    return total + np.maximum(value, 0.5) ** power - math.floor(value)


def test_any_scalar_function(backend):
    values = np.float32([-3.5, -0.25, 0, 0.75, 9])
    exact = np.array([assorted(value, 1.5) for value in values.tolist()])
    assert_close(applied(assorted, values, backend, 1.5), exact, 16 * EPSILON * (1 + np.abs(exact)))


def test_arithmetic_gives_infinity_where_python_would_raise(backend):
    result = applied(lambda v: 1 / v + math.sqrt(v), [0, 4, -1], backend)
    assert_same_values(result, np.float32([np.inf, 2.25, np.nan]))


def test_requantising_int8(backend):
    scales, mask = np.float32([0.5, 0.5, 2, 2, 1]), np.array([True, True, True, True, False])
    options = {"data": np.int8, "bias": np.int32([1]), "dtype": "int8"}
    result = applied(
        lambda v, s, m: v * s if m else 0, [2, 4, 127, -128, 9], backend, scales, mask, **options
    )
    assert_same_values(result, np.int8([2, 2, 127, -128, 0]))


def test_a_complex_value_may_become_real(backend):
    result = applied(lambda v: v.real * v.imag, [3 + 4j], backend, data=np.complex64, dtype="float32")
    assert_same_values(result, np.float32([12]))


def _divided_in_place(value, divisor):
    value /= divisor
    return value


@pytest.mark.parametrize(
    ("function", "divisors"),
    [
        (lambda value, divisor: value / divisor, np.complex64([1 - 2j, -3 + 1j, 2e30 + 1e30j, 1e-30j, 0])),
        (_divided_in_place, np.float32([2, -3, 1e30, np.inf, 0])),
    ],
    ids=["complex", "real"],
)
def test_a_complex_value_may_be_divided(backend, function, divisors):
    values = np.complex64([3 + 4j, -1 + 2j, 4e30 - 1e30j, 5 + 1j, 1 - 2j])
    result = applied(function, values, backend, divisors, data=np.complex64)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            result.view("float32"), (values / divisors).view("float32"), rtol=4 * EPSILON
        )


def test_a_function_too_long_to_inline_is_judged_by_what_it_does():
    steps = "".join(f"    value = math.sin(value) + math.cos({step} * value)\n" for step in range(1, 40))
    scope = {"math": math}
    exec(f"def long(value):\n{steps}    return value * 0 + 7", scope)
    exec(f"def raising(value):\n{steps}    assert value < 9\n    return value", scope)
    assert applied(scope["long"], [1], "cpu").tolist() == [7]
    with pytest.raises(TypeError, match="neither raise nor allocate"):
        applied(scope["raising"], [1], "cpu")


def test_other_compiled_code_divides_as_before():
    applied(lambda value: 1 / value, [2], "cpu")
    with pytest.raises(ZeroDivisionError):
        numba.njit(lambda value: 1 / value)(0j)


def test_out_may_be_an_operand_or_overlap_one(rng, backend):
    arguments = [*whole_factors(rng, SMALL), whole_numbers(rng, 3)]
    value = conv_reference.conv(*arguments, **SMALL.options)
    for view in np.s_[...], np.s_[::-1, :, ::-1], np.s_[0, 0, 0]:
        out = whole_numbers(rng, value.shape)
        expected = np.maximum(value + out, 0) + 2 * out[view]
        operands = out, out[view]
        numcol.conv(
            *arguments, epilogue=add_relu_add, operands=operands, out=out, backend=backend, **SMALL.options
        )
        assert_same_values(out, expected.astype(np.float32))


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Whether a call compiles anything. The disk cache starts empty, so that it hides nothing."""
    monkeypatch.setenv("NUMCOL_CACHE_DIR", str(tmp_path))

    def watch(function, *arguments):
        before = set(tmp_path.rglob("*"))
        with event.install_recorder("numba:compile") as recorder:
            function(*arguments)
        return bool(recorder.buffer) or set(tmp_path.rglob("*")) != before

    return watch


def test_only_a_new_function_compiles(rng, backend, compiles):
    def check(literal, captured, operand, size):
        values = np.arange(size, dtype=np.float32)
        function = eval(f"lambda v, d: v * {literal} + captured * d", {"captured": captured})
        assert_same_values(applied(function, values, backend, operand), values * literal + captured * operand)

    unique = int(rng.integers(2, 10_000))  # or another backend's run would have compiled it
    assert compiles(check, unique, 3, 0.5, 5)
    assert not compiles(check, unique, 3, 0.5, 5)
    assert not compiles(check, unique, 3, -7.25, 5)
    assert not compiles(check, unique, 3, 0.5, 6)
    assert not compiles(check, unique, -4, 0.5, 5)
    assert compiles(check, unique + 1, 3, 0.5, 5)
    assert not compiles(check, unique, 3, 0.5, 5)


class Pair(NamedTuple):
    low: float
    high: int


def capturing_everywhere(number):
    """From a cell, a default, a keyword, a module, a named tuple and an array; not a helper's own."""
    module, pair, table = types.ModuleType("tuning"), Pair(number / 4, number), np.float32([number])
    module.gain = np.int16(number)
    scope = {"offset": 0.5}
    exec("def helper(x, by=1): return x * by + offset", scope)
    helper = scope["helper"]

    def epilogue(value, operand, slope=number / 2, *, shift):
        for _ in range(pair.high % 3):
            value += helper(operand) - helper(value, by=slope) + module.gain
        return value + pair.low * pair.high - table[0] * shift

    return functools.partial(epilogue, shift=2.0 * number)


def test_captured_numbers_are_run_time_values(backend, compiles):
    values, operand = np.float32([1, -2, 3]), np.float32([4, 0, -1])

    def check(number):
        function = capturing_everywhere(number)
        expected = np.float32(list(map(function, values.tolist(), operand.tolist())))
        assert_same_values(applied(function, values, backend, operand), expected)

    check(1)
    kept = epilogue.specialise.cache_info().currsize
    assert not any(compiles(check, number) for number in range(2, 12))
    assert epilogue.specialise.cache_info().currsize == kept


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_layer_and_a_transpose_follow_a_captured_number(rng, compiled_backend, compiles, layout):
    problem, slope = Problem(layout, (15, 17), (3, 3), 32, 40, batch=2, padding=1), 0.0
    image, weight = whole_factors(rng, problem)
    bias, sums = whole_numbers(rng, 40), conv_reference.conv(image, weight, **problem.options)
    options = problem.options | {"backend": compiled_backend, "epilogue": lambda v: max(v, slope * v)}
    layer, folded = numcol.Conv(weight, bias, **options), {"pad_mode": "reflect"}
    forward = conv_reference.conv(image, weight, bias, **problem.options)
    back = conv_reference.conv_transpose(sums, weight, **problem.options | folded)

    def check():
        transposed = numcol.conv_transpose(sums.astype(np.float32), weight, **options | folded)
        for result, value in (layer(image), forward), (transposed, back):
            assert_same_values(result, np.maximum(value, slope * value).astype(np.float32))

    check()
    for slope in 0.25, -0.5, 2.0:  # noqa: B007
        assert not compiles(check)


def test_a_number_that_keeps_an_index_in_range_is_compiled_in(compiles):
    table, last, gain = np.arange(20.0), 19, 2.0
    layer = numcol.Conv(ONE, epilogue=lambda v: table[min(max(int(v), 0), last)] * gain)
    values = np.float32([-3, 7, 50])
    assert layer(values).tolist() == [0, 14, 38]
    gain = 3.0
    assert not compiles(lambda: np.testing.assert_array_equal(layer(values), [0, 21, 57]))
    last = 5
    assert layer(values).tolist() == [0, 15, 15]


def test_numbers_beyond_the_room_and_those_of_inner_functions_are_compiled_in():
    def made(numbers, inner):
        a, b, c, d, e, f, g, h, i, j = numbers
        return lambda v: (lambda x: x * inner)(v) + a + b + c + d + e + f + g + h + i + j

    for numbers, inner in (range(10), 2.0), (range(5, 15), 3.0):
        assert applied(made(numbers, inner), [1], "simulator").item() == inner + sum(numbers)


def test_a_captured_float_keeps_the_digits_and_the_range_that_the_value_has():
    for number, data, value in (0.1, "float32", 3), (0.1, "float64", 3), (1e-60, "float32", 1e30):
        result = applied(lambda v: v * number, [value], "simulator", data=data)  # noqa: B023
        factor = np.float32(number) if number > 1e-38 and data == "float32" else np.float64(number)
        assert_same_values(result, (np.array([value], data) * factor).astype(data))


@pytest.mark.parametrize(
    ("library", "source", "offer"),
    [
        *(
            ("torch", f"torch.nn.functional.{name}", f'"{name}"')
            for name in formulas.NAMED
            if "_" not in name
        ),
        ("torch", "torch.nn.GELU('tanh')", '"gelu_tanh"'),
        ("torch", "torch.nn.ReLU6()", '"relu6"'),
        *(("torch", source, '"relu"') for source in ("torch.relu_", "torch.nn.ReLU()", "torch.Tensor.relu")),
        ("torch", "lambda v: torch.nn.functional.relu(v)", '"relu"'),
        ("torch", "functools.partial(torch.nn.functional.silu, inplace=True)", '"silu"'),
        ("torch", "torch.special.expit", '"sigmoid"'),
        ("torch", "torch.nn.functional.leaky_relu", "one of 'relu'.*one number"),
        ("jax", "jax.nn.relu", '"relu"'),
        ("jax", "jax.nn.hard_swish", '"hardswish"'),
        ("jax", "jax.nn.hard_sigmoid", '"hardsigmoid"'),
        ("jax", "jax.nn.swish", '"silu"'),
        ("jax", "jax.numpy.tanh", '"tanh"'),
        ("scipy", "scipy.special.expit", '"sigmoid"'),
    ],
)
def test_another_librarys_activation_is_answered_with_our_name(library, source, offer):
    function = eval(source, {library: pytest.importorskip(library), "functools": functools})
    with pytest.raises(TypeError, match=f"epilogue.*{library}'s.*{offer}"):
        applied(function, [1], "cpu")


GAIN = 1
settings = types.ModuleType("settings")


def scaled_by_the_global(value):
    return value * GAIN


def test_no_change_to_what_is_captured_is_ignored(monkeypatch):
    """In the simulator, where each change costs no kernel."""
    cell, table, entries, settings.gain = 1, np.ones(2), [1, 1], 1

    def epilogue(value, default=1):
        return scaled_by_the_global(value) * cell * table[1] * entries[0] * settings.gain * default

    layer = numcol.Conv(ONE, epilogue=epilogue, backend="simulator")
    assert layer(ONE) == 1
    cell = 2
    assert layer(ONE) == 2
    table[1] = 3
    assert layer(ONE) == 6
    entries[0] = 5
    assert layer(ONE) == 30
    settings.gain = 7
    assert layer(ONE) == 210
    epilogue.__defaults__ = (11,)
    assert layer(ONE) == 2310
    monkeypatch.setitem(globals(), "GAIN", 13)
    assert layer(ONE) == 30030


def test_values_that_compare_equal_are_told_apart():
    def one_over(zero):
        return applied(lambda v: v / zero, [1], "simulator")

    assert (one_over(0.0), one_over(-0.0)) == (np.inf, -np.inf)


def test_functions_that_share_a_line_are_told_apart(backend):
    functions = [lambda v: v + 2, lambda v: v * 2]
    assert [applied(function, [3], backend).item() for function in functions] == [5, 6]


def raises(value):
    if value < 0:
        raise ValueError("negative")
    return value


def recursive(value):
    return value if value < 1 else recursive(value / 2)


TABLE, MATRIX = {"gain": 2}, np.ones((3, 3))
UNFIT = {
    "unknown attribute": (lambda v: v.missing, "missing"),
    "undefined name": (lambda v: v * undefined, "undefined"),  # noqa: F821
    "unsupported function": (lambda v: len(open(v).name), "open"),  # noqa: SIM115
    "raises": (raises, "raise"),
    "recursive": (recursive, "itself"),
    "captures a dict": (lambda v: v * TABLE["gain"], "TABLE"),
    "captures a matrix": (lambda v: v * MATRIX[0, 0], "operands"),
    "too many parameters": (lambda v, d: v + d, "operand"),
    "too few parameters": (lambda: 0, "value"),
    "returns nothing": (lambda v: None, "number"),
    "returns a pair": (lambda v: (v, v), "number"),
    "not a function": (3, "relu"),
}


@pytest.mark.parametrize(("function", "words"), UNFIT.values(), ids=UNFIT)
def test_an_unfit_function_gets_a_short_error(backend, function, words):
    out = np.full(2, 7, np.float32)
    with pytest.raises(TypeError, match=f"(?s)epilogue.*{words}") as caught:
        applied(function, [1, 2], backend, out=out)
    assert len(str(caught.value)) < 600
    assert (out == 7).all()


def test_our_name_is_offered_beside_a_weight_that_requires_grad():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match='epilogue="relu"'):
        numcol.conv(torch.ones(3), torch.ones(1, requires_grad=True), epilogue=torch.nn.functional.relu)
