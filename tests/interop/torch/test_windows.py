"""Functions of windows under autograd, PyTorch's transforms and its tracers."""

import math

import numpy as np
import pytest

import numcol

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from tests.support.torch_checks import assert_same_with_gradients, close  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
CROSS = [[0, 1, 0], [1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("reduce", "options"),
    [
        ("max", {"stride": 2, "pad_value": 0.5}),
        ("min", {"pad_mode": ("edge", "constant"), "footprint": CROSS, "skipna": True}),
        ("mean", {"stride": 2, "min_count": 5}),
        ("mean", {"skipna": True, "pad_value": 3, "min_count": 9}),
        ("sum", {"skipna": True, "pad_value": math.nan}),
    ],
)
def test_derivatives_of_two_orders_in_both_modes(reduce, options, random):
    image = random(4, 5, 2)
    holes = torch.zeros_like(image)
    holes[1, 2, 0] = math.nan if options.get("skipna") else 0

    def function(x):
        result = numcol.reduce_windows(x + holes, 3, reduce, padding=1, layout="HWC", **options)
        return torch.where(result.isnan(), 0, result) ** 2

    assert torch.autograd.gradcheck(function, image, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, image, fast_mode=True, check_fwd_over_rev=True)


def test_a_window_with_too_few_taps_has_no_tangent():
    signal = torch.tensor([1.0, 2.0, 4.0])
    _, tangent = torch.func.jvp(
        lambda x: numcol.reduce_windows(x, 2, "mean", padding=1, min_count=2), (signal,), (signal,)
    )
    assert tangent.tolist() == [0, 1.5, 3, 0]


def test_the_gradient_function_has_derivatives_too(random):
    def function(grad, image):
        return numcol.reduce_windows_grad(grad, image, 3, "max", stride=2, padding=1, layout="HWC")

    assert torch.autograd.gradcheck(function, (random(2, 3, 2), random(4, 5, 2)), fast_mode=True)


def test_a_mean_does_not_keep_its_image():
    signal = torch.ones(4, requires_grad=True)
    result = numcol.reduce_windows(doubled := signal * 2, 2, "mean", dtype=torch.float32)
    doubled.zero_()
    result.sum().backward()
    assert signal.grad.tolist() == [1, 2, 2, 1]


def test_another_dtype_and_indices():
    signal = torch.tensor([1.0, 1.0 + 2**-20, 0.0], requires_grad=True)
    values, indices = numcol.reduce_windows(signal, 3, "max", dtype=torch.float16, return_indices=True)
    values.backward()
    assert (values.dtype, indices.tolist(), signal.grad.tolist()) == (torch.float16, [1], [0, 1, 0])


def pooled(x):
    largest = numcol.reduce_windows(x, 3, "max", stride=2, padding=1)
    return numcol.reduce_windows(largest.sin(), 2, "mean").square().sum()


def in_pytorch(x):
    return F.avg_pool2d(F.max_pool2d(x, 3, 2, 1).sin(), 2, 1).square().sum()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda x: torch.vmap(torch.func.grad(f))(torch.stack([x, -x])),
        lambda f: lambda x: torch.func.jvp(torch.func.grad(f), (x,), (x,))[1],
        lambda f: torch.func.jacrev(torch.func.grad(f)),
        lambda f: compiled(torch.func.grad(f), fullgraph=True),
    ],
)
def test_transforms(transform):
    image = torch.randn(1, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    close(transform(pooled)(image), transform(in_pytorch)(image))


def test_one_compiled_graph_serves_every_size():
    function = compiled(pooled, fullgraph=True, dynamic=True)
    for count, shape in enumerate([(2, 3, 8, 10), (4, 2, 12, 6)]):
        image = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=count > 0):
            assert_same_with_gradients(function(image), in_pytorch(image), [image])


def test_a_compiled_call_follows_its_footprint():
    footprint, signal = torch.tensor([True, False]), torch.tensor([1.0, 2.0])
    function = compiled(lambda x: numcol.reduce_windows(x, 2, "sum", footprint=footprint))
    assert function(signal).item() == 1
    footprint[1] = True
    assert function(signal).item() == 3


def ends(first, second):
    return first.min(), second.max()


CALLS = {
    "indices": lambda x: numcol.reduce_windows(x, 3, "min", footprint=CROSS, return_indices=True),
    "quantile": lambda x: numcol.reduce_windows(
        x, 3, "quantile", q=0.3, padding=1, pad_mode=("wrap", "edge")
    ),
    "gradient": lambda x: numcol.reduce_windows_grad(x, x, 3, "max", padding="same", pad_value=-0.5),
    "map": lambda x: numcol.map_windows(ends, (x, x + 1), 3, dtype=(np.float32, np.float64)),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, image):
        return self.function(image)


@pytest.mark.parametrize("name", CALLS)
def test_traced_calls(name):
    function, example = CALLS[name], torch.zeros(5, 6)
    image = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    expected = function(image)
    for traced in (
        compiled(function, fullgraph=name != "map"),
        make_fx(function)(example),
        torch.export.export(Module(function), (example,), strict=False).module(),
        torch.fx.symbolic_trace(Module(function)),
    ):
        close(traced(image), expected, rtol=0, atol=0)
    with FakeTensorMode() as mode:
        fakes = function(mode.from_tensor(image))
    pairs = zip(fakes, expected, strict=True) if type(expected) is tuple else [(fakes, expected)]
    assert all((fake.shape, fake.dtype) == (real.shape, real.dtype) for fake, real in pairs)


@pytest.mark.parametrize("name", ["quantile", "map"])
def test_what_has_no_derivative_points_to_what_has(name):
    with pytest.raises(ValueError, match=r'image requires grad.*"sum", "mean", "min" and "max".*im2col'):
        CALLS[name](torch.zeros(5, 6, requires_grad=True))
