"""Odd NumPy arrays as input and as `out`, and other libraries' arrays on the host."""

import array

import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases, reference
from tests.support.cases import assert_same_bits, assert_same_values

SHAPE = (2, 2, 3, 4)
WINDOW = {"kernel_size": (2, 2), "padding": ((1, 0), 0), "layout": "NCHW"}


@pytest.fixture
def image(rng):
    return cases.whole_numbers(rng, SHAPE)


@pytest.fixture
def cols(image):
    return reference.im2col(image, **WINDOW)


@pytest.fixture
def summed(cols):
    return reference.col2im(cols, SHAPE, **WINDOW).astype(np.float32)


def unaligned(values):
    result = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    result[...] = values
    return result


def field(values):
    """Its strides are no multiple of its item size."""
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


class Subclass(np.ndarray):
    pass


WRITABLE = {
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "fortran": np.asfortranarray,
    "stepped": lambda values: values.repeat(3, -1)[..., ::3],
    "unaligned": unaligned,
    "field": field,
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "swapped and unaligned": lambda values: unaligned(values.astype(values.dtype.newbyteorder())),
    "subclass": lambda values: values.copy().view(Subclass),
}
READABLE = {
    **WRITABLE,
    "read-only": lambda values: np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape),
    "memoryview": memoryview,
    "list of arrays": list,
}


@pytest.mark.parametrize("make", READABLE.values(), ids=READABLE)
def test_odd_inputs(backend, make, image, cols, summed):
    assert_same_bits(im2col(make(image), backend=backend, **WINDOW), cols)
    assert_same_values(col2im(make(cols), SHAPE, backend=backend, **WINDOW), summed)


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
def test_odd_outs(backend, make, image, cols, summed):
    out = make(np.full_like(cols, 99))
    assert im2col(image, out=out, backend=backend, **WINDOW) is out
    np.testing.assert_array_equal(out, cols)
    out = make(np.full_like(image, 99))
    assert col2im(cols, SHAPE, out=out, backend=backend, **WINDOW) is out
    np.testing.assert_array_equal(out, summed)
    col2im(cols, SHAPE, out=out, accumulate=True, backend=backend, **WINDOW)
    np.testing.assert_array_equal(out, 2 * summed)


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
def test_odd_arrays_long_enough_for_vectors_and_threads(rng, compiled_backend, make):
    image = cases.whole_numbers(rng, (2, 3, 90, 131))
    cols = reference.fast_im2col(image, **WINDOW)
    out = im2col(make(image), out=make(np.zeros_like(cols)), backend=compiled_backend, **WINDOW)
    np.testing.assert_array_equal(out, cols)
    out = col2im(make(cols), image.shape, out=make(image.copy()), backend=compiled_backend, **WINDOW)
    np.testing.assert_array_equal(out, reference.fast_col2im(cols, image.shape, **WINDOW))


def test_broadcast_inputs(backend, image, cols):
    image, cols = np.broadcast_to(image[:1, :, :, :1], SHAPE), np.broadcast_to(cols[:, :1], cols.shape)
    assert_same_bits(im2col(image, backend=backend, **WINDOW), reference.im2col(image, **WINDOW))
    expected = reference.col2im(cols, SHAPE, **WINDOW).astype(np.float32)
    assert_same_values(col2im(cols, SHAPE, backend=backend, **WINDOW), expected)


def test_a_pad_value_for_the_other_byte_order(backend):
    image = np.array([1, 2], np.dtype("i4").newbyteorder())
    assert_same_bits(im2col(image, 1, padding=1, pad_value=7, backend=backend), np.int32([[7, 1, 2, 7]]))


@pytest.mark.parametrize("values", [[1, 2, 3], (1, 2, 3), range(1, 4), array.array("q", [1, 2, 3])], ids=repr)
def test_sequences(values):
    assert_same_bits(im2col(values, 2), np.int64([[1, 2], [2, 3]]))


def test_memory_maps(backend, tmp_path, image, cols):
    np.save(tmp_path / "image.npy", image)
    out = np.memmap(tmp_path / "cols", np.float32, "w+", shape=cols.shape)
    im2col(np.load(tmp_path / "image.npy", mmap_mode="r"), out=out, backend=backend, **WINDOW)
    out.flush()
    assert (tmp_path / "cols").read_bytes() == cols.tobytes()


