"""cuFFT's plans are shared by every stream, thread and graph."""

import concurrent.futures
import gc

import pytest

import numcol
from numcol.cuda.runtime import cufft
from numcol.runtime import dispatch

torch = pytest.importorskip("torch")


def factors(size, width):
    generator = torch.Generator("cuda").manual_seed(size)
    return (torch.randn(n, n, device="cuda", generator=generator) for n in (size, width))


def assert_within_bound(result, image, weight):
    spectrum = torch.fft.rfft2(image.double()) * torch.fft.rfft2(weight.double(), image.shape).conj()
    exact = torch.fft.irfft2(spectrum, image.shape)[: len(result), : len(result)]
    assert (result - exact).abs().max() <= 5e-5 * exact.abs().max()


def test_a_graph_keeps_the_plans_that_were_made_in_its_capture(gpu):
    image, weight = factors(1000, 99)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = numcol.conv(image, weight, fastmath=True)
    dispatch.forget_plans()
    cufft._plan.cache_clear()
    gc.collect()
    image.mul_(2).add_(1)
    weight.neg_()
    graph.replay()
    assert_within_bound(result, image, weight)


def test_threads_on_streams_of_their_own(gpu):
    image, weight = factors(1500, 127)
    layer = numcol.Conv(weight, fastmath=True)
    assert_within_bound(first := layer(image), image, weight)

    def agrees(power):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [layer(image * 2**power) for _ in range(20)]
            return all(torch.equal(result, first * 2**power) for result in results)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4)))
