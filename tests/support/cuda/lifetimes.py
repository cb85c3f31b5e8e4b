"""The scenarios of test_lifetimes.py: ``python -m tests.support.cuda.lifetimes NAME [ARGUMENT]``.

Each runs in a process of its own, since a failed capture or a reset spoils the GPU's context for all others.
"""

import contextlib
import gc
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import numcol
from numcol.cuda.runtime import memory
from tests.support import conv_reference
from tests.support import reference as columns

api = pytest.importorskip("cuda.bindings.driver")

# Channels first and an odd count, so that the calls need memory of their own besides the result.
SHAPES = (2, 17, 17, 20), (24, 17, 3, 3), (2, 24, 17, 20)
OPTIONS = {"padding": 1, "layout": "NCHW"}
_rng = np.random.default_rng(0)
IMAGE, WEIGHT, GRAD = (_rng.integers(-2, 3, shape).astype(np.float16) for shape in SHAPES)
STRICTEST = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
SPIN = """extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 400000000;); }"""


def ok(answer):
    assert not answer[0], f"the driver reports {answer[0].name}"
    return answer[-1]


class Graph:
    """Captures a stream, through the driver, in the mode that forbids most."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        ok(api.cuCtxSynchronize())
        ok(api.cuStreamBeginCapture(self.stream, STRICTEST))
        return self

    def __exit__(self, kind, error, traceback):
        status, graph = api.cuStreamEndCapture(self.stream)
        if error is None:
            assert not status, f"the capture ended in {status.name}"
            self.runnable = ok(api.cuGraphInstantiate(graph, 0))
            ok(api.cuGraphDestroy(graph))  # the runnable copy alone must keep the memory

    def replay(self):
        ok(api.cuCtxSynchronize())
        ok(api.cuGraphLaunch(self.runnable, self.stream))
        ok(api.cuCtxSynchronize())

    def destroy(self):
        ok(api.cuGraphExecDestroy(self.runnable))


def same(result, expected, what):
    np.testing.assert_array_equal(result, expected.astype(result.dtype), what)


def convolved(image=IMAGE):
    return conv_reference.conv(image, WEIGHT, **OPTIONS)


def all_calls(library, image, weight, grad):
    return {
        "conv": library.conv(image, weight, **OPTIONS),
        "conv_grad_image": library.conv_grad_image(grad, weight, SHAPES[0], **OPTIONS),
        "conv_grad_weight": library.conv_grad_weight(grad, image, SHAPES[1], **OPTIONS),
    }


def bystanders(cupy):
    """New arrays of sevens: all that the pool has spare, and fresh memory of many sizes from the driver."""
    pool, arrays = cupy.get_default_memory_pool(), []
    while pool.free_bytes() and len(arrays) < 4000:
        arrays.append(cupy.full(512, 7, np.uint8))
    return arrays + [cupy.full(size << shift, 7, np.uint8) for shift in range(8, 17) for size in (2, 3)]


def assert_untouched(cupy, arrays):
    assert (cupy.concatenate(arrays).get() == 7).all(), "the replay overwrote newer arrays"


def cupy_graph():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        given = [cupy.asarray(array) for array in (IMAGE, WEIGHT, GRAD)]
        all_calls(numcol, *given), numcol.im2col(given[0], 3)
        stream.begin_capture()
        results = all_calls(numcol, *given)
        numcol.im2col(given[0], 3)  # a result that is dropped is still written by each replay
        graph = stream.end_capture()
        gc.collect()
        others = bystanders(cupy)
        graph.launch(stream)
        assert_untouched(cupy, others)
        for name, expected in all_calls(conv_reference, IMAGE, WEIGHT, GRAD).items():
            same(results[name].get(), expected, name)


def graph_keeps_a_conv_and_then_frees_it():
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        image, layer = cupy.asarray(IMAGE), numcol.Conv(cupy.asarray(WEIGHT), padding=1)
        layer(image), layer(image)
        with Graph(stream.ptr) as graph:
            result = layer(image)
        del layer
        gc.collect()
        zeros = [numcol.Conv(cupy.zeros(SHAPES[1], np.float16), padding=1) for _ in range(4)]
        for layer in zeros:
            layer(image)
        others = bystanders(cupy)
        graph.replay()
        assert_untouched(cupy, others)
        same(result.get(), convolved(), "the replay, after the Conv was dropped")
        del result, zeros, layer
        graph.destroy()
        deadline = time.monotonic() + 5  # the driver reports a graph's end from a thread of its own
        while memory.blocks and time.monotonic() < deadline:
            stream.synchronize()
            gc.collect()
        assert not memory.blocks, f"{len(memory.blocks)} blocks outlived their graph"


def torch_graph_outlives_a_conv():
    import torch

    image, weight = (torch.from_numpy(array).cuda() for array in (IMAGE, WEIGHT))
    layer, graph = numcol.Conv(weight, padding=1), torch.cuda.CUDAGraph()
    layer(image), numcol.conv(image, weight, padding=1)
    with torch.cuda.graph(graph):
        results = layer(image), numcol.conv(image, weight, padding=1)
        del layer
    gc.collect()
    torch.cuda.empty_cache()
    zeros = [numcol.Conv(torch.zeros_like(weight), padding=1) for _ in range(4)]
    for layer in zeros:
        layer(image)
    image.neg_()
    graph.replay()
    for result in results:
        same(result.cpu().numpy(), convolved(-IMAGE), "the replay")


def numba_graph():
    """With no call beforehand, so the kernels are loaded during the capture too."""
    from numba import cuda

    stream = cuda.stream()
    given = [cuda.to_device(array, stream) for array in (np.zeros_like(IMAGE), WEIGHT, GRAD)]
    with Graph(int(stream)) as graph:
        results = all_calls(numcol, *given) | {"im2col": numcol.im2col(given[0], 3)}
    given[0].copy_to_device(IMAGE, stream)
    graph.replay()
    expected = all_calls(conv_reference, IMAGE, WEIGHT, GRAD)
    expected["im2col"] = columns.fast_im2col(IMAGE, (3, 3), layout="NCHW")
    for name, result in results.items():
        values = result.copy_to_host()
        stream.synchronize()
        same(values, expected[name], name)


def refusals_spare_a_capture():
    from numba import cuda

    stream = cuda.stream()
    image, weight, unbound = (cuda.to_device(*pair) for pair in ((IMAGE, stream), (WEIGHT, stream), (IMAGE,)))
    numcol.conv(image, weight, padding=1)
    with cuda.defer_cleanup(), Graph(int(stream)) as graph:
        with pytest.raises(numcol.BackendError, match="default stream"):
            numcol.im2col(unbound, 3)
        with pytest.raises(numcol.BackendError, match="cannot be captured"):
            numcol.Conv(weight)
        with pytest.raises(numcol.BackendError, match="cannot be captured"):
            numcol.conv(image, weight, backend="cpu")
        result = numcol.conv(image, weight, padding=1)
    graph.replay()
    same(result.bind(0).copy_to_host(), convolved(), "the call after the refused ones")


def dropping_a_conv_spares_a_capture(kind):
    import cupy

    image, counter = cupy.asarray(IMAGE), cupy.zeros(1)
    layer = numcol.Conv(cupy.asarray(WEIGHT), padding=1)
    layer(image)
    counter += 1
    with cupy.cuda.Stream(non_blocking=kind == "non-blocking") as stream, Graph(stream.ptr) as graph:
        del layer
        gc.collect()
        counter += 1
    graph.replay()
    assert counter.get() == 2


def dropping_a_conv_waits_for_its_work():
    import cupy

    spin, zeros = cupy.RawKernel(SPIN, "spin"), cupy.zeros(SHAPES[1], np.float16)
    image, layer = cupy.asarray(IMAGE), numcol.Conv(cupy.asarray(WEIGHT), padding=1)
    other = cupy.cuda.Stream(non_blocking=True)
    ok(api.cuCtxSynchronize())
    with other:
        numcol.Conv(zeros, padding=1)(image)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        layer(image), layer(image)
        spin((1,), (1,), ())
        result = layer(image)
    del layer
    with other:
        numcol.Conv(zeros, padding=1)(image)  # it is likely to get the same memory
    stream.synchronize()
    same(result.get(), convolved(), "a call that was still queued when its Conv was dropped")


def a_result_keeps_its_stream():
    import cupy
    from cupy.cuda import Stream
    from numba import cuda

    def foreign(stream):
        array = cupy.asarray(IMAGE)
        interface = array.__cuda_array_interface__ | {"stream": stream.ptr}
        return SimpleNamespace(__cuda_array_interface__=interface, array=array, stream=stream)

    def numba_view(stream):
        return cuda.as_cuda_array(cupy.asarray(IMAGE), sync=False)

    def numba_own(stream):
        return cuda.to_device(IMAGE, stream)

    weight = cuda.to_device(WEIGHT)
    for new_stream, make in (Stream, foreign), (Stream, numba_view), (cuda.stream, numba_own):
        stream = new_stream()
        with stream if new_stream is Stream else contextlib.nullcontext():
            result = numcol.conv(make(stream), weight, padding=1)
        result, alive = numcol.im2col(result, 1), weakref.ref(stream)
        del stream
        gc.collect()
        assert alive() is not None, f"{make.__name__}: the stream is gone"
        ok(api.cuStreamSynchronize(result.__cuda_array_interface__["stream"]))
        same(result.bind(0).copy_to_host().reshape(SHAPES[2]), convolved(), make.__name__)


def calls_go_on_after_numba_closes():
    from numba import cuda

    layer = None
    for turn in range(3):
        same(numcol.conv(IMAGE, WEIGHT, padding=1, backend="cuda"), convolved(), f"NumPy's, turn {turn}")
        back = numcol.col2im(np.ones((2, 2), np.float32), (3,), 2, weights=[1, 2], backend="cuda")
        assert back.tolist() == [1, 3, 2]
        image, weight = cuda.to_device(IMAGE), cuda.to_device(WEIGHT)
        if layer:
            with pytest.raises(numcol.BackendError, match="new Conv"):
                layer(image)
        layer = numcol.Conv(weight, padding=1)
        same(layer(image).copy_to_host(), convolved(), f"Numba's, turn {turn}")
        del image, weight
        cuda.close()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
