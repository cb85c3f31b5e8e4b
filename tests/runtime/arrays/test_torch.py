"""PyTorch's tensors on the host: what is peculiar to them."""

import pytest

import numcol
from numcol import col2im, im2col
from tests.support.cases import whole_numbers

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", ["bool", "uint16", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_dtypes_are_kept(name):
    cols = im2col(torch.tensor([1.0, 0, 1]).to(getattr(torch, name)), 2)
    assert (cols.dtype, cols.tolist()) == (getattr(torch, name), [[1, 0], [0, 1]])


def test_dtype_and_weights_may_be_torchs():
    image = col2im(torch.ones(2, 2, dtype=torch.bfloat16), (3,), 2, dtype=torch.float32)
    assert (image.dtype, image.tolist()) == (torch.float32, [1, 2, 1])
    assert col2im(torch.ones(2, 2), (3,), 2, weights=torch.tensor([1.0, 2])).tolist() == [1, 3, 2]


def test_a_large_result_is_an_ordinary_tensor():
    image = torch.rand(1, 2, 300, 300)
    cols = im2col(image, 3)
    assert torch.equal(cols, torch.nn.functional.unfold(image, 3))
    cols.requires_grad_().sum().backward()
    assert cols.grad.shape == cols.shape


def test_lazy_negation_and_conjugation_count():
    conjugate = torch.tensor([1 + 2j, 3 + 4j]).conj()
    assert im2col(conjugate, 1).tolist() == [[1 - 2j, 3 - 4j]]
    assert im2col(conjugate.imag, 1).tolist() == [[-2, -4]]
    with pytest.raises(ValueError, match="out"):
        im2col(conjugate, 1, out=conjugate[None])


def test_tensors_without_plain_memory_are_refused():
    with pytest.raises(ValueError, match=r"image.*meta"):
        im2col(torch.ones(4, device="meta"), 2)
    with pytest.raises(TypeError, match=r"image.*dense"):
        im2col(torch.ones(4).to_sparse(), 2)


def test_bfloat16_tensors_in_pytorchs_channels_last_format(rng):
    image, weight = (torch.from_numpy(whole_numbers(rng, shape)) for shape in [(2, 5, 6, 7), (4, 5, 3, 3)])
    narrow = (tensor.bfloat16().contiguous(memory_format=torch.channels_last) for tensor in (image, weight))
    result = numcol.conv(*narrow, padding=1)
    assert result.dtype == torch.bfloat16
    assert torch.equal(result, torch.conv2d(image, weight, padding=1).bfloat16())
