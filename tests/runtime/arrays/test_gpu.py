"""Arrays on a real GPU: what is peculiar to one library, its dtypes, streams and memory."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from numcol import col2im, im2col
from tests.support import cases, reference
from tests.support.cases import assert_same_bits, assert_same_values
from tests.support.gpu_arrays import LONG, foreign, host

pytestmark = pytest.mark.usefixtures("gpu")

SHAPE = (2, 3, 17, 20)
WINDOW = {"kernel_size": (3, 3), "padding": 1, "layout": "NCHW"}


@pytest.fixture
def image(rng):
    return cases.whole_numbers(rng, SHAPE)


@pytest.fixture
def cols(image):
    return reference.fast_im2col(image, **WINDOW)


@pytest.fixture
def summed(cols):
    return reference.fast_col2im(cols, SHAPE, **WINDOW).astype(np.float32)


def test_the_simulator_takes_gpu_arrays(library):
    cols = im2col(library.put(np.float32([1, 2, 3])), 2, backend="simulator")
    assert library.get(cols).tolist() == [[1, 2], [2, 3]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "int32", "complex64"])
def test_dtypes_are_kept(rng, library, dtype):
    image = cases.whole_numbers(rng, SHAPE, dtype)
    cols = im2col(library.put(image), pad_value=1, **WINDOW)
    assert_same_bits(library.get(cols), reference.fast_im2col(image, pad_value=1, **WINDOW))


def test_bfloat16(torch, jax, image, summed):
    back = col2im(im2col(torch.from_numpy(image).cuda().bfloat16(), **WINDOW), SHAPE, **WINDOW)
    assert back.dtype == torch.bfloat16
    assert_same_values(host(back.float()), summed)
    back = col2im(im2col(jax.device_put(image.astype("bfloat16")), **WINDOW), SHAPE, **WINDOW)
    assert_same_values(np.asarray(back), summed.astype("bfloat16"))


def test_more_than_65535_planes(rng, library):
    image = cases.whole_numbers(rng, (300, 220, 2, 3))
    cols = im2col(library.put(image), **WINDOW)
    assert_same_bits(library.get(cols), reference.fast_im2col(image, **WINDOW))
    assert_same_values(library.get(col2im(cols, image.shape, reduce="mean", **WINDOW)), image)


def test_strided_tensors(torch, image, cols, summed):
    tensor = torch.from_numpy(image).cuda().contiguous(memory_format=torch.channels_last)
    there = torch.empty(cols.shape[::-1], device="cuda").permute(2, 1, 0)
    assert_same_bits(host(im2col(tensor, out=there, **WINDOW)), cols)
    assert_same_values(host(col2im(there, SHAPE, out=tensor, **WINDOW)), summed)
    expanded = torch.from_numpy(image[:1]).cuda().expand(SHAPE)
    assert_same_bits(host(im2col(expanded, **WINDOW)), cols[[0, 0]])


def test_fortran_order_in_numba(numba_cuda, image, cols):
    given = numba_cuda.to_device(np.asfortranarray(image))
    assert_same_bits(im2col(given, **WINDOW).copy_to_host(), cols)


def test_the_cuda_array_interface(torch, image, cols):
    tensor = torch.from_numpy(image).cuda()
    assert_same_bits(im2col(foreign(tensor), **WINDOW).copy_to_host(), cols)
    with pytest.raises(TypeError, match="mask"):
        im2col(foreign(tensor, mask=foreign(tensor > 0)), **WINDOW)
    with pytest.raises(ValueError, match=r"out.*read-only"):
        col2im(im2col(tensor, **WINDOW), SHAPE, out=foreign(tensor, data=(tensor.data_ptr(), True)), **WINDOW)


def test_a_second_gpu(torch, image, summed):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    back = col2im(im2col(torch.from_numpy(image).to("cuda:1"), **WINDOW), SHAPE, **WINDOW)
    assert (back.device.index, torch.cuda.current_device()) == (1, 0)
    assert_same_values(host(back), summed)


@pytest.fixture
def late(torch, image):
    """A tensor of zeros, and `arrive(stream)`, which holds a stream up and then writes the image to it."""
    ready = torch.from_numpy(image).cuda()
    tensor = torch.zeros_like(ready)
    col2im(im2col(tensor, **WINDOW), SHAPE, **WINDOW).clone()  # compiling would outlast the delay
    torch.cuda.synchronize()

    def arrive(stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(LONG)
            tensor.copy_(ready)

    yield SimpleNamespace(tensor=tensor, arrive=arrive)
    torch.cuda.synchronize()


def test_work_follows_a_numba_arrays_stream(torch, numba_cuda, late, summed):
    stream = torch.cuda.Stream()
    array = numba_cuda.as_cuda_array(foreign(late.tensor, stream=stream.cuda_stream), sync=False)
    late.arrive(stream)
    cols = im2col(array, **WINDOW)
    back = col2im(cols, SHAPE, **WINDOW)
    assert back.__cuda_array_interface__["stream"] == stream.cuda_stream
    stream.synchronize()
    assert_same_values(back.copy_to_host(), summed)


def test_out_on_another_stream_is_waited_for(torch, late, cols, summed):
    theirs, given = torch.cuda.Stream(), torch.from_numpy(cols).cuda()
    out = foreign(late.tensor, stream=theirs.cuda_stream)
    col2im(given, SHAPE, out=out, **WINDOW)
    late.arrive(theirs)
    col2im(given, SHAPE, out=out, **WINDOW)  # if it went first, the image would overwrite it
    torch.cuda.synchronize()
    assert_same_values(host(late.tensor), summed)


def test_jax_work_still_in_flight(jax, image, summed):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: y + 1, x))
    for _ in range(2):  # the first round compiles
        back = col2im(im2col(slow(jax.device_put(image - 2000)), **WINDOW), SHAPE, **WINDOW)
        assert_same_values(np.asarray(back * 2), summed * 2)


@pytest.mark.parametrize("weights", [None, "hann"])
def test_calls_can_be_captured_in_a_graph(torch, weights, image):
    def there_and_back(tensor):
        return col2im(im2col(tensor, **WINDOW), SHAPE, reduce="mean", weights=weights, **WINDOW)

    given, graph = torch.zeros(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    there_and_back(given)
    with torch.cuda.graph(graph):
        back = there_and_back(given)
    other = im2col(given, **WINDOW)
    for scale in range(1, 40):  # the graph's weights must outlive any number of others
        col2im(other, SHAPE, reduce="mean", weights=np.full((3, 3), scale), **WINDOW)
    for scale in 1, 2:
        given.copy_(torch.from_numpy(image * scale))
        graph.replay()
        assert_same_values(host(back), image * scale, roundings=8)


@pytest.mark.parametrize("kind", ["numpy", "strided", "torch"])
def test_large_host_arrays_travel_to_the_gpu_and_back(rng, kind):
    image = cases.whole_numbers(rng, (3, 3, 811, 701))  # 20 MB, and no whole number of any buffer
    given = np.asfortranarray(image) if kind == "strided" else image.copy()
    if kind == "torch":
        given = pytest.importorskip("torch").from_numpy(given)
    cols = im2col(given, backend="cuda", **WINDOW)
    assert type(cols) is type(given)
    assert np.array_equal(np.asarray(cols), reference.fast_im2col(image, **WINDOW))
    col2im(cols, image.shape, reduce="mean", out=given, accumulate=True, backend="cuda", **WINDOW)
    assert np.array_equal(np.asarray(given), 2 * image)


def test_host_arrays_from_threads(rng):
    images = [cases.whole_numbers(rng, (1, 2, 300 + index, 500)) for index in range(16)]

    def there_and_back(image):
        options = {"backend": "cuda", **WINDOW}
        return col2im(im2col(image, **options), image.shape, reduce="mean", **options)

    with ThreadPoolExecutor(8) as pool:
        for result, image in zip(pool.map(there_and_back, images), images, strict=True):
            assert_same_values(result, image)


def test_running_out_of_memory_is_a_memory_error(library, image, cols):
    with pytest.raises(MemoryError, match=r"\(262144, 2362369\).*bytes"):
        im2col(library.put(np.zeros((2048, 2048), np.float32)), 512)  # 2.3 TiB
    assert_same_bits(library.get(im2col(library.put(image), **WINDOW)), cols)
