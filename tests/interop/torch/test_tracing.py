"""numcol's own functions under PyTorch's tracers, transforms and modes, against PyTorch's functions."""

import gc
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest

import numcol

torch = pytest.importorskip("torch")
F = torch.nn.functional
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from numcol.compat import torch as ours  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
close = torch.testing.assert_close
SHAPE = 2, 4, 6, 6


def whole(*shape, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).float()


WEIGHT, BIAS, TAPS = whole(4, 4, 3, 3, seed=1), whole(4, seed=2), whole(3, 3, seed=3)
LAYER = numcol.Conv(WEIGHT, BIAS, padding=1)


def times(value, gate):
    return value * gate


def into(x):
    out = x.new_ones(x.shape)
    numcol.col2im(F.unfold(x, 3), x.shape, 3, out=out, accumulate=True)
    return numcol.conv(x, WEIGHT, padding=1, out=torch.empty_like(x)) + out


def folded(cols):
    return F.fold(cols, (6, 6), 3)


GLOBE = {"padding": 1, "pad_mode": ["constant", "wrap"], "pad_value": 2.0}


def round_the_globe(x):
    return F.pad(F.pad(x, (1, 1, 0, 0), "circular"), (0, 0, 1, 1), value=2)


# Each has numcol's call, and the same in PyTorch's terms.
CALLS = {
    "conv": (
        lambda x: numcol.conv(x, WEIGHT, BIAS, stride=2, padding="same", epilogue="relu"),
        lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), WEIGHT, BIAS, 2).relu(),
    ),
    "padded": (lambda x: numcol.conv(x, WEIGHT, **GLOBE), lambda x: F.conv2d(round_the_globe(x), WEIGHT)),
    "padded integers": (
        lambda x: numcol.conv_grad_weight(x.to(torch.int8), x.to(torch.int8), WEIGHT.shape, **GLOBE),
        lambda x: torch.nn.grad.conv2d_weight(round_the_globe(x), WEIGHT.shape, x).int(),
    ),
    "transpose": (
        lambda x: numcol.conv_transpose(x, WEIGHT, 0.5, stride=2, output_padding=1),
        lambda x: F.conv_transpose2d(x, WEIGHT, None, 2, 0, 1) + 0.5,
    ),
    "grad_image": (
        lambda x: numcol.conv_grad_image(x, WEIGHT, x.shape, padding=1),
        lambda x: F.conv_transpose2d(x, WEIGHT, padding=1),
    ),
    "grad_weight": (
        lambda x: numcol.conv_grad_weight(x, x, WEIGHT.shape, padding=1),
        lambda x: torch.nn.grad.conv2d_weight(x, WEIGHT.shape, x, padding=1),
    ),
    "im2col": (
        lambda x: numcol.im2col(x, 3, padding=1, pad_value=2.0),
        lambda x: F.unfold(F.pad(x, (1, 1, 1, 1), value=2), 3),
    ),
    "col2im": (
        lambda x: numcol.col2im(F.unfold(x, 3), x.shape, 3, weights=TAPS),
        lambda x: folded(F.unfold(x, 3) * TAPS.repeat(4, 1, 1).reshape(-1, 1)),
    ),
    "max": (lambda x: numcol.col2im(F.unfold(x, 3), x.shape, 3, reduce="max"), lambda x: x),
    "integers": (
        lambda x: numcol.conv(x.to(torch.int8), WEIGHT.to(torch.int8), 3),
        lambda x: F.conv2d(x, WEIGHT).int() + 3,
    ),
    "integer columns": (
        lambda x: numcol.col2im(numcol.im2col(x.to(torch.int8), 3), x.shape, 3),
        lambda x: folded(F.unfold(x, 3)).long(),
    ),
    "function": (
        lambda x: numcol.conv(x, WEIGHT, padding=1, epilogue=times, operands=(x,)),
        lambda x: F.conv2d(x, WEIGHT, padding=1) * x,
    ),
    "Conv": (lambda x: LAYER(x), lambda x: F.conv2d(x, WEIGHT, BIAS, padding=1)),
    "out": (into, lambda x: F.conv2d(x, WEIGHT, padding=1) + 1 + folded(F.unfold(x, 3))),
    "compat": (
        lambda x: ours.fold(ours.unfold(ours.conv2d(x, WEIGHT, BIAS, padding=1), 3), x.shape[2:], 3),
        lambda x: folded(F.unfold(F.conv2d(x, WEIGHT, BIAS, padding=1), 3)),
    ),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


