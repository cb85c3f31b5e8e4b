"""An eager call is prepared once. Whatever changes between calls, the next one must agree with PyTorch's."""

import functools
import itertools
import math
import weakref

import numpy as np
import pytest

import numcol

torch = pytest.importorskip("torch")
F = torch.nn.functional
from numcol.compat import torch as ours  # noqa: E402
from tests.support.torch_checks import assert_same_with_gradients, close  # noqa: E402

CALLS = {
    "conv2d": (lambda m, *t: m.conv2d(*t, 2, [1, 0], groups=2), [(2, 4, 5, 6), (6, 2, 3, 2), (6,)]),
    "transpose": (lambda m, *t: m.conv_transpose2d(*t, 2, 1, 1), [(2, 4, 3, 2), (4, 2, 3, 3), (2,)]),
    "max_pool2d": (lambda m, x: m.max_pool2d(x, 3, 2, 1), [(2, 4, 5, 6)]),
    "avg_pool2d": (lambda m, x: m.avg_pool2d(x, 2), [(2, 4, 5, 6)]),
    "unfold": (lambda m, x: m.unfold(x, 2), [(2, 4, 5, 6)]),
    "fold": (lambda m, x: m.fold(x, torch.Size([3, 4]), 2), [(2, 8, 6)]),
}


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@pytest.mark.parametrize("name", CALLS)
def test_repeated_calls_on_other_memory(name, random):
    function, shapes = CALLS[name]
    for form in torch.clone, misaligned, channels_last, lambda each: torch._neg_view(-each), torch.clone:
        for _ in range(2):
            tensors = [random(*shape) for shape in shapes]
            result, expected = function(ours, *map(form, tensors)), function(F, *tensors)
            grad = torch.randn_like(expected)
            close(result, expected)
            close(
                torch.autograd.grad(result, tensors, form(grad)), torch.autograd.grad(expected, tensors, grad)
            )


@pytest.mark.parametrize("name", CALLS)
def test_results_may_be_changed_and_saved_tensors_moved(name, random):
    function, shapes = CALLS[name]
    tensors = [random(*shape) for shape in shapes]
    expected = torch.autograd.grad(function(F, *tensors).relu_().sum(), tensors)
    for unpack in torch.clone, channels_last, misaligned, torch.clone:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            result = function(ours, *tensors).relu_()
        close(torch.autograd.grad(result.sum(), tensors), expected)


@pytest.mark.parametrize("name", ["conv2d", "transpose", "max_pool2d"])
def test_a_batch_of_gradients(name, random):
    function, shapes = CALLS[name]
    tensors, found = [random(*shape) for shape in shapes], []
    grads = random(3, *function(F, *tensors).shape).detach()
    for module in ours, F:
        backward = functools.partial(torch.autograd.grad, function(module, *tensors), tensors)
        found.append(torch.vmap(backward)(grads))
    close(*found)


@pytest.mark.parametrize("name", ["conv2d", "transpose"])
def test_second_derivatives_under_autocast(name, device):
    """Small integers make every sum exact."""
    function, shapes = CALLS[name]
    tensors, found = (
        [torch.randint(-1, 2, shape, device=device).float().requires_grad_() for shape in shapes],
        [],
    )
    for module, is_leaf in (F, True), (ours, True), (ours, True), (ours, False):
        with torch.autocast(device, torch.bfloat16):
            result = function(module, *(each if is_leaf else each * 1 for each in tensors))
        plain = torch.autograd.grad(result.sum(), tensors, retain_graph=True)
        first = torch.autograd.grad(result.sum(), tensors[:2], create_graph=True)
        found.append((result, plain, first, torch.autograd.grad(sum(map(torch.sum, first)), tensors[:2])))
        close(found[-1], found[0], rtol=0, atol=0)


def test_autocast_sees_a_weight_that_has_changed(device):
    layer = ours.Conv2d(4, 2, 1, bias=False, device=device)
    with torch.autocast(device, torch.bfloat16):
        for value in 1, 2, 3:
            layer.weight.data.fill_(value)
            result = layer(torch.ones(1, 4, 2, 2, device=device))
            assert result.unique().tolist() == [4 * value]
    with torch.no_grad():
        layer.weight.zero_()  # as in PyTorch, the backward pass has the cast
    result.sum().backward()
    assert layer.weight.grad.unique().tolist() == [4]


