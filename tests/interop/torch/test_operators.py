"""numcol's operators under PyTorch's autograd, vmap and compiler, against its own checkers."""

import functools

import pytest

import numcol

torch = pytest.importorskip("torch")
F = torch.nn.functional
from numcol.compat import torch as ours  # noqa: E402
from numcol.interop.torch import observers  # noqa: E402
from tests.support.torch_checks import assert_same_with_gradients, close  # noqa: E402

gradcheck = functools.partial(
    torch.autograd.gradcheck, fast_mode=True, check_forward_ad=True, check_batched_grad=False
)
gradgradcheck = functools.partial(torch.autograd.gradgradcheck, fast_mode=True, check_fwd_over_rev=True)


def test_opcheck(random):
    windows = [2, 3], [1, 2], [1, 0, 2, 1], [2, 1], "NCHW", None, "reflect", False, None
    layer = [2, 1], [1, 1, 0, 2], [1, 2], 2, "NCHW", "OIHW", "constant", False, None, False, None
    image, weight, ops = random(2, 4, 6, 7), random(6, 2, 3, 2), torch.ops.numcol
    cols, grad = (
        random(*ops.im2col(image, 0, *windows).shape),
        random(*ops.conv(image, weight, None, *layer).shape),
    )
    for operator, arguments in [
        (ops.im2col, (image, 0, *windows)),
        (ops.col2im, (cols, list(image.shape), "sum", *windows)),
        (ops.conv, (image, weight, random(6), *layer)),
        (ops.conv, (image, weight, None, *layer, 2.5)),
        (ops.conv_grad_image, (grad, weight, list(image.shape), *layer)),
        (ops.conv_grad_weight, (grad, image, list(weight.shape), *layer)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


_BACK = {
    "image_shape": (5, 4, 2),
    "kernel_size": (3, 2),
    "stride": (1, 3),
    "padding": 1,
    "layout": "HWC",
    "order": "L C *K",
}
_COLS = 10, 2, 3, 2
_GROUPED = {
    "layout": "NWGC",
    "weight_layout": "WIGO",
    "stride": 2,
    "padding": "same",
    "pad_mode": "wrap",
    "flip": True,
}
_PADDED = {"padding": (1, 2), "stride": (1, 2), "pad_mode": ["constant", "wrap"], "pad_value": 1.5}
DIFFERENTIABLE = {
    "unfold": (lambda x: ours.unfold(x, (2, 3), 2, 1, (1, 2)), [(2, 2, 5, 6)]),
    "fold": (lambda x: ours.fold(x, (4, 5), 2, padding=1, stride=2), [(8, 9)]),
    "conv1d": (lambda *t: ours.conv1d(*t, padding="same", dilation=3), [(2, 7), (3, 2, 2), (3,)]),
    "conv2d": (lambda *t: ours.conv2d(*t, stride=2, padding=1, groups=2), [(2, 4, 5, 4), (6, 2, 3, 2), (6,)]),
    "conv3d": (lambda *t: ours.conv3d(*t), [(1, 2, 3, 4, 3), (2, 2, 2, 2, 1)]),
    "im2col": (
        lambda x: numcol.im2col(x, 3, padding="full", pad_value=2, layout="HWC", flip=True),
        [(3, 4, 2)],
    ),
    "mirrored": (lambda x: numcol.im2col(x, 2, padding=3, pad_mode="symmetric", order="*L K"), [(3, 4)]),
    "weighted": (lambda x, w: numcol.col2im(x, weights=w, flip=True, **_BACK), [_COLS, (3, 2)]),
    "mean": (lambda x: numcol.col2im(x, reduce="mean", fill_value=7, **_BACK), [_COLS]),
    "hann": (lambda x: numcol.col2im(x, reduce="mean", weights="hann", pad_mode="edge", **_BACK), [_COLS]),
    "max": (lambda x: numcol.col2im(x, reduce="max", fill_value=-1, **_BACK), [_COLS]),
    "conv": (lambda *t: numcol.conv(*t, epilogue="gelu", **_GROUPED), [(2, 6, 2, 3), (3, 3, 2, 4), (2, 4)]),
    "filter": (lambda *t: numcol.conv(*t, 0.5, layout="HWC", weight_layout="HW"), [(4, 5, 3), (2, 2)]),
    "transpose": (
        lambda *t: numcol.conv_transpose(*t, dilation=2, output_padding=1),
        [(1, 2, 4), (2, 3, 2), (3,)],
    ),
    "grad_weight": (lambda *t: numcol.conv_grad_weight(*t, (2,), stride=2), [(3,), (7,)]),
    "padded im2col": (lambda x: numcol.im2col(x, 2, **_PADDED), [(3, 4)]),
    "padded conv": (lambda *t: numcol.conv(*t, **_PADDED), [(2, 2, 3, 4), (3, 2, 2, 3), (3,)]),
    "padded grad_image": (lambda *t: numcol.conv_grad_image(*t, (3, 4), **_PADDED), [(4, 3), (2, 3)]),
    "padded grad_weight": (lambda *t: numcol.conv_grad_weight(*t, (2, 3), **_PADDED), [(4, 3), (3, 4)]),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives(name, random):
    function, shapes = DIFFERENTIABLE[name]
    tensors = [random(*shape) for shape in shapes]
    close(function(*tensors), function(*(tensor.detach() for tensor in tensors)))
    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors)


def test_complex_derivatives(random):
    function, shapes = DIFFERENTIABLE["conv1d"]
    tensors = [random(*shape, dtype=torch.complex128) for shape in shapes]
    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors)


def test_derivatives_with_a_complex_pad_value(random):
    tensors = [random(size, dtype=torch.complex128) for size in (4, 3)]
    function = functools.partial(numcol.conv, padding=2, pad_value=1 - 2j)
    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors)