def test_a_result_is_a_new_contiguous_array(backend, image):
    cols = im2col(image, 1, backend=backend)  # a reshape would have the right values
    for result, source in (cols, image), (col2im(cols, SHAPE, 1, backend=backend), cols):
        assert type(result) is np.ndarray
        assert result.flags.carray
        assert not np.shares_memory(result, source)


@pytest.mark.parametrize(("shape", "cols_shape"), [((0, 2, 3, 4), (0, 8, 9)), ((2, 0, 3, 4), (2, 0, 9))])
def test_empty_batches(backend, shape, cols_shape):
    cols = im2col(np.zeros(shape, np.float32), backend=backend, **WINDOW)
    assert_same_bits(cols, np.zeros(cols_shape, np.float32))
    assert_same_bits(col2im(cols, shape, backend=backend, **WINDOW), np.zeros(shape, np.float32))


def test_an_empty_axis_is_all_padding(backend):
    cols = im2col(np.zeros(0, np.float32), 2, padding=(1, 2), pad_value=5, backend=backend)
    assert cols.tolist() == [[5, 5], [5, 5]]
    assert col2im(cols, (0,), 2, padding=(1, 2), backend=backend).shape == (0,)


@pytest.mark.parametrize("offset", [0, 1, 50, -48])
def test_out_may_overlap_the_input(backend, offset, image, cols, summed):
    whole = np.zeros(cols.shape, np.float32)
    part = whole.ravel()[offset:][: image.size].reshape(SHAPE)
    part[...] = image
    assert_same_bits(im2col(part, out=whole, backend=backend, **WINDOW), cols)
    assert_same_values(col2im(whole, SHAPE, out=part, backend=backend, **WINDOW), summed)
    whole[...] = cols
    expected = part + summed
    assert_same_values(col2im(whole, SHAPE, out=part, accumulate=True, backend=backend, **WINDOW), expected)


def test_out_may_be_the_input_reversed(backend):
    values = np.arange(100, dtype=np.float32)
    im2col(values[::-1], 1, out=values[None], backend=backend)
    assert values.tolist() == list(range(99, -1, -1))


def test_out_may_overlap_the_weights(backend):
    out = np.float32([1, 2, 3, 4])
    col2im(np.ones((2, 3), np.float32), (4,), 2, weights=out[:2], out=out, backend=backend)
    assert out.tolist() == [1, 3, 3, 2]