# Each makes a function of a function, and of an example whose values must not stick.
WRAPPERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "pre_dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
    "export": lambda f, x: torch.export.export(Module(f), (x,), strict=False).module(),
    "compile": lambda f, x: compiled(f, fullgraph=f is not CALLS["function"][0]),
    "functionalize": lambda f, x: torch.func.functionalize(f),
    "captured": lambda f, x: lambda y: torch.func.functionalize(lambda _: f(y))(x),
    "vmap": lambda f, x: lambda y: torch.vmap(f)(torch.stack([x, y]))[1],
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(Module(f)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_traced_call_gives_the_result(wrapper, name):
    function, reference = CALLS[name]
    wrapped = WRAPPERS[wrapper](function, torch.zeros(SHAPE))
    close(wrapped(whole(*SHAPE)), reference(whole(*SHAPE)), rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_ordinary_tensors_give_a_fake_result_in_fake_mode(name):
    (function, reference), image = CALLS[name], whole(*SHAPE)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        result = function(image)
    expected = reference(image)
    assert (result.fake_mode, result.shape, result.dtype) == (mode, expected.shape, expected.dtype)


@pytest.mark.parametrize("name", ["grad_weight", "integers"])
def test_vmap_over_no_calls(name):
    function, reference = CALLS[name]
    close(torch.vmap(function)(torch.zeros(0, *SHAPE)), reference(whole(*SHAPE))[None][:0])


def chain(conv, unfold):
    return lambda x, weight=WEIGHT: unfold(conv(x, weight, padding=1).tanh(), 2).square().sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.functionalize(torch.func.grad(f)),
        lambda f: torch.func.grad(torch.func.functionalize(f)),
        lambda f: torch.func.grad(lambda x: torch.vmap(f)(torch.stack([x, -x])).sum()),
        lambda f: lambda x: torch.func.jvp(torch.func.grad(f), (x,), (x,))[1],
        lambda f: torch.func.grad(make_fx(lambda x: f(x))(torch.zeros(SHAPE))),
        lambda f: compiled(torch.func.grad(f), fullgraph=True),
        lambda f: lambda x: torch.autograd.grad(compiled(f, fullgraph=True)(x.requires_grad_()), x),
    ],
)
def test_derivatives_pass_through(transform):
    expected = transform(chain(F.conv2d, F.unfold))(whole(*SHAPE) / 8)
    for pair in (numcol.conv, numcol.im2col), (ours.conv2d, ours.unfold):
        close(transform(chain(*pair))(whole(*SHAPE) / 8), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["function", "Conv"])
def test_a_graph_without_a_derivative_says_so(name):
    function, image = CALLS[name][0], whole(*SHAPE)
    graph = make_fx(function)(image)
    with pytest.raises(ValueError, match="requires grad"):
        torch.vmap(function)(image[None].requires_grad_())
    with pytest.raises(ValueError, match="requires grad"):
        torch.func.jvp(graph, (image,), (image,))
    with pytest.raises(ValueError, match="requires grad"):
        graph(image.requires_grad_())


def there_and_back(conv, transpose, unfold, fold):
    def function(x):
        image = transpose(conv(x, WEIGHT, padding=1), WEIGHT, padding=1)
        return fold(unfold(image, 3), x.shape, 3)

    return function


THERE_AND_BACK = there_and_back(numcol.conv, numcol.conv_transpose, numcol.im2col, numcol.col2im)
IN_PYTORCH = there_and_back(F.conv2d, F.conv_transpose2d, F.unfold, lambda c, s, k: F.fold(c, s[2:], k))


def test_one_compiled_graph_serves_every_size():
    function = compiled(THERE_AND_BACK, fullgraph=True, dynamic=True)
    close(function(whole(2, 4, 6, 7)), IN_PYTORCH(whole(2, 4, 6, 7)))
    with torch._dynamo.config.patch(error_on_recompile=True):
        close(function(whole(3, 4, 9, 8)), IN_PYTORCH(whole(3, 4, 9, 8)))


def test_an_exported_graph_is_saved_and_serves_other_sizes():
    def mixed(x):
        return THERE_AND_BACK(x) + CALLS["integers"][0](x).sum()

    sizes = {0: torch.export.Dim("batch"), 2: torch.export.Dim("height", min=5)}
    program = torch.export.export(Module(mixed), (whole(*SHAPE),), dynamic_shapes=(sizes,), strict=False)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    image = whole(3, 4, 9, 6)
    close(torch.export.load(file).module()(image), IN_PYTORCH(image) + CALLS["integers"][1](image).sum())