def test_a_weight_changed_before_the_backward_pass_is_noticed(random):
    image, weight = random(1, 2, 4), random(2, 2, 3)
    result = ours.conv1d(image, weight)
    with torch.no_grad():
        weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_weights_gradient_has_its_strides(random):
    image, weight = channels_last(random(2, 4, 5, 6)), random(6, 4, 3, 2)
    for form in torch.clone, channels_last:
        (grad,) = torch.autograd.grad(ours.conv2d(image, given := form(weight)).sum(), given)
        assert grad.stride() == given.stride()


def test_a_known_call_still_has_its_checks():
    image, weight = torch.ones(1, 1, 4, 4).double(), torch.ones(1, 1, 2, 2).double()
    for stride in 1, (1, 1), [1, 1], np.int64(1), 1:
        assert ours.conv2d(image, weight, stride=stride).unique().tolist() == [4]
    for stride in 1.0, True, (1, 1.0):
        with pytest.raises(TypeError, match="stride"):
            ours.conv2d(image, weight, stride=stride)
    if "cuda" not in numcol.available_backends():
        with numcol.use_backend("cuda"), pytest.raises(numcol.BackendError):
            ours.conv2d(image, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="weight must be a dense tensor"):
        ours.conv2d(image, weight)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("offset", [0, 64])
def test_freed_memory_is_noticed_in_a_known_call(name, offset, random):
    function, shapes = CALLS[name]
    for freed in range(len(shapes)):
        tensors = [random(offset + math.prod(shape)).detach()[offset:].view(shape) for shape in shapes]
        for _ in range(3):
            function(ours, *tensors)
        tensors[freed].untyped_storage().resize_(0)
        with pytest.raises(TypeError, match="storage is empty"):
            function(ours, *tensors)


def test_many_forms_with_as_many_elements(random):
    shapes = [*itertools.permutations((2, 3, 4)), (1, 4, 6), (6, 2, 2), (1, 3, 8), (1, 2, 12)]
    for shape, mode in itertools.product(shapes * 2, [torch.enable_grad, torch.inference_mode] * 2):
        with mode():
            image = random(*shape)
            for each in image, image.mT, image.detach():
                result, expected = ours.avg_pool1d(each, 2), F.avg_pool1d(each, 2)
                assert result.requires_grad == expected.requires_grad
                assert result.is_inference() == expected.is_inference()
                close(result, expected)


def test_a_tensor_that_is_its_own_weight(random):
    for _ in range(3):
        both = random(2, 2, 3)
        assert_same_with_gradients(ours.conv1d(both, both), F.conv1d(both, both), [both])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("MaxPool2d", {"stride": 1, "padding": 1, "dilation": 2, "ceil_mode": True, "return_indices": True}),
        ("AvgPool2d", {"padding": 1, "count_include_pad": False, "ceil_mode": True, "divisor_override": 3}),
    ],
)
def test_a_pool_follows_its_attributes(name, changes, random):
    mine, theirs = (getattr(module, name)(3, 2) for module in (ours, torch.nn))
    image = random(1, 2, 6, 8).detach()
    for attribute, value in changes.items():
        for layer in mine, theirs:
            layer(image)
            setattr(layer, attribute, value)
        close(mine(image), theirs(image))


def test_a_prepared_call_keeps_no_tensor(random):
    tensors = random(1, 2, 7, 3), random(2, 2, 1, 1)
    for _ in range(2):
        torch.autograd.grad(ours.avg_pool2d(ours.conv2d(*tensors), 2).sum(), tensors)
    references = [weakref.ref(each) for each in tensors]
    del tensors
    assert all(each() is None for each in references)


def test_a_result_too_large_is_refused():
    with pytest.raises(MemoryError, match="the result"):
        ours.conv_transpose2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1), stride=2**22)


def test_a_large_result_and_the_profiler(random):
    tensors = random(1, 2, 300, 300), random(6, 2, 1, 1)
    for _ in range(2):
        with torch.autograd.profiler.profile() as profile:
            assert_same_with_gradients(*(m.conv2d(*tensors).relu_() for m in (ours, F)), tensors)
    names = {event.name for event in profile.function_events}
    assert {"numcol::conv", "numcol::conv_grad_image", "numcol::conv_grad_weight"} <= names


@pytest.mark.parametrize("name", ["conv2d", "max_pool2d"])
def test_a_backward_pass_inside_a_compiled_function(name, random):
    function, shapes = CALLS[name]
    tensors = [random(*shape) for shape in shapes]
    torch.compile(lambda loss: (2 * loss).backward(), backend="eager")(function(ours, *tensors).sum())
    close([each.grad for each in tensors], torch.autograd.grad(2 * function(F, *tensors).sum(), tensors))
