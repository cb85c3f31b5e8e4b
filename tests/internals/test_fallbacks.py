"""With the libraries' private parts hidden or wrong, the public functions give the same results.

The libraries use those parts themselves. So most are hidden only while numcol probes them, as if a release
had renamed them.
"""

import dis
import importlib
import sys
import types
from unittest import mock

import numpy as np
import pytest

import numcol
from numcol import internals
from numcol.internals.python import lifted, variable_test

WITHOUT_NUMBAS = """
import ctypes, dis, importlib, types
from unittest import mock
import numba, numba.cpython.hashing, pytest  # before the patch of ctypes, which it reads
from numba.core import compiler, pythonapi
from numba.np.ufunc import parallel

hidden = "numba.core.compiler_lock", "numba.core.typing.templates", "numba.core.datamodel"
find = lambda name, *rest, real=importlib.import_module: None if name in hidden else real(name, *rest)
class NextWord(ctypes.c_size_t):  # as if the array's struct had gained a field
    from_address = lambda address: ctypes.c_uint64.from_address(address + 8)

with mock.patch("ctypes.c_size_t", NextWord), mock.patch("importlib.import_module", find):
    import numcol.internals.numba, numcol.internals.numpy
from numcol.internals import failed_probes

numba.get_num_threads()
wrong = sys.modules[parallel.__name__] = types.ModuleType(parallel.__name__)
vars(wrong).update(vars(parallel), _get_num_threads=lambda: 0, _check_tbb_version_compatible=None)
del compiler.CompileResult._reduce
serialize = pythonapi.PythonAPI.serialize_object
pythonapi.PythonAPI.serialize_object = lambda self, value: serialize(self, value)
sys.modules["numba.core.rewrites"] = types.ModuleType("rewrites")

image = np.arange(2 * 400 * 400, dtype=np.float32).reshape(1, 2, 400, 400)[:, ::-1]
assert np.array_equal(numcol.im2col(image, 3, padding=1)[:, 4::9].reshape(image.shape), image)
assert not numcol.internals.numba.finds_tbb()

def through(epilogue, dtype):
    signal, tap = np.array([[[1, 2, 4]]], dtype), np.ones((1, 1, 1), dtype)
    return numcol.conv(signal, tap, epilogue=epilogue).ravel().tolist()

scale = 4.0
del dis.opmap["PUSH_NULL"]
assert through(lambda value: np.divide(scale, value), complex) == [4, 2, 1]
with pytest.raises(TypeError, match="divide complex numbers by numpy.divide"):
    through(lambda value: 1 / value, complex)
with pytest.raises(numcol.BackendError, match="cannot compile with Numba"):
    importlib.import_module("numcol.cuda.runtime.toolchain").to_ptx(None, (9, 0), 1)
print(*sorted(name.rpartition(".")[2] for name in failed_probes))
"""

WITHOUT_PYTORCHS = """
import contextlib
from unittest import mock
import numcol, pytest, torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

is_tracing = torch._C._is_tracing
with contextlib.ExitStack() as stack:
    for name in "_DisableAutocast", "_after_autograd_keyset", "_dispatch_keys":
        stack.enter_context(mock.patch.object(torch._C, name, None))
    for name in "_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_torch_function_enabled":
        stack.enter_context(mock.patch.object(torch._C, name, lambda: 0))
    stack.enter_context(mock.patch.object(torch._C._functorch, "_unwrap_batched", lambda x, level: (x, 0)))
    stack.enter_context(mock.patch.object(torch._C, "_is_tracing", lambda: True))
    stack.enter_context(mock.patch.object(torch.jit, "is_tracing", is_tracing))
    stack.enter_context(mock.patch.object(forward_ad, "_current_level", -1.0))
    import numcol.internals.torch

ours, theirs = lambda x: numcol.im2col(x, 2), lambda x: torch.nn.functional.unfold(x, 2)
image, other = torch.rand(2, 1, 2, 3, 3)
assert torch.equal(ours(image), theirs(image))
assert torch.equal(ours(image.int() + 1), theirs(image).int() + 1)
tracked = image.clone().requires_grad_()
assert torch.equal(*(torch.autograd.grad(cut(tracked).sum(), tracked)[0] for cut in (ours, theirs)))
assert torch.equal(torch.vmap(ours)(torch.stack([image, other]))[1], theirs(other))
for graph in make_fx(ours)(image), torch.jit.trace(ours, image):
    assert torch.equal(graph(other), theirs(other))
with torch.autocast("cpu", torch.bfloat16):
    assert numcol.conv(image, torch.ones(1, 2, 1, 1), backend="simulator").dtype == torch.bfloat16
with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
    torch.func.jvp(ours, (image,), (other,))
with pytest.raises(TypeError, match="while PyTorch traces"):
    make_fx(lambda weight: numcol.conv(image.numpy(), weight))(other)
print(len(numcol.internals.failed_probes))
"""

WITHOUT_GUARDS = """
import types
import numcol, torch
from numcol.compat import torch as ours

guards = torch._C._dynamo.guards
guards.TensorGuards = lambda *tensors, **options: types.SimpleNamespace(check=lambda *tensors: True)
guards._empty_strided_cpu = lambda shape, strides, dtype: torch.empty(shape, dtype=dtype)
for image in [torch.rand(1, 2, 3, 4), torch.rand(1, 2, 4, 3)] * 2:
    assert torch.equal(ours.unfold(image, 2), torch.nn.functional.unfold(image, 2))
print(*sorted(name.rpartition(".")[2] for name in numcol.internals.failed_probes))
"""


