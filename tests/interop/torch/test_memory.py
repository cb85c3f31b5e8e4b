"""A tensor without plain memory must never reach a kernel."""

import numpy as np
import pytest

import numcol

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def freed(tensor):
    """As FSDP leaves a parameter, and not at the start of its storage."""
    whole = torch.ones(tensor.numel() + 3)
    part = whole[3:].view(tensor.shape)
    whole.untyped_storage().resize_(0)
    return part


def escaped(tensor):
    kept = []
    torch.vmap(lambda each: kept.append(each) or each)(tensor[None])
    return kept[0]


HOLLOW = {
    "meta": lambda tensor: tensor.to("meta"),
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "functional": torch._to_functional_tensor,
    "batched": escaped,
    "sparse": lambda tensor: tensor.to_sparse(),
    "compressed": lambda tensor: tensor.to_sparse_csr(),
    "mkldnn": lambda tensor: tensor.to_mkldnn(),
    "nested": lambda tensor: torch.nested.nested_tensor(list(tensor)),
    "jagged": lambda tensor: torch.nested.nested_tensor(list(tensor), layout=torch.jagged),
    "freed": freed,
}
PLACES = {
    "image": lambda tensor: numcol.map_patches(lambda batch: batch, tensor, 2),
    "weight": lambda tensor: numcol.conv(np.ones((4, 4), np.float32), tensor),
    "bias": lambda tensor: numcol.conv(np.ones((4, 4), np.float32), np.ones((2, 2), np.float32), tensor),
    "operands": lambda tensor: numcol.conv(
        np.ones((2, 2)), np.ones((1, 1)), epilogue=max, operands=(tensor,)
    ),
    "weights": lambda tensor: numcol.col2im(np.ones((4, 1), np.float32), (2, 2), 2, weights=tensor),
    "out": lambda tensor: numcol.im2col(torch.ones(3), 2, out=tensor),
}


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_without_memory_is_refused_by_name(kind, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name}.* must"):
        PLACES[name](HOLLOW[kind](torch.ones(2, 2)))


def test_a_zero_tensor_reads_as_zeros_and_cannot_be_written():
    zeros = torch._efficientzerotensor((2, 2))
    assert numcol.conv(torch.ones(3, 3), zeros, 1.0).tolist() == [[1, 1], [1, 1]]
    assert numcol.im2col(zeros, 2).tolist() == [[0]] * 4
    with pytest.raises(TypeError, match="out must"):
        numcol.im2col(torch.ones(3), 2, out=zeros)


@pytest.mark.parametrize("size", [4, 1024])
def test_what_has_no_operator_is_refused_under_a_tracer(size):
    image = torch.ones(size, size)

    def blend(_):
        return numcol.map_patches(lambda batch: batch, image, 2, dtype=np.float64)

    for run in make_fx(blend), torch.func.functionalize(blend), lambda x: torch.jit.trace(blend, x):
        with pytest.raises(TypeError, match="while PyTorch traces"):
            run(image)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="while PyTorch traces"):
        blend(image)


def test_a_rocm_tensor_is_told_the_true_cause(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(torch.version, "hip", "6.2")
    with pytest.raises(numcol.BackendError, match=r"image is on an AMD GPU \(ROCm\).*image.cpu\(\)"):
        numcol.im2col(torch.ones(3).as_subclass(OnGpu), 2)
    assert numcol.im2col(torch.ones(2), 2).tolist() == [[1], [1]]