class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def test_tensors_in_and_out(self, torch, backend, image, cols, summed):
        tensor = torch.from_numpy(image).contiguous(memory_format=torch.channels_last)
        result = im2col(tensor, backend=backend, **WINDOW)
        assert_same_bits(result.numpy(), cols)
        assert_same_values(col2im(result, tensor.shape, backend=backend, **WINDOW).numpy(), summed)
        assert col2im(result, tensor.shape, out=tensor, backend=backend, **WINDOW) is tensor
        assert_same_values(tensor.numpy(), summed)

    @pytest.mark.parametrize("name", ["bool", "uint16", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
    def test_dtypes_are_kept(self, torch, name):
        cols = im2col(torch.tensor([1.0, 0, 1]).to(getattr(torch, name)), 2)
        assert (cols.dtype, cols.tolist()) == (getattr(torch, name), [[1, 0], [0, 1]])

    def test_dtype_and_weights_may_be_torchs(self, torch):
        image = col2im(torch.ones(2, 2, dtype=torch.bfloat16), (3,), 2, dtype=torch.float32)
        assert (image.dtype, image.tolist()) == (torch.float32, [1, 2, 1])
        assert col2im(torch.ones(2, 2), (3,), 2, weights=torch.tensor([1.0, 2])).tolist() == [1, 3, 2]

    def test_a_large_result_is_an_ordinary_tensor(self, torch):
        image = torch.rand(1, 2, 300, 300)
        cols = im2col(image, 3)
        assert torch.equal(cols, torch.nn.functional.unfold(image, 3))
        cols.requires_grad_().sum().backward()
        assert cols.grad.shape == cols.shape

    def test_lazy_negation_and_conjugation_count(self, torch):
        conjugate = torch.tensor([1 + 2j, 3 + 4j]).conj()
        assert im2col(conjugate, 1).tolist() == [[1 - 2j, 3 - 4j]]
        assert im2col(conjugate.imag, 1).tolist() == [[-2, -4]]
        with pytest.raises(ValueError, match="out"):
            im2col(conjugate, 1, out=conjugate[None])

    def test_an_empty_batch(self, torch):
        assert im2col(torch.zeros(0, 2, 3, 4), **WINDOW).size() == (0, 8, 9)

    def test_a_graph_is_never_dropped_silently(self, torch):
        plain, tracked = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
        assert im2col(tracked, 2).requires_grad and col2im(plain, (3,), 2, weights=tracked[0]).requires_grad
        for name, call in {
            "image": lambda: im2col(tracked, 2, out=torch.ones(4, 1)),
            "cols": lambda: col2im(tracked, (3,), 2, out=torch.ones(3)),
            "weights": lambda: col2im(plain.numpy(), (3,), 2, weights=tracked[0]),
            "out": lambda: im2col(torch.ones(3), 2, out=tracked),
        }.items():
            with pytest.raises(ValueError, match=f"{name} requires grad"):
                call()
        with torch.no_grad():
            assert im2col(tracked, 2).tolist() == [[1]] * 4

    def test_autograd_learns_that_out_changed(self, torch):
        saved = torch.ones(2, 2)
        loss = (torch.ones(2, 2, requires_grad=True) * saved).sum()
        im2col(torch.zeros(3), 2, out=saved)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()

    def test_inference_mode(self, torch):
        with torch.inference_mode():
            assert im2col(torch.ones(2), 1, out=torch.zeros(1, 2)).tolist() == [[1, 1]]

    def test_tensors_without_plain_memory_are_refused(self, torch):
        with pytest.raises(ValueError, match=r"image.*meta"):
            im2col(torch.ones(4, device="meta"), 2)
        with pytest.raises(TypeError, match=r"image.*dense"):
            im2col(torch.ones(4).to_sparse(), 2)


class TestJax:
    @pytest.fixture
    def jax(self):
        jax = pytest.importorskip("jax")
        with jax.default_device(jax.devices("cpu")[0]):
            yield jax

    def test_arrays_in_and_out(self, jax, backend, image, cols, summed):
        there = im2col(jax.numpy.asarray(image), backend=backend, **WINDOW)
        back = col2im(there, SHAPE, backend=backend, **WINDOW)
        for result, expected in (there, cols), (back, summed):
            assert isinstance(result, jax.Array)
            assert result.devices() == {jax.devices("cpu")[0]}
            assert_same_values(np.asarray(result), expected)

    def test_default_dtypes_are_ones_that_jax_has(self, jax):
        image = col2im(jax.numpy.full((2, 2), 255, "uint8"), (3,), 2)
        assert (image.dtype, image.tolist()) == (jax.numpy.ones(1, "uint8").sum().dtype, [255, 510, 255])
        assert im2col(jax.numpy.ones(3, "bfloat16"), 2).dtype == "bfloat16"

    def test_an_empty_batch(self, jax):
        assert im2col(jax.numpy.zeros((0, 2, 3, 4)), **WINDOW).shape == (0, 8, 9)

    def test_out_is_refused(self, jax):
        out = jax.numpy.zeros((2, 2))
        with pytest.raises(TypeError, match=r"out.*immutable"):
            im2col(jax.numpy.ones(3), 2, out=out)
        assert not out.any()

    def test_tracers_are_refused(self, jax):
        with pytest.raises(TypeError, match=r"image.*jit"):
            jax.jit(lambda image: im2col(image, 2))(jax.numpy.ones(3))


def test_arrays_of_the_cuda_simulator(image, cols, summed):
    kind = pytest.importorskip("numba.cuda.simulator.cudadrv.devicearray").FakeCUDAArray
    result = im2col(kind(image), **WINDOW)
    assert type(result) is kind
    assert_same_bits(result.copy_to_host(), cols)
    out = kind(np.ones_like(image))
    assert col2im(result, SHAPE, out=out, accumulate=True, **WINDOW) is out
    assert_same_values(out.copy_to_host(), summed + 1)


def test_a_large_result_starts_on_a_cache_line():
    results = [im2col(np.zeros(size, np.float32), 1, backend="cpu") for size in range(20_000, 20_020)]
    assert {result.ctypes.data % 64 for result in results} == {0}
    assert all(result.flags.c_contiguous and result.flags.writeable for result in results)
