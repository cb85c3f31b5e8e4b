"""The kernels that real GPUs get for functions of windows, without running them."""

import functools

import numpy as np
import pytest

import numcol
from numcol.cuda.twins.gpus import GPUS
from tests.support import windows_reference as reference
from tests.support.cuda.window_launches import launches_of

reduced = functools.partial(launches_of, numcol.reduce_windows)


@pytest.mark.parametrize("gpu", ["7.5", "9.0"])
def test_large_calls_get_fast_kernels_that_a_gpu_can_launch(gpu, rng):
    for _ in range(12):
        call = reference.draw(rng, 10**7, 10**5, longest=40)
        for launch in reduced(
            call.shape, call.source, call.kernel_size, call.reduce, gpu=gpu, **call.options
        ):
            assert launch.variant.name == "phases", call
            GPUS[gpu].check_launch(
                launch.tiles, launch.threads, launch.shared_bytes, 8 * launch.variant.table_words
            )


@pytest.mark.parametrize(("width", "reduce"), [(3, "max"), (15, "mean"), (11, "median")])
def test_the_size_of_the_image_is_not_compiled_in(width, reduce):
    shapes = (1000, 2000), (3001, 1204)
    first, second = (
        reduced(shape, "float32", (width, width), reduce, padding="same", pad_mode="edge") for shape in shapes
    )
    assert [launch.variant for launch in first] == [launch.variant for launch in second]


@pytest.mark.parametrize("rank", [1, 2])
def test_a_huge_box_makes_no_more_code_than_a_large_one(rank):
    def nodes(width):
        (launch,) = reduced((2**22 if rank == 1 else 2**11,) * rank, "float32", (width,) * rank, "max")
        assert launch.shared_bytes
        return sum(len(phase.nodes) for phase in launch.variant.constants[0])

    assert nodes(1001) <= 1.5 * nodes(101)


def test_a_function_without_a_graph_is_refused_with_its_line():
    with pytest.raises(TypeError, match=r"(?s)func needs the CPU, because it .*test_planning\.py"):
        numcol.map_windows(lambda w: w[w > 0].sum(), np.ones(9), 3, backend="simulator")
