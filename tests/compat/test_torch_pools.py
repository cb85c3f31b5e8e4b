"""The stand-ins for PyTorch's pools, against those and on PyTorch's own samples."""

import math

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional
from numcol.compat import torch as ours  # noqa: E402
from tests.support.torch_checks import assert_same_with_gradients, close  # noqa: E402

POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)]
_FEW = {"max_pool1d": 12, "max_pool2d": 4, "max_pool3d": 2}  # samples, since most need kernels of their own


def op_info(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


def compare(name, image, *arguments, backend=None, **options):
    result = getattr(ours, name)(image, *arguments, backend=backend, **options)
    # On a GPU, PyTorch 2.11 has a wrong gradient for a padded average with the channels last.
    theirs = (
        image.contiguous() if image.is_cuda and name == "avg_pool2d" and options.get("padding") else image
    )
    expected = getattr(F, name)(theirs, *arguments, **options)
    if options.get("return_indices"):
        close(result[1], expected[1])
        result, expected = result[0], expected[0]
    close(result, expected, equal_nan=True)
    if image.requires_grad:
        assert_same_with_gradients(result, expected, [image], equal_nan=True)
    return result, expected


def compare_on_samples(name, device, count, rng, backend=None):
    samples = list(op_info(name).sample_inputs(device, torch.float32, requires_grad=True))
    assert len(samples) >= 7
    for at in rng.permutation(len(samples))[:count]:
        sample = samples[at]
        result, expected = compare(name, sample.input, *sample.args, backend=backend, **sample.kwargs)
        assert result.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize("name", POOLS)
def test_pytorchs_own_samples(name, device, rng, request):
    """The max pools have thousands, which need hundreds of kernels: all of them run under ``--sweep``."""
    count = (
        None
        if request.config.getoption("--sweep") or "avg" in name
        else _FEW[name]
        if device == "cpu"
        else 20
    )
    compare_on_samples(name, device, count, rng)


@pytest.mark.parametrize("name", ["max_pool1d", "avg_pool1d"])
def test_some_of_those_in_the_simulator(name, rng):
    compare_on_samples(name, "cpu", 2, rng, "simulator")


@pytest.mark.parametrize("name", POOLS)
def test_pytorchs_own_error_inputs(name):
    errors = list(op_info(name).error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex) as raised:
            getattr(ours, name)(sample.input, *sample.args, **sample.kwargs)
        assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("name", "shape", "last", "options"),
    [
        ("max_pool2d", (2, 8, 56, 56), False, {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("max_pool2d", (2, 16, 27, 27), True, {"kernel_size": 2, "ceil_mode": True, "return_indices": True}),
        ("max_pool2d", (2, 20, 11, 13), False, {"kernel_size": 5, "stride": 1, "padding": 2}),
        ("max_pool2d", (2, 20, 11, 13), True, {"kernel_size": 9, "stride": (1, 2), "padding": 4}),
        ("avg_pool2d", (2, 16, 28, 28), True, {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
        ("avg_pool3d", (2, 8, 4, 7, 7), True, {"kernel_size": (4, 7, 7)}),
    ],
)  # fmt: skip
def test_layers_of_networks(name, shape, last, options, random):
    image = random(*shape, dtype=torch.float32)
    image = image.movedim(1, -1).contiguous().movedim(-1, 1) if last else image
    result, _ = compare(name, image.relu(), **options)  # which makes ties
    assert (result.movedim(1, -1) if last else result).is_contiguous()


def test_the_last_nan_wins_and_the_first_of_equals(device):
    nan, inf = math.nan, math.inf
    signal = torch.tensor([[-inf, -inf, -inf, 1, nan, nan, 2, 2, 2, nan, 5]], device=device)
    compare("max_pool1d", signal.requires_grad_(), 3, 2, 1, return_indices=True)


def test_a_max_pool_changed_in_place_and_differentiated_twice(random):
    def function(image):
        return ours.max_pool1d(image, 3, 2, 1).relu_() ** 2

    image = random(2, 7)
    assert torch.autograd.gradcheck(function, image, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, image)


def test_a_window_that_steps_over_the_image():
    assert ours.max_pool1d(torch.ones(1, 1), 2, 1, 1, 2).tolist() == [[-math.inf]]


@pytest.mark.parametrize("options", [{}, {"count_include_pad": False}, {"divisor_override": -4}])
def test_a_mean_of_integers_is_truncated(options):
    image = torch.randint(-20, 20, (2, 6, 5), generator=torch.Generator().manual_seed(0))
    compare("avg_pool2d", image, 3, 2, 1, ceil_mode=True, **options)


def test_a_sum_for_divisor_override_does_not_overflow_float16():
    result = ours.avg_pool2d(torch.full((1, 2, 2), 6e4).half(), 2, divisor_override=8)
    close(result, torch.full((1, 1, 1), 3e4).half())


@pytest.mark.parametrize("name", POOLS)
def test_modules(name):
    kind, rank = f"{name[:3].title()}Pool{name[-2:]}", int(name[-2])
    module, theirs = (getattr(home, kind)(2, ceil_mode=True) for home in (ours, torch.nn))
    assert isinstance(module, type(theirs))
    assert (repr(module), module.state_dict()) == (repr(theirs), theirs.state_dict())
    image = torch.arange(3.0 * 3**rank).reshape(3, *[3] * rank)
    close(module(image), theirs(image))
    with pytest.raises(ValueError, match="backend"):
        getattr(ours, kind)(2, backend="abacus")(image)


def test_arguments_of_other_types():
    image = torch.arange(24.0).reshape(1, 4, 6)
    compare("max_pool2d", image, [2], [])
    compare("avg_pool2d", image, image.shape[1:])
    for wrong in 2.0, True, (2, 2.0), "2":
        with pytest.raises(TypeError, match="kernel_size"):
            ours.max_pool2d(image, wrong)
    with pytest.raises(RuntimeError, match="stride"):
        ours.max_pool2d(image, 2, (1, 1, 1))
    with pytest.raises(TypeError, match="input must be a tensor"):
        ours.avg_pool2d(image.numpy(), 2)


def network(home):
    def forward(image):
        values, indices = home.max_pool2d(image, 3, 2, 1, return_indices=True)
        return home.avg_pool2d(values, 2, ceil_mode=True) + indices.sum()

    return forward


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
        lambda f, x: torch.fx.symbolic_trace(f),
        lambda f, x: torch.jit.trace(f, x),
        lambda f, x: lambda y: torch.vmap(f)(y[None])[0],
    ],
    ids=["compile", "symbolic_trace", "jit.trace", "vmap"],
)
def test_traced_pools(wrap):
    image = torch.randn(2, 3, 10, 10, generator=torch.Generator().manual_seed(0), requires_grad=True)
    traced = wrap(network(ours), torch.zeros_like(image))
    assert_same_with_gradients(traced(image), network(F)(image), [image])
