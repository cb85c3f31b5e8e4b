"""On a real GPU: views with any strides, overlaps, streams and CUDA graphs."""

import numpy as np
import pytest

from tests.support.cases import assert_same_bits, assert_same_values, whole_numbers
from tests.support.gpu_arrays import Mirror, arrive_late, assert_replays, foreign, host, lay_out

pytestmark = pytest.mark.usefixtures("gpu")

# For an item size: the first element's offset and the gap after each, in bytes, and whether they descend.
PLACINGS = {
    "plain": lambda size: (0, 0, False),
    "off by one element": lambda size: (size, 0, False),
    "off by 8": lambda size: (8, 0, False),
    "stepped": lambda size: (0, size, False),
    "reversed": lambda size: (0, 0, True),
    "unaligned": lambda size: (1, 0, False),
    "unaligned steps": lambda size: (2, 1, True),
}


class OnGpu:
    """A call on PyTorch's tensors, as a function of those that it reads in its stream's order."""

    def __init__(self, torch, call):
        self._call, values = call, call.draw()
        self.expected, anywhere = call.expected(values), call.operation.anywhere
        self.arrays = {
            name: each if name in anywhere else torch.from_numpy(each).cuda() for name, each in values.items()
        }
        self.names = [name for name in values if name not in (*call.operation.kept, *anywhere)]
        self.tensors = [self.arrays[name] for name in self.names]
        self._places = (
            {"at": torch.tensor(call.places).cuda()} if call.places else {}
        )  # a graph cannot upload

    def __call__(self, *tensors, **options):
        return self._call(
            self.arrays | dict(zip(self.names, tensors, strict=True)), **self._places, **options
        )


@pytest.fixture
def call(call_at):
    return call_at("unaligned")


@pytest.fixture
def work(torch, call):
    yield OnGpu(torch, call)
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["auto", "cpu"])
@pytest.mark.parametrize("placing", PLACINGS.values(), ids=PLACINGS)
def test_cupy_views_and_the_bytes_round_them(rng, cupy, call_at, placing, name):
    call, mirrors = call_at("aligned"), []

    def put(values):
        mirrors.append(Mirror(cupy, *lay_out(rng, values, *placing(values.itemsize))))
        return mirrors[-1].array

    for arrays, expected in call.twice(put):
        start = whole_numbers(rng, expected.shape, call.dtype)
        block, out = lay_out(rng, start, *placing(start.itemsize))
        target = Mirror(cupy, block, out)
        call(arrays, out=target.array, backend=name)
        written = target.block.get()
        out[...] = np.ndarray(out.shape, out.dtype, written, out.ctypes.data - block.ctypes.data, out.strides)
        assert_same_values(out, call.expected_in(start, expected))
        assert_same_bits(written, block)


@pytest.mark.parametrize("offset", [0, 1, 5000])
def test_out_may_overlap_any_input(torch, call, work, offset):
    size, shape = work.expected.size, work.expected.shape
    work(*work.tensors, out=work(*work.tensors))  # what this leaves in a cache must not serve
    for index, tensor in enumerate(work.tensors):
        block = tensor.new_zeros(offset + tensor.numel() + size)
        given, out = list(work.tensors), block[:size].view(shape)
        given[index] = block[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
        after = call.expected_in(host(out), work.expected)
        assert_same_values(host(work(*given, out=out)), after, work.names[index])


def test_libraries_may_be_mixed(torch, cupy, numba_cuda, call):
    puts = [cupy.asarray, lambda values: torch.from_numpy(values).cuda(), numba_cuda.to_device, cupy.asarray]
    values = call.draw()
    arrays = {name: put(each) for put, (name, each) in zip(puts, values.items(), strict=False)}
    for _ in range(2):
        assert_same_values(call(arrays).get(), call.expected(values))


@pytest.mark.parametrize("name", ["auto", "cpu"])
def test_work_follows_torchs_current_stream(torch, work, name):
    late, stream = [torch.zeros_like(tensor) for tensor in work.tensors], torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work(*late, backend=name)  # compiling, or filling this stream's memory pool, would outlast the delay
        arrive_late(torch, stream, late, work.tensors)
        assert_same_values(host(work(*late, backend=name)), work.expected)


def test_work_follows_cupys_current_stream(torch, cupy, work):
    late = [torch.zeros_like(tensor) for tensor in work.tensors]
    arrays = [cupy.asarray(foreign(tensor)) for tensor in late]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        work(*arrays)
        arrive_late(torch, torch.cuda.ExternalStream(stream.ptr), late, work.tensors)
        assert_same_values(work(*arrays).get(), work.expected)


def test_an_input_on_another_stream_is_waited_for(torch, work):
    theirs = torch.cuda.Stream()
    for index, ready in enumerate(work.tensors):
        given, late = list(work.tensors), torch.zeros_like(ready)
        given[index] = foreign(late, stream=theirs.cuda_stream)
        outs = [ready.new_zeros(work.expected.shape) for _ in range(2)]
        torch.cuda.synchronize()
        work(*given, out=outs[0])
        arrive_late(torch, theirs, [late], [ready])
        assert_same_values(host(work(*given, out=outs[1])), work.expected, work.names[index])


def test_calls_can_be_captured_in_a_graph(torch, work):
    assert_replays(torch, work, work.tensors, work.expected)