def test_functions_are_first_compiled_while_export_has_replaced_max(python):
    python("""
        import builtins, math, numcol, torch

        def clipped(w):
            return max(w[0], min(w[1], 3.0))

        class Model(torch.nn.Module):
            def forward(self, x):
                patched = builtins.max
                floored = numcol.conv(x, [1.0], epilogue=lambda v: max(v, 2.0))
                mapped = numcol.map_windows(clipped, x, 2)
                assert builtins.max is patched
                return floored, mapped

        x = torch.tensor([1.0, 5.0, 0.0, 2.0])
        floored, mapped = torch.export.export(Model(), (x,), strict=False).module()(x)
        assert floored.tolist() == [2, 5, 2, 2] and mapped.tolist() == [3, 5, 2]
        assert numcol.map_windows(lambda w: max(math.pow(w[0], 2), 2), x, 2).tolist() == [2, 25, 2]
    """)


def test_a_trace_whose_pads_depend_on_the_size_refuses_another():
    traced = torch.jit.trace(CALLS["conv"][0], whole(*SHAPE))
    close(traced(whole(3, 4, 6, 6)), CALLS["conv"][1](whole(3, 4, 6, 6)))
    with pytest.raises(RuntimeError, match="unflatten"):
        traced(whole(2, 4, 7, 7))


def test_what_compile_cannot_hold_runs_outside_its_graph():
    window = numcol.Window(3, padding=1)

    def function(x):
        layer = numcol.Conv(x[:, :, :3, :3], dtype=np.float32)
        plain = numcol.im2col(x.numpy(), window)
        return layer(x), torch.from_numpy(plain), numcol.map_patches(lambda batch: batch * 2, x, 4)

    image = whole(*SHAPE)
    close(
        compiled(function)(image),
        (F.conv2d(image, image[:, :, :3, :3]), F.unfold(image, 3, padding=1), image * 2),
    )
    close(compiled(lambda x: numcol.im2col(x, window), fullgraph=True)(image), F.unfold(image, 3, padding=1))
    close(compiled(numcol.conv)(image, WEIGHT), F.conv2d(image, WEIGHT))


@pytest.mark.parametrize("wrapper", ["make_fx", "jit.trace", "symbolic_trace"])
def test_a_graph_has_its_epilogue_as_it_was_traced(wrapper):
    def function(x):
        return numcol.conv(x, WEIGHT, epilogue=lambda value: value * scale, dtype=np.float32)

    scale, image = 2.0, whole(*SHAPE)
    graph = WRAPPERS[wrapper](function, torch.zeros(SHAPE))
    scale = 3.0
    gc.collect()
    close(graph(image), 2 * F.conv2d(image, WEIGHT))


def test_a_graph_keeps_its_conv_and_tells_it_from_another():
    image, weights = whole(*SHAPE), [WEIGHT, -WEIGHT]
    layers = [numcol.Conv(weight) for weight in weights]
    graphs, run = (
        [make_fx(Module(layer))(image) for layer in layers],
        compiled(lambda f, x: f(x), fullgraph=True),
    )
    results = [run(layer, image) for layer in (*layers, pickle.loads(pickle.dumps(layers[1])))]
    del layers
    gc.collect()
    close(
        [*results, *(graph(image) for graph in graphs)],
        [F.conv2d(image, weights[i]) for i in (0, 1, 1, 0, 1)],
    )


@pytest.mark.parametrize("name", ["conv", "padded", "transpose", "Conv"])
@pytest.mark.parametrize("wrapper", [lambda f: f, compiled])
def test_autocast(name, wrapper):
    (function, reference), image = CALLS[name], whole(*SHAPE)
    with torch.autocast("cpu", torch.bfloat16):
        result, expected = wrapper(function)(image), reference(image)
    close(result, expected)
    assert (result.dtype, function(image).dtype) == (torch.bfloat16, torch.float32)


def test_what_autocast_leaves_alone():
    image = whole(*SHAPE) / 3
    expected = F.conv2d(image, WEIGHT)
    with torch.autocast("cpu", torch.bfloat16):
        close(numcol.conv(image, WEIGHT, dtype="float32"), expected)
        close(numcol.conv(image, WEIGHT, out=torch.empty_like(expected)), expected)
        close(numcol.conv(image.double(), WEIGHT.double()).float(), expected)
        close(numcol.im2col(image, 1), image.flatten(2))
        close(numcol.map_patches(lambda batch: batch, image, 4), image)


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments)
        if result.requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"max"}))
