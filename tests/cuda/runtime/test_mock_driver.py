"""Graphs, resets, and drivers or GPUs that cannot serve, on a mock. test_lifetimes.py has a real GPU's."""

import contextlib
import gc
import importlib
import sys

import numba
import numpy as np
import pytest

import numcol
from numcol import BackendError
from numcol.cli.main import main
from numcol.cuda import backend as gpu_backend
from numcol.cuda.runtime import cufft, driver, graphs, toolkit
from numcol.runtime import dispatch
from numcol.runtime import selector as backend
from tests.support.cuda import mock_driver

pytestmark = pytest.mark.skipif(bool(numba.config.ENABLE_CUDASIM), reason="NUMBA_ENABLE_CUDASIM is set")

STREAM = 0x5000
# Channels first and an odd count, so that the calls need memory of their own besides the result.
IMAGE, WEIGHT, RESULT = (2, 17, 17, 20), (24, 17, 3, 3), (2, 24, 17, 20)
CUDA_12 = toolkit.Toolkit("0.30.4", [12, 4], [50, 60, 70, 75, 80, 90], {"nvvm": 1})
CUDA_13 = toolkit.Toolkit("0.30.4", [13, 0], [75, 80, 90, 100, 120], {"nvvm": 2})


@pytest.fixture
def mock(monkeypatch):
    mocked = mock_driver.Driver(pytest.importorskip("cuda.bindings.driver"))
    monkeypatch.setattr(sys.modules["cuda.bindings"], "driver", mocked)
    monkeypatch.setattr(toolkit, "installed", lambda: CUDA_13)
    monkeypatch.setattr(gpu_backend, "machine_code", lambda *arguments: b"")
    for module, name in (backend, "_working"), (driver, "_devices"), (graphs, "_graphs"):
        monkeypatch.setattr(module, name, {})
    driver.api.cache_clear()
    dispatch.forget_plans()
    yield mocked
    dispatch.forget_plans()
    driver.api.cache_clear()


@pytest.fixture
def cupy(mock, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", mock_driver.cupy_on(mock))
    monkeypatch.setitem(sys.modules, "numcol.runtime.arrays.cupy", None)  # so that it is put back as it was
    del sys.modules["numcol.runtime.arrays.cupy"]
    sys.modules["cupy"].stream.ptr = STREAM
    return sys.modules["cupy"]


def halves(cupy, *shapes):
    return [cupy.empty(shape, np.float16) for shape in shapes]


def assert_keeps_its_memory(mock, cupy, graph):
    gc.collect()
    assert graph.used <= mock.live, "the graph uses freed memory"
    assert not graph.used & cupy.pooled(), "the pool may hand out memory that the graph uses"


CALLS = {
    "conv": lambda x, w, y: numcol.conv(x, w, padding=1),
    "grad_image": lambda x, w, y: numcol.conv_grad_image(y, w, IMAGE, padding=1),
    "grad_weight": lambda x, w, y: numcol.conv_grad_weight(y, x, WEIGHT, padding=1),
    "folded": lambda x, w, y: numcol.conv_transpose(y, w, padding=1, pad_mode="reflect", epilogue="relu"),
    "columns": lambda x, w, y: numcol.col2im(numcol.im2col(x, 3), IMAGE, 3, weights="hann"),
    "into its input": lambda x, w, y: numcol.conv_grad_image(y, w, IMAGE, padding=1, out=x),
    "columns into their image": lambda x, w, y: numcol.im2col(x, 1, order="N (C K) *L", out=x),
}


@pytest.mark.parametrize("name", CALLS)
def test_what_a_graph_uses_lives_as_long_as_the_graph(mock, cupy, name):
    given = halves(cupy, IMAGE, WEIGHT, RESULT)
    with mock.capture(STREAM) as graph:
        CALLS[name](*given)
    for scale in range(1, 20):  # more weights than are kept
        numcol.col2im(*halves(cupy, (2, 2)), (3,), 2, weights=[scale, 1])
    assert_keeps_its_memory(mock, cupy, graph)
    theirs = {mock.allocation_at(array.data.ptr) for array in given}
    assert graph.used - theirs, "the call needs no memory of its own, and so shows nothing"
    graph.destroy()
    gc.collect()
    assert graph.used & mock.live <= theirs


def test_calls_in_one_graph_share_a_workspace(mock, cupy):
    image, weight, out = halves(cupy, IMAGE, WEIGHT, RESULT)
    with mock.capture(STREAM) as graph:
        for _ in range(10):
            numcol.conv(image, weight, padding=1, out=out)
    assert len(graph.used) == 4


def test_a_result_outlives_its_graph(mock, cupy):
    (image,) = halves(cupy, IMAGE)
    with mock.capture(STREAM) as graph:
        first, second = numcol.im2col(image, 3), numcol.im2col(image, 3)
    assert first.data.ptr != second.data.ptr
    graph.destroy()
    gc.collect()
    assert mock.allocation_at(address := first.data.ptr)
    del first
    assert not mock.allocation_at(address)


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_graph_keeps_the_weights_of_a_conv_that_is_dropped(mock, cupy, earlier_calls):
    image, weight, bias = halves(cupy, IMAGE, WEIGHT, WEIGHT[:1])
    layer = numcol.Conv(weight, bias, padding=1)
    for _ in range(earlier_calls):
        layer(image)
    with mock.capture(STREAM) as graph:
        layer(image)
    del layer
    assert_keeps_its_memory(mock, cupy, graph)


def test_dropping_a_conv_spares_a_capture(mock, cupy):
    image, weight = halves(cupy, IMAGE, WEIGHT)
    layer = numcol.Conv(weight, padding=1)
    layer(image)
    before = mock.live
    with mock.capture(STREAM + 1):
        del layer
        gc.collect()
    assert mock.live < before
    assert mock.mode == mock.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: numcol.Conv(w),
        lambda x, w: numcol.conv(x, w, backend="cpu"),
    ],
    ids=["Conv", "to the host"],
)
def test_a_call_that_waits_is_refused_and_spares_the_capture(mock, cupy, call):
    with mock.capture(STREAM) as graph, pytest.raises(BackendError, match="cannot be captured"):
        call(*halves(cupy, IMAGE, WEIGHT))
    assert not graph.used


