"""Other processes compile the very kernels that a graph will ask a GPU for."""

import types

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("numba_cuda")

from numcol.cuda import backend, precompiling  # noqa: E402
from numcol.cuda.runtime.launch import limits_of  # noqa: E402
from numcol.cuda.twins.gpus import GPUS  # noqa: E402
from numcol.interop.torch.compiler import binding, rehearsal, replay, training  # noqa: E402
from numcol.jit import cache  # noqa: E402
from numcol.ops.operation import Placed  # noqa: E402
from numcol.runtime import call, dispatch  # noqa: E402
from tests.support.compiled_models import check, compiled  # noqa: E402

HOPPER = limits_of(GPUS["9.0"])


def test_the_cache_gets_each_kernel(monkeypatch):
    needed, record, bind = precompiling.Survey(HOPPER), replay.Recorder.record, binding.bind

    def rehearse_and_record(self, arguments):
        rehearsal.precompile(self.traced.graph, self.constants, arguments, HOPPER)
        return record(self, arguments)

    def note_and_bind(kernel, inputs, result, backend):
        binding.plan(kernel, inputs, result, needed)
        return bind(kernel, inputs, result, backend)

    monkeypatch.setattr(replay.Recorder, "record", rehearse_and_record)
    monkeypatch.setattr(binding, "bind", note_and_bind)
    monkeypatch.setattr(precompiling, "_FEWEST_PROCESSES", 1)
    monkeypatch.setattr(precompiling, "_LEAST_KERNELS", 1)
    monkeypatch.setattr(precompiling, "_MOST_PROCESSES", 1)
    layers = torch.nn.Conv2d(8, 8, 3, groups=8), torch.nn.LeakyReLU(0.123), torch.nn.MaxPool2d(2)
    check(torch.nn.Sequential(*layers), torch.randn(2, 8, 9, 10).to(memory_format=torch.channels_last))
    assert len(needed.variants) >= 2
    assert all(cache.read(backend.cache_key(variant, HOPPER.capability)) for variant in needed.variants)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_training_step_needs_just_the_kernels_that_were_foreseen(autocasts, device, monkeypatch):
    needed, foreseen, planned = precompiling.Survey(HOPPER), [], call.Call._planned

    def note_and_plan(self, inputs, target):
        self.operation.program(needed, tuple(Placed(a.strides, a.alignment) for a in (*inputs, target)))
        return planned(self, inputs, target)

    monkeypatch.setattr(call.Call, "_planned", note_and_plan)
    monkeypatch.setattr(precompiling, "precompile", lambda variants, capability: foreseen.extend(variants))
    monkeypatch.setattr(
        rehearsal, "cache", types.SimpleNamespace(read=(notes := {}).get, write=notes.setdefault)
    )
    monkeypatch.setattr(training, "_gpu_limits", lambda device: HOPPER)
    monkeypatch.setattr(training, "_LEAST_RESULT_BYTES", 0)
    dispatch.forget_plans()
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2, groups=8, bias=False)
    )
    model.to(device, memory_format=torch.channels_last)
    image = torch.randn(2, 3, 9, 11).to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        result = compiled(model)(image)
    result.backward(torch.ones_like(result))
    assert len(needed.variants) >= 5
    assert set(foreseen) == set(needed.variants)