def test_flops_are_counted_as_pytorchs(name):
    function, reference = CALLS[name]
    assert flops(function, whole(*SHAPE)) == flops(reference, whole(*SHAPE))


def test_flops_of_a_backward_pass():
    tensors = whole(*SHAPE).requires_grad_(), whole(5, 4, 3, 2).requires_grad_()
    assert flops(numcol.conv, *tensors) == flops(F.conv2d, *tensors) > 0


def test_a_counter_made_before_numcol_meets_a_tensor():
    program = """
import torch, numcol
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter, torch._subclasses.FakeTensorMode():
    numcol.conv(torch.ones(5), torch.ones(2))
with counter:
    numcol.conv(torch.ones(5), torch.ones(2))
print(counter.get_total_flops())"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["16"], done.stderr


class Tagged(torch.Tensor):
    """Hands its tag on, as MONAI's tensors do their metadata."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        if isinstance(result, cls):
            result.tag = next((each.tag for each in args if hasattr(each, "tag")), None)
        return result


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"out"}))
def test_a_subclass_is_kept(name):
    (function, reference), image = CALLS[name], whole(*SHAPE).as_subclass(Tagged)
    image.tag = "spacing"
    result = function(image)
    assert (type(result), result.tag) == (Tagged, "spacing")
    close(result.as_subclass(torch.Tensor), reference(whole(*SHAPE)))


def test_a_subclass_as_the_weight_and_a_parameter_as_the_image():
    assert type(numcol.conv(whole(*SHAPE), WEIGHT.as_subclass(Tagged))) is Tagged
    assert type(numcol.conv(torch.nn.Parameter(whole(*SHAPE)), WEIGHT)) is torch.Tensor


def test_a_wrapper_subclass_gets_the_operator():
    pytest.importorskip("expecttest")
    from torch.testing._internal.two_tensor import TwoTensor

    image = whole(*SHAPE)
    result = numcol.conv(TwoTensor(image, -image), WEIGHT)
    close((result.a, result.b), (F.conv2d(image, WEIGHT), F.conv2d(-image, WEIGHT)))


def test_a_weight_on_the_meta_device_yields_no_real_result():
    with pytest.raises(ValueError, match="must be on cpu"):
        ours.conv2d(whole(*SHAPE), WEIGHT.to("meta"))


def test_a_default_device_changes_nothing():
    image = whole(*SHAPE)
    with torch.device("meta"):
        results = [CALLS[name][0](image) for name in ("conv", "im2col", "Conv")]
    close(results, [CALLS[name][1](image) for name in ("conv", "im2col", "Conv")])


def test_a_tracked_tap_of_weight_zero_does_not_count():
    cols = torch.tensor([[torch.nan, torch.nan], [1, 2]], requires_grad=True)
    image = numcol.col2im(cols, (3,), 2, reduce="mean", weights=[0, 1])
    image.sum().backward()
    assert (image.tolist(), cols.grad.tolist()) == ([0, 1, 2], [[0, 0], [1, 1]])


def test_a_tracked_maximum_keeps_values_that_are_not_finite():
    cols = torch.tensor([[torch.inf, -torch.inf, -0.0], [1, -2, torch.nan]], requires_grad=True)
    image = numcol.col2im(cols, (4,), 2, reduce="max")
    image.sum().backward()
    assert str(image.tolist()) == "[inf, 1.0, -0.0, nan]"
    assert cols.grad.tolist() == [[1, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("wrapper", ["make_fx", "compile", "vmap"])
def test_on_a_gpu(gpu, wrapper):
    image, weight = whole(*SHAPE).cuda(), WEIGHT.cuda()
    layer = numcol.Conv(weight, padding=1)

    def function(x):
        return layer(numcol.col2im(numcol.im2col(numcol.conv(x, weight, padding=1), 3), x.shape, 3))

    expected = F.conv2d(folded(F.unfold(F.conv2d(whole(*SHAPE), WEIGHT, padding=1), 3)), WEIGHT, padding=1)
    close(WRAPPERS[wrapper](function, torch.zeros_like(image))(image).cpu(), expected, rtol=1e-5, atol=0.1)


def test_autocast_on_a_gpu(gpu):
    image, weight = whole(*SHAPE).cuda(), WEIGHT.cuda()
    with torch.autocast("cuda"):
        results = numcol.conv(image, weight), numcol.Conv(weight)(image)
    close([result.cpu() for result in results], [F.conv2d(whole(*SHAPE), WEIGHT).half()] * 2)