def test_calls_go_on_after_a_reset(mock):
    for _ in range(3):
        launches = mock.launches
        numcol.col2im(np.ones((2, 2), np.float32), (3,), 2, weights="hann", backend="cuda")
        assert mock.launches > launches
        mock.reset()


def test_a_reset_ends_a_conv_which_then_frees_nothing(mock, cupy):
    layer = numcol.Conv(*halves(cupy, WEIGHT), padding=1)
    for image in halves(cupy, IMAGE, IMAGE):
        layer(image)
    del image
    mock.reset()
    cupy.pool.clear()
    image, other, weight = halves(cupy, IMAGE, (1, *IMAGE[1:]), WEIGHT)
    for each in image, other:
        with pytest.raises(BackendError, match=r"reset.*new Conv"):
            layer(each)
    fresh, before = numcol.Conv(weight, padding=1), mock.live
    del layer
    gc.collect()
    assert mock.live == before
    assert fresh(image).shape == RESULT


@pytest.mark.parametrize(
    ("installed", "version", "capability", "cause"),
    [
        (CUDA_13, 12040, (8, 0), r"CUDA 13\.0.*driver 580.*CUDA 12\.4.*cu12"),
        (CUDA_12, 11080, (8, 0), r"driver 525.*CUDA 11\.8"),
        (CUDA_13, 13000, (7, 0), r"CUDA 13\.0.*capability 7\.5.*Mock GPU has 7\.0.*cu12"),
        (CUDA_12, 13000, (12, 0), r"CUDA 12\.4.*older than the GPU.*12\.0"),
    ],
    ids=["driver for 12", "driver for 11", "old GPU", "old toolkit"],
)
def test_the_cause_is_named(mock, monkeypatch, capsys, installed, version, capability, cause):
    monkeypatch.setattr(toolkit, "installed", lambda: installed)
    mock.version, mock.capability = version, capability
    with pytest.raises(BackendError, match=cause) as caught:
        numcol.im2col([1], 1, backend="cuda")
    assert "cuda" not in numcol.available_backends()
    main(["info"])
    assert f"unavailable: {caught.value}" in capsys.readouterr().out


def test_an_older_driver_of_the_same_major_release_serves(mock, monkeypatch):
    monkeypatch.setattr(toolkit, "installed", lambda: CUDA_12)
    mock.version = 12000
    assert "cuda" in numcol.available_backends()