def test_without_the_private_parts_of_numba_and_numpy(python, tmp_path):
    assert python(WITHOUT_NUMBAS, NUMCOL_CACHE_DIR=tmp_path).split() == [
        "_compile_cached",
        "_compile_lightly",
        "_exceptions_are_pickled",
        "_lock_is_reentrant",
        "_manager_answers",
        "_struct_agrees",
        "_templates_answer",
        "count_agrees",
        "pass_registers",
    ]


def test_without_the_private_parts_of_pytorch(python):
    pytest.importorskip("torch")
    assert python(WITHOUT_PYTORCHS) == "9"


def test_without_pytorchs_guards_and_allocator(python):
    pytest.importorskip("torch")
    assert python(WITHOUT_GUARDS).split() == ["_guards_tell_tensors_apart", "allocator_agrees"]


def test_no_probe_fails_with_the_installed_libraries():
    if importlib.util.find_spec("torch"):
        importlib.import_module("numcol.internals.torch_storage")
        importlib.import_module("numcol.compat.torch").unfold(sys.modules["torch"].ones(1, 1, 2, 2), 2)
    for backend in "cpu", "simulator":
        numcol.im2col(np.arange(3), 2, backend=backend)
    numcol.map_windows(lambda window: window[0], [1], 1, backend="simulator")
    assert not internals.failed_probes


@pytest.fixture
def failed_probes():
    with mock.patch.object(internals, "failed_probes", set()) as names:
        yield names


def test_a_variable_is_seen_without_the_environments_dictionary(monkeypatch, failed_probes):
    quick = variable_test("NUMCOL_PROBED")
    monkeypatch.setattr("numcol.internals.python._environ", types.SimpleNamespace(_data={}, encodekey=str))
    slow = variable_test("NUMCOL_PROBED")
    assert len(failed_probes) == 1 and not quick() and not slow()
    monkeypatch.setenv("NUMCOL_PROBED", "")
    assert quick() and slow()


def test_bytecode_that_does_not_read_as_intended_is_refused(monkeypatch):
    code = compile("lambda value: scale * abs(value)", "", "eval").co_consts[0]
    assert types.FunctionType(lifted(code, ["scale"]), {})(3, -2) == 6
    monkeypatch.setattr(dis, "haslocal", [])  # as if the loads of local variables were new opcodes
    with pytest.raises(ValueError, match="cannot make parameters"):
        lifted(code, ["scale"])


@pytest.mark.parametrize(
    ("raw", "fails"), [(lambda device: 2, False), (lambda device: 0, True), (None, True)]
)
def test_the_current_stream_is_the_public_one(monkeypatch, failed_probes, raw, fails):
    torch = pytest.importorskip("torch")
    from numcol.internals.torch import stream_reader

    cuda = mock.MagicMock()
    cuda.ExternalStream.return_value.cuda_stream = cuda.current_stream.return_value.cuda_stream = 2
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", raw, raising=False)
    assert stream_reader.__wrapped__(0)(0) == 2
    assert bool(failed_probes) == fails


def test_without_numbas_simulator_the_error_names_one_that_works(monkeypatch, failed_probes):
    from numba.cuda.simulator import kernel

    from numcol.internals import numba_cuda

    monkeypatch.setattr(kernel, "FakeCUDAKernel", lambda function, device: mock.MagicMock())
    monkeypatch.setattr(numba_cuda, "_can_simulate", numba_cuda._can_simulate.__wrapped__)
    monkeypatch.setattr("numba.config.ENABLE_CUDASIM", False)
    with pytest.raises(numcol.BackendError, match=r"NUMCOL_SIMULATE=9\.0"):
        numcol.im2col([1, 2, 3], 2, backend="simulator")
    monkeypatch.setenv("NUMCOL_SIMULATE", "9.0")
    assert numcol.im2col([1, 2, 3], 2, backend="simulator").tolist() == [[1, 2], [2, 3]]


def test_without_numbas_front_end_a_function_of_windows_runs_on_the_cpu(monkeypatch, failed_probes):
    from numcol.internals import numba_frontend

    monkeypatch.setattr(numba_frontend, "_blocks", lambda function: {0: types.SimpleNamespace(body=[])})
    monkeypatch.setattr(numba_frontend, "_has_front_end", numba_frontend._has_front_end.__wrapped__)

    def rise(window):
        return window[1] - window[0]

    assert numcol.map_windows(rise, [1, 4, 9], 2).tolist() == [3, 5]
    assert len(failed_probes) == 1
    with pytest.raises(TypeError, match=r"needs the CPU.*this release of Numba"):
        numcol.map_windows(rise, [1, 4, 9], 2, backend="simulator")


def test_a_simulated_array_of_another_form_is_refused():
    from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

    class Renamed(FakeCUDAArray):
        _ary, shape = None, (3,)

    with pytest.raises(TypeError, match="copy_to_host"):
        numcol.im2col(object.__new__(Renamed), 2)
