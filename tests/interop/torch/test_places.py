"""`at` under PyTorch's derivatives, transforms and tracers."""

import functools

import numpy as np
import pytest

import numcol
from tests.support import places

torch = pytest.importorskip("torch")

AT = [[[0, 1], [-1, 3], [0, 1]], [[2, -2], [9, 0], [1, 1]]]
OPTIONS = {"kernel_size": (2, 2), "layout": "NCHW", "pad_mode": ("constant", "reflect")}


@pytest.fixture
def image(rng):
    return torch.tensor(rng.standard_normal((2, 1, 3, 4)), requires_grad=True)


def there_and_back(image, at):
    return numcol.col2im(numcol.im2col(image, at=at, **OPTIONS) ** 2, image.shape, at=at, **OPTIONS)


def expected_of(image, at):
    values, at = image.detach().numpy(), np.asarray(at)
    return torch.tensor(
        places.col2im(places.im2col(values, at=at, **OPTIONS) ** 2, values.shape, at=at, **OPTIONS)
    )


@pytest.mark.parametrize(
    "at", [AT, np.array(AT[0], np.int8), torch.tensor(AT)], ids=["list", "numpy", "tensor"]
)
def test_derivatives(image, at):
    function = functools.partial(there_and_back, at=at)
    torch.testing.assert_close(function(image), expected_of(image, at))
    assert torch.autograd.gradcheck(function, image, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, image, fast_mode=True)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_the_derivatives_of_reductions_and_weights(rng, reduce):
    def function(cols, weights=None):
        return numcol.col2im(
            cols, (2, 1, 3, 4), at=AT, reduce=reduce, weights=weights, fill_value=3, **OPTIONS
        )

    values = [rng.standard_normal((2, 4, 3)), rng.uniform(1, 2, (2, 2))][: 1 + (reduce == "mean")]
    inputs = [torch.tensor(each, requires_grad=True) for each in values]
    options = dict(zip(["cols", "weights"], values, strict=False), image_shape=(2, 1, 3, 4), **OPTIONS)
    np.testing.assert_allclose(
        function(*inputs).detach(), places.col2im(at=AT, reduce=reduce, fill_value=3, **options)
    )
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


def test_only_the_places_are_kept_for_the_backward_pass(image):
    at, kept = torch.tensor(AT), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.append(each.dtype) or each, lambda each: each
    ):
        numcol.im2col(image, at=at, **OPTIONS)
    assert kept == [torch.int64]


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap(image, dims, own):
    at = torch.tensor(AT if own else AT[0])
    images, lists = torch.stack([image, image + 1, -image]), torch.stack([at, at + 1, -at])
    found = torch.vmap(there_and_back, dims)(images if dims[0] == 0 else image, lists if dims[1] == 0 else at)
    for index in range(3):
        pair = images[index * (dims[0] == 0)], lists[index * (dims[1] == 0)]
        torch.testing.assert_close(found[index], expected_of(*pair))


def test_one_graph_serves_any_places(image):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(there_and_back, backend=counter, fullgraph=True, dynamic=True)
    for count in 5, 7:
        at = torch.arange(2 * count).reshape(count, 2) % 5 - 1
        torch.testing.assert_close(result := compiled(image, at), expected_of(image, at))
        grads = (torch.autograd.grad(each.sum(), image) for each in (result, there_and_back(image, at)))
        torch.testing.assert_close(*grads)
    assert counter.frame_count == 1


def test_integers_are_traced_with_their_places():
    from torch.fx.experimental.proxy_tensor import make_fx

    signal = torch.arange(5, dtype=torch.uint8)
    graph = make_fx(lambda signal, at: numcol.im2col(signal, 2, at=at))(signal, torch.tensor([[0]]))
    assert graph(signal, torch.tensor([[3]])).tolist() == [[3], [4]]


@pytest.mark.parametrize("where", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("tracked", [False, True])
def test_places_on_any_device(gpu, image, where, tracked):
    moved, at = image.detach().to(where[0]).requires_grad_(tracked), torch.tensor(AT, device=where[1])
    result = there_and_back(moved, at.transpose(1, 2).contiguous().transpose(1, 2))
    assert result.device == moved.device
    torch.testing.assert_close(result.cpu(), expected_of(image, AT))


def test_a_cuda_graph_reads_new_places(gpu, image):
    moved, at = image.detach().cuda(), torch.zeros((2, 3, 2), dtype=torch.int64, device="cuda")
    there_and_back(moved, at)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = there_and_back(moved, at)
    at.copy_(torch.tensor(AT))
    graph.replay()
    torch.testing.assert_close(result.cpu(), expected_of(image, AT))