@pytest.mark.parametrize(("dtype", "pad_value"), [(torch.uint8, 200), (torch.float16, 0.1)])
def test_a_pad_value_is_rounded_to_the_images_dtype_first(random, device, dtype, pad_value):
    image, weight = torch.arange(5, device=device).to(dtype), random(3)
    padded = F.pad(image, (2, 2), value=pad_value).double()
    results = numcol.conv(image, weight, padding=2, pad_value=pad_value), padded.unfold(0, 3, 1) @ weight
    assert_same_with_gradients(*results, [weight])


def test_a_nan_in_the_padding_stays_out_of_the_images_gradient(random):
    image, weight = random(5), random(3)
    results = (numcol.conv(image, weight, padding=1, pad_value=value).sum() for value in (torch.nan, 0))
    close(*(torch.autograd.grad(result, image) for result in results))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_gradients_for_each_sample_with_a_pad_value(random, axes):
    def by_hand(image, weight):
        padded = F.pad(F.pad(image, (2, 2, 0, 0), "circular"), (0, 0, 1, 1), value=1.5)
        return F.conv2d(padded, weight, stride=(1, 2))

    def gradients(conv):
        return torch.vmap(torch.func.grad(lambda *t: conv(*t).square().sum(), (0, 1)), axes)(*tensors)

    shapes = (2, 2, 3, 4), (3, 2, 2, 3)
    tensors = [random(*[3] * (axis == 0), *shape) for shape, axis in zip(shapes, axes, strict=True)]
    close(gradients(functools.partial(numcol.conv, **_PADDED)), gradients(by_hand))


def test_taps_that_tie_share_the_gradient_of_a_maximum():
    cols = torch.tensor([[1.0, 5.0], [5.0, 2.0]], dtype=torch.float64, requires_grad=True)
    numcol.col2im(cols, (3,), 2, reduce="max").sum().backward()
    assert cols.grad.tolist() == [[1, 0.5], [0.5, 1]]


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, 0), (0, 2, None), (None, None, 0)])
def test_vmap(axes, random):
    shapes = (2, 4, 5, 4), (6, 2, 3, 2), (6,)
    tensors = [
        random(*shape) if axis is None else random(3, *shape).movedim(0, axis)
        for shape, axis in zip(shapes, axes, strict=True)
    ]

    def layer(module, image, weight, bias):
        cols = module.unfold(module.conv2d(image, weight, bias, padding=1, groups=2), 2)
        return module.fold(cols, (5, 5), 2)

    results = (torch.vmap(functools.partial(layer, module), axes)(*tensors) for module in (ours, F))
    assert_same_with_gradients(*results, tensors)


def test_gradients_for_each_sample(random):
    def loss(module, weight, image):
        return module.unfold(module.conv2d(image, weight), 2).square().sum()

    weight, images = random(3, 2, 2, 2), random(4, 2, 5, 5)
    close(
        *(
            torch.vmap(torch.func.grad(functools.partial(loss, m)), (None, 0))(weight, images)
            for m in (ours, F)
        )
    )


def network(module, image, weight, bias):
    features = module.conv2d(image, weight, bias, padding="same").relu()
    return module.fold(module.unfold(features, 3, padding=1).tanh(), image.shape[2:], 3, padding=1)


def test_compile(random, device):
    # Inductor needs a C++ compiler for the CPU, which numcol's users need not have.
    compiled = torch.compile(
        network, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    weight, bias = random(4, 3, 3, 3), random(4)
    for image in random(2, 3, 6, 7), random(5, 3, 9, 8):
        assert_same_with_gradients(
            compiled(ours, image, weight, bias), network(F, image, weight, bias), [image, weight, bias]
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracked", [False, True])
def test_whoever_watches_sees_the_operator(tracked):
    """An unobserved call goes round the dispatcher."""
    from torch.fx.experimental.proxy_tensor import make_fx

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    def cut(image):
        return ours.unfold(image, 2)

    image, seen = torch.randn(1, 2, 3, 3, requires_grad=tracked), []
    with Watcher():
        cut(image)
    assert "numcol.im2col.default" in seen
    assert "numcol.im2col" in make_fx(cut)(image).code
    assert "numcol::im2col" in str(torch.jit.trace(cut, image).graph)
    with torch.autograd.profiler.profile() as profile:
        cut(image)
    assert "numcol::im2col" in {event.name for event in profile.function_events}
    assert cut(image.to("meta")).shape == (1, 8, 4)
    close(cut(torch._efficientzerotensor(image.shape)), torch.zeros(1, 8, 4))
    assert observers.is_unobserved([image, None])


def test_a_cuda_graph_of_forward_and_backward(gpu):
    def tensors():
        return [
            torch.randn(shape, device="cuda").double().requires_grad_()
            for shape in ((2, 3, 6, 7), (4, 3, 3, 3), (4,))
        ]

    graphed, given = (
        torch.cuda.make_graphed_callables(lambda *t: network(ours, *t), tuple(tensors())),
        tensors(),
    )
    assert_same_with_gradients(graphed(*given), network(F, *given), given)
