"""PyTorch's autograd never loses a graph silently, nor misses a write to a tensor."""

import pytest

from tests.support.cases import assert_same_values

torch = pytest.importorskip("torch")


@pytest.fixture
def call(call_at):
    return call_at("usual")


def with_each_one_tracked(call):
    """Yields a name, the tensors, of which that one requires grad, and their result."""
    for arrays, expected in call.twice(torch.tensor):
        call(arrays)  # what this leaves in a cache must not serve
        for name in arrays:
            if name not in call.operation.kept:
                yield name, arrays | {name: arrays[name].clone().requires_grad_()}, expected


def test_a_tracked_input_gives_a_tracked_result_or_an_error(call):
    for name, arrays, expected in with_each_one_tracked(call):
        if call.operation.differentiable:
            result = call(arrays)
            assert result.requires_grad
            assert_same_values(result.detach().numpy(), expected)
        else:
            with pytest.raises(ValueError, match=f"{name}.* requires grad"):
                call(arrays)
        with torch.no_grad():
            assert_same_values(call(arrays).numpy(), expected)


def test_a_tracked_input_cannot_go_with_out_or_a_numpy_array(call):
    for name, arrays, expected in with_each_one_tracked(call):
        out = torch.zeros(expected.shape)
        with pytest.raises(ValueError, match=f"{name}.* requires grad"):
            call(arrays, out=out)
        assert not out.any()
        if name != call.first:
            with pytest.raises(ValueError, match=f"{name}.* requires grad"):
                call(arrays | {call.first: arrays[call.first].numpy()})


def test_out_cannot_be_tracked(call):
    for arrays, expected in call.twice(torch.tensor):
        call(arrays, out=torch.zeros(expected.shape))
        with pytest.raises(ValueError, match="out requires grad"):
            call(arrays, out=torch.zeros(expected.shape, requires_grad=True))


def test_autograd_learns_that_out_changed(call):
    for arrays, expected in call.twice(torch.tensor):
        saved = torch.ones(expected.shape)
        loss = (torch.ones(expected.shape, requires_grad=True) * saved).sum()
        call(arrays, out=saved)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_inference_mode(call):
    with torch.inference_mode():
        for arrays, expected in call.twice(torch.tensor):
            assert_same_values(call(arrays, out=torch.zeros(expected.shape)).numpy(), expected)
