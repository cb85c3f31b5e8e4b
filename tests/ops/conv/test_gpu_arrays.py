"""Convolving arrays on a real GPU: PyTorch's, CuPy's, JAX's and Numba's, with their streams and graphs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import assert_same_bits, assert_same_values, whole_numbers
from tests.support.conv_problems import OPERATIONS, Problem
from tests.support.gpu_arrays import Mirror, arrive_late, assert_replays, foreign, host, lay_out

pytestmark = pytest.mark.usefixtures("gpu")

# Channels first and an odd count, so that the calls need memory of their own besides the result.
LAYER = Problem("NCHW", (17, 20), (3, 3), 17, 24, batch=2, stride=(1, 2), padding=1)
ALIGNED = Problem("NHWC", (9, 10), (3, 3), 32, 16, batch=2, padding=1)


def add_scaled(value, residual, scale):
    return value + residual * scale


def whole_call(rng, operation, problem=LAYER):
    """The factors, the function of them, and its exact result."""
    factors = [whole_numbers(rng, shape, "float16") for shape in problem.factor_shapes(operation)]
    keywords = problem.keywords(operation)

    def call(*arrays, **more):
        return getattr(numcol, operation)(*arrays, **keywords, **more)

    return factors, call, getattr(conv_reference, operation)(*factors, **keywords).astype(np.float16)


@pytest.fixture(params=OPERATIONS)
def work(request, rng):
    return whole_call(rng, request.param)


@pytest.fixture
def fused(rng):
    """`arrays` are the image, the weight, the bias and a residual."""
    shapes = LAYER.image_shape, LAYER.weight_shape, (LAYER.filters,), LAYER.result_shape
    arrays = [whole_numbers(rng, shape, "float16") for shape in shapes]
    options = LAYER.options | {"epilogue": add_scaled}

    def call(image, weight, bias, residual, scale=2.0, **more):
        return numcol.conv(image, weight, bias, operands=(residual, scale), **options, **more)

    def expected(scale=2.0):
        return (conv_reference.conv(*arrays[:3], **LAYER.options) + arrays[3] * scale).astype(np.float16)

    return SimpleNamespace(arrays=arrays, options=options, call=call, expected=expected)


def on_gpu(torch, arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_kind_and_device_are_kept(library, name, work):
    factors, call, expected = work
    given = [library.put(factor) for factor in factors]
    result = call(*given, backend=name)
    assert (type(result), library.place(result)) == (type(given[0]), library.place(given[0]))
    assert_same_values(library.get(result), expected)


def test_operands_scalars_and_conv_objects(library, fused):
    image, weight, bias, residual = given = [library.put(array) for array in fused.arrays]
    layer = numcol.Conv(weight, bias, **fused.options)
    for scale in 2.0, -3.0, np.float32(4):
        assert_same_values(library.get(fused.call(*given, scale)), fused.expected(scale))
        assert_same_values(library.get(layer(image, residual, scale)), fused.expected(scale))


def test_out_may_be_the_residual(mutable, fused):
    given = [mutable.put(array) for array in fused.arrays]
    assert fused.call(*given, out=given[3]) is given[3]
    assert_same_values(mutable.get(given[3]), fused.expected())


def test_libraries_may_be_mixed(torch, cupy, numba_cuda, fused):
    image, weight, bias, residual = fused.arrays
    others = torch.from_numpy(weight).cuda(), numba_cuda.to_device(bias), cupy.asarray(residual)
    assert_same_values(fused.call(cupy.asarray(image), *others).get(), fused.expected())


def test_the_transposes_of_pad_modes_and_a_shared_filters_gradient(rng, library):
    problem = Problem("NHWC", (9, 10), (3, 3), groups=3, weight_layout="HW", padding=2, pad_mode="reflect")
    for operation in OPERATIONS[1:]:
        factors, call, expected = whole_call(rng, operation, problem)
        assert_same_values(library.get(call(*map(library.put, factors))), expected, operation)


def test_bfloat16_in_pytorchs_channels_last_format(rng, torch):
    factors = [whole_numbers(rng, shape) for shape in LAYER.factor_shapes("conv")]
    given = (each.bfloat16().contiguous(memory_format=torch.channels_last) for each in on_gpu(torch, factors))
    result = numcol.conv(*given, **LAYER.options)
    assert result.dtype == torch.bfloat16
    expected = conv_reference.conv(*factors, **LAYER.options).astype("bfloat16")
    assert_same_values(host(result.float()), expected.astype(np.float32))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "placing",
    [(0, 0, False), (2, 0, False), (8, 0, False), (0, 2, False), (0, 0, True), (1, 0, False)],
    ids=["plain", "off by 2", "off by 8", "stepped", "reversed", "unaligned"],
)
def test_cupy_views_and_the_bytes_round_them(rng, cupy, operation, placing):
    factors, call, expected = whole_call(rng, operation, ALIGNED)
    given = [Mirror(cupy, *lay_out(rng, factor, *placing)) for factor in factors]
    block, out = lay_out(rng, np.full_like(expected, np.nan), *placing)
    target = Mirror(cupy, block, out)
    call(*(each.array for each in given), out=target.array)
    written = target.block.get()
    out[...] = np.ndarray(out.shape, out.dtype, written, out.ctypes.data - block.ctypes.data, out.strides)
    assert_same_values(out, expected)
    assert_same_bits(written, block)


def test_out_may_overlap_an_input(torch, work):
    factors, call, expected = work
    for index, values in enumerate(factors):
        block = torch.zeros(values.size + expected.size, dtype=torch.float16, device="cuda")
        given = on_gpu(torch, factors)
        given[index] = block[: values.size].view(values.shape).copy_(given[index])
        assert_same_values(host(call(*given, out=block[: expected.size].view(expected.shape))), expected)


@pytest.mark.parametrize("index", range(1, 5), ids=["weight", "bias", "operands", "out"])
def test_arrays_on_two_devices_are_refused(torch, fused, index):
    name = ["image", "weight", "bias", "operands", "out"][index]
    here = [*fused.arrays, np.zeros(LAYER.result_shape, np.float16)]
    there = on_gpu(torch, here)
    for most, odd in (here, there), (there, here):
        *given, out = [*most[:index], odd[index], *most[index + 1 :]]
        with pytest.raises(ValueError, match=name) as caught:
            fused.call(*given, out=out)
        assert "cuda:0" in str(caught.value) and "cpu" in str(caught.value)
        assert not out.any()


def test_an_empty_batch(library):
    shapes = (0, *LAYER.image_shape[1:]), LAYER.weight_shape
    image, weight = (library.put(np.ones(shape, np.float16)) for shape in shapes)
    result = numcol.conv(image, weight, **LAYER.options)
    assert tuple(result.shape) == (0, *LAYER.result_shape[1:])
    assert not library.get(numcol.conv_grad_weight(result, image, LAYER.weight_shape, **LAYER.options)).any()


def test_work_follows_torchs_current_stream(torch, work):
    factors, call, expected = work
    ready, stream = on_gpu(torch, factors), torch.cuda.Stream()
    late = [torch.zeros_like(tensor) for tensor in ready]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call(*late)  # compiling, or filling this stream's memory pool, would outlast the delay
        arrive_late(torch, stream, late, ready)
        assert_same_values(host(call(*late)), expected)


def test_work_follows_cupys_current_stream(torch, cupy, fused):
    ready = on_gpu(torch, fused.arrays)
    late = [torch.zeros_like(tensor) for tensor in ready]
    arrays = [cupy.asarray(foreign(tensor)) for tensor in late]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        fused.call(*arrays)
        arrive_late(torch, torch.cuda.ExternalStream(stream.ptr), late, ready)
        assert_same_values(fused.call(*arrays).get(), fused.expected())


@pytest.mark.parametrize("index", [1, 2, 3], ids=["weight", "bias", "operand"])
def test_an_input_on_another_stream_is_waited_for(torch, fused, index):
    given, theirs = on_gpu(torch, fused.arrays), torch.cuda.Stream()
    ready, late = given[index], torch.zeros_like(given[index])
    given[index] = foreign(late, stream=theirs.cuda_stream)
    fused.call(*given)
    arrive_late(torch, theirs, [late], [ready])
    assert_same_values(host(fused.call(*given)), fused.expected())


def test_a_conv_object_copies_its_weights_in_the_streams_order(torch, fused):
    image, weight, bias, residual = on_gpu(torch, fused.arrays)
    late, stream = torch.zeros_like(weight), torch.cuda.Stream()
    arrive_late(torch, stream, [late], [weight])
    with torch.cuda.stream(stream):
        layer = numcol.Conv(late, bias, **fused.options)
        late.zero_()
    stream.synchronize()
    assert_same_values(host(layer(image, residual, 2.0)), fused.expected())


def test_calls_can_be_captured_in_a_graph(torch, work):
    factors, call, expected = work
    assert_replays(torch, call, on_gpu(torch, factors), expected)


def test_epilogues_and_conv_objects_can_be_captured_in_a_graph(torch, fused):
    image, weight, bias, residual = given = on_gpu(torch, fused.arrays)
    assert_replays(torch, fused.call, given, fused.expected())
    layer = numcol.Conv(weight, bias, **fused.options)
    assert_replays(torch, lambda *tensors: layer(*tensors, 2.0), [image, residual], fused.expected())


def test_a_conv_objects_repeated_call_follows_streams_and_graphs(torch, cupy, fused):
    image, weight, bias, residual = on_gpu(torch, fused.arrays)
    layer, stream = numcol.Conv(weight, bias, **fused.options), torch.cuda.Stream()
    scale = torch.full((1,), 2, dtype=torch.float32, device="cuda")
    assert_replays(torch, layer, [image, residual, scale], fused.expected())
    for out in None, torch.empty_like(residual), cupy.empty(LAYER.result_shape, "float16"):
        late = torch.zeros_like(image)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            layer(late, residual, scale, out=out)
            arrive_late(torch, stream, [late], [image])
            result = layer(late, residual, scale, out=out)
            assert_same_values(host(result) if torch.is_tensor(result) else result.get(), fused.expected())


def test_calls_from_threads_on_streams_of_their_own(torch, fused):
    image, weight, bias, residual = on_gpu(torch, fused.arrays)
    layer = numcol.Conv(weight, bias, **fused.options)
    torch.cuda.synchronize()

    def call(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            return host(layer(image, residual, float(scale)))

    with ThreadPoolExecutor(8) as pool:
        for scale, result in enumerate(pool.map(call, range(24))):
            assert_same_values(result, fused.expected(scale))
