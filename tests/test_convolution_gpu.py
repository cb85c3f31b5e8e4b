"""`Conv` and scalar operands on a real GPU, with its streams and graphs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import numcol
from tests.support import conv_reference
from tests.support.cases import assert_same_values, whole_numbers
from tests.support.conv_problems import Problem
from tests.support.gpu_arrays import arrive_late, assert_replays, host

pytestmark = pytest.mark.usefixtures("gpu")

# Channels first and an odd count, so that the calls need memory of their own besides the result.
LAYER = Problem("NCHW", (17, 20), (3, 3), 17, 24, batch=2, stride=(1, 2), padding=1)


def add_scaled(value, residual, scale):
    return value + residual * scale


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


def test_bfloat16_in_pytorchs_channels_last_format(rng, torch):
    factors = [whole_numbers(rng, shape) for shape in LAYER.factor_shapes("conv")]
    given = (each.bfloat16().contiguous(memory_format=torch.channels_last) for each in on_gpu(torch, factors))
    result = numcol.conv(*given, **LAYER.options)
    assert result.dtype == torch.bfloat16
    expected = conv_reference.conv(*factors, **LAYER.options).astype("bfloat16")
    assert_same_values(host(result.float()), expected.astype(np.float32))


def test_a_conv_object_copies_its_weights_in_the_streams_order(torch, fused):
    image, weight, bias, residual = on_gpu(torch, fused.arrays)
    late, stream = torch.zeros_like(weight), torch.cuda.Stream()
    arrive_late(torch, stream, [late], [weight])
    with torch.cuda.stream(stream):
        layer = numcol.Conv(late, bias, **fused.options)
        late.zero_()
    stream.synchronize()
    assert_same_values(host(layer(image, residual, 2.0)), fused.expected())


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
