"""CLBlast's routines against plain loops, and what they refuse."""

import inspect
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from numcol.compat import clblast
from numcol.compat.clblast import CLBlastError, KernelMode, StatusCode
from tests.support.compat.clblast_cases import (
    COMMON_FACTORS,
    ROUTINES,
    SMALL,
    arguments,
    check,
    contents,
    draw,
)
from tests.support.compat.reference import Axis

each_routine = pytest.mark.parametrize("routine", ROUTINES)
LETTERS = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
BUFFERS = {"im2col": ("im", "col"), "col2im": ("col", "im"), "convgemm": ("im", "kernel", "result")}
each_buffer = pytest.mark.parametrize(
    ("routine", "name"), [(routine, name) for routine, names in BUFFERS.items() for name in names]
)


@each_routine
def test_the_grid(routine, backend, simulated, rng):
    for _ in range(60 if backend == "cpu" else 2):  # a GPU compiles for each window
        case = draw(rng, (7,))._replace(batch=1) if simulated else draw(rng)
        check(clblast, routine, case, rng, backend=backend)


@pytest.mark.parametrize(
    ("routine", "dtype"),
    [
        ("im2col", "float16"),
        ("im2col", "complex128"),
        ("col2im", "float16"),
        ("convgemm", "float16"),
        ("convgemm", "complex64"),
    ],
)
def test_other_precisions(routine, dtype, backend, rng):
    check(clblast, routine, SMALL._replace(mode=152), rng, dtype, backend=backend)


@pytest.mark.parametrize("letter", LETTERS)
@pytest.mark.parametrize("routine", ["im2col", "col2im"])
def test_netlib_routines(routine, letter, rng):
    function, case = getattr(clblast, f"cblas_{letter}{routine}"), SMALL._replace(mode=152)
    (source, target), expected = contents(routine, case, rng, LETTERS[letter])
    assert function(*case.geometry, source, target, kernel_mode=KernelMode.CONVOLUTION, backend="cpu") is None
    np.testing.assert_array_equal(target, expected)
    with pytest.raises(TypeError, match=f"which '{letter}' stands for"):
        function(*case.geometry, *contents(routine, case, rng, np.float16)[0])
    assert pickle.loads(pickle.dumps(function)) is function


@each_routine
def test_an_oversized_kernel_gives_one_window(routine, backend, rng):
    axes = Axis(1, 3, 1, 1, 0, 0), Axis(2, 3, 1, 1, 0, 0)
    for mode in KernelMode:
        check(clblast, routine, SMALL._replace(axes=axes, mode=mode), rng, backend=backend)


@pytest.mark.parametrize(("case", "expected"), COMMON_FACTORS)
def test_stride_and_dilation_with_a_common_factor(case, expected):
    im = np.zeros(4, np.float32)
    clblast.col2im(*case.geometry, np.ones(3, np.float32), 0, im, 0)
    assert im.tolist() == expected


@each_routine
def test_buffers_of_any_shape_and_tensors(routine, rng):
    check(clblast, routine, SMALL, rng, put=lambda flat: flat.reshape(1, -1, 1))
    torch = pytest.importorskip("torch")
    check(clblast, routine, SMALL, rng, put=lambda flat: torch.from_numpy(np.pad(flat, 1))[None, 1:-1])


@each_routine
def test_arrays_of_the_cuda_simulator(routine, rng):
    kind = pytest.importorskip("numba.cuda.simulator.cudadrv.devicearray").FakeCUDAArray
    check(clblast, routine, SMALL, rng, put=kind, get=kind.copy_to_host)


def test_two_parts_of_one_buffer_are_not_copied():
    size = 512
    memory = np.arange(2 * size * size, dtype=np.float32)
    call = 1, size, size, 1, 1, 0, 0, 1, 1, 1, 1, memory, 0, memory, size * size
    clblast.im2col(*call)
    tracemalloc.start()
    try:
        clblast.im2col(*call)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < memory.nbytes / 8
    np.testing.assert_array_equal(memory, np.tile(np.arange(size * size), 2))


@pytest.fixture
def refused(routine, rng):
    """Changes arguments of a sound call, each to a value or by a function, and returns the error."""

    def call(error, match, **changes):
        function, buffers = getattr(clblast, routine), contents(routine, SMALL, rng, np.float32)[0]
        positional = arguments(routine, SMALL._replace(offsets=(0, 0, 0)), buffers)
        given = inspect.signature(function).bind(*positional).arguments
        given |= {name: new(given[name]) if callable(new) else new for name, new in changes.items()}
        before = np.copy(given[BUFFERS[routine][-1]])
        with pytest.raises(error, match=match) as caught:
            function(**given)
        np.testing.assert_array_equal(given[BUFFERS[routine][-1]], before)
        return caught.value

    return call


@each_routine
def test_a_bad_geometry_is_refused(routine, refused):
    pairs = [f"{name}_{axis}" for name in ("kernel", "stride", "dilation") for axis in "hw"]
    for name in "channels", "height", "width", *pairs, *["num_kernels"] * (routine == "convgemm"):
        for value in 0, -1:
            assert refused(CLBlastError, name, **{name: value}).status == -1017
        refused(TypeError, name, **{name: 1.0})
    refused(ValueError, "pad_w", pad_w=-1)
    refused(ValueError, "kernel_mode", kernel_mode=0)
    refused(TypeError, "kernel_mode", kernel_mode="convolution")
    refused(ValueError, "backend", backend="opencl")


@pytest.mark.parametrize("routine", ["convgemm"])
def test_the_batch_count_is_checked_first(refused):
    error = refused(CLBlastError, r"kInvalidBatchCount \(-2049\)", batch_count=0, num_kernels=0, height=0)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ValueError)
    assert (copy.status, str(copy)) == (StatusCode.kInvalidBatchCount, str(error))


@each_buffer
def test_a_short_buffer_is_refused(name, refused):
    status = {"im": -1011, "col": -1010, "kernel": -1010, "result": -1009}[name]
    for change in (
        {name: lambda buffer: buffer.ravel()[:-1]},
        {name: lambda buffer: buffer[:0]},
        {f"{name}_offset": 1},
        {f"{name}_offset": np.uint64(2**64 - 1)},
    ):
        assert refused(CLBlastError, f"{name} must have at least", **change).status == status


@each_buffer
def test_a_bad_offset_or_buffer_is_refused(name, refused):
    offset = f"{name}_offset"
    refused(ValueError, offset, **{offset: -1})
    for value in 0.0, None, True:
        refused(TypeError, offset, **{offset: value})
    for change in np.asfortranarray, np.flip, lambda buffer: buffer.repeat(2)[::2]:
        refused(ValueError, f"{name} must be contiguous", **{name: change})
    refused(TypeError, "must have dtype", **{name: lambda buffer: buffer.astype(np.float64)})


@each_routine
def test_buffers_that_cannot_take_the_result_are_refused(routine, refused):
    name = BUFFERS[routine][-1]
    refused(ValueError, f"{name} must be writable", **{name: lambda x: np.frombuffer(x.tobytes(), x.dtype)})
    refused(TypeError, f"{name} must be an array", **{name: lambda x: list(x.ravel())})
    refused(TypeError, "one of the dtypes", **dict.fromkeys(BUFFERS[routine], lambda x: x.view(np.int32)))


def test_the_interfaces_import_no_heavy_package():
    code = "import sys, numcol.compat.clblast, numcol.compat.ck; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numba.cuda"} & set(loaded.split())