def test_a_rocm_build_of_cupy_is_named(cupy):
    cupy.cuda.runtime.is_hip = True
    with pytest.raises(BackendError, match=r"image.*AMD.*ROCm"):
        numcol.im2col(*halves(cupy, IMAGE), 3)


def test_a_machine_with_amds_driver_is_not_told_to_install_nvidias(mock, monkeypatch, tmp_path):
    monkeypatch.setattr(mock, "cuInit", lambda flags: (mock.CUresult.CUDA_ERROR_NO_DEVICE,))
    monkeypatch.setattr(driver, "_ROCM_DEVICE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match="ROCm") as caught:
        numcol.im2col([1], 1, backend="cuda")
    assert "install" not in str(caught.value)


def test_another_toolkit_rebuilds_a_cached_kernel(monkeypatch, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    toolchain, built = importlib.import_module("numcol.cuda.runtime.toolchain"), []
    monkeypatch.setenv("NUMCOL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "to_ptx", lambda *arguments: "")
    monkeypatch.setattr(toolchain, "assemble", lambda *arguments: built.append(0) or bytes([len(built)]))
    monkeypatch.setattr(gpu_backend.Variant, "build", lambda variant: None)
    patched = CUDA_13._replace(file_sizes={"nvvm": 3})
    codes = []
    for installed in CUDA_13, CUDA_12, patched, CUDA_13:
        monkeypatch.setattr(toolkit, "installed", lambda installed=installed: installed)
        codes += gpu_backend.machine_code(gpu_backend.Variant("any", (), 8), (8, 0))
    assert codes == [1, 2, 3, 1]


def test_a_compiler_that_changes_on_disk_is_noticed(monkeypatch, tmp_path):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("NUMCOL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolkit, "_load", lambda library: str(tmp_path / library))
    for library in "nvvm", "nvrtc", "nvJitLink":
        (tmp_path / library).write_text("one release")
    first = toolkit.installed.__wrapped__()
    assert first.version == list(nvrtc.nvrtcVersion()[1:])
    assert toolkit.installed.__wrapped__().key == first.key
    (tmp_path / "nvJitLink").write_text("the next release")
    assert toolkit.installed.__wrapped__().key != first.key


class Cufft:
    """Stands for the library. To make or destroy a plan is to allocate or free."""

    def __init__(self, mock):
        self.mock, self.plans, self.runs = mock, set(), 0

    def cufftCreate(self, handle):
        handle._obj.value = max(self.plans, default=0) + 1
        self.plans.add(handle._obj.value)
        return int(bool(self.mock._unsafe()))

    def cufftDestroy(self, handle):
        self.plans.remove(handle.value)

    def cufftExecR2C(self, handle, source, target):
        assert handle.value in self.plans and self.mock.context_id
        assert self.mock.allocation_at(source.value) and self.mock.allocation_at(target.value)
        self.runs += 1
        return 0

    cufftExecC2R = cufftExecR2C
    cufftSetAutoAllocation = cufftMakePlanMany = cufftSetStream = staticmethod(lambda *arguments: 0)


def large_window(cupy):
    return numcol.conv(*halves(cupy, (1000, 1000), (99, 99)), fastmath=True)


@pytest.mark.parametrize("captured", [False, True])
def test_an_ffts_plans_outlive_their_cache_only_for_a_graph(mock, cupy, monkeypatch, captured):
    library = Cufft(mock)
    monkeypatch.setattr(cufft, "_library", lambda: library)
    monkeypatch.setattr(cufft, "_captured", set())
    with mock.capture(STREAM) if captured else contextlib.nullcontext():
        large_window(cupy)
    assert library.runs == 3
    made = set(library.plans)
    dispatch.forget_plans()
    cufft._plan.cache_clear()
    gc.collect()
    assert library.plans == (made if captured else set())
    cufft._captured.clear()


def test_without_cufft_a_large_window_is_direct_and_warns(mock, cupy, monkeypatch):
    def missing(name):
        raise RuntimeError(name)

    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(cufft, "_library", cufft._library.__wrapped__)
    with pytest.warns(RuntimeWarning, match="without cuFFT.*cu13"):
        large_window(cupy)
    assert mock.launches
