"""Other processes compile the very kernels that a graph will ask a GPU for."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("numba_cuda")

from numcol.cuda import backend, precompiling  # noqa: E402
from numcol.cuda.runtime.launch import Limits  # noqa: E402
from numcol.interop.torch.compiler import binding, rehearsal, replay  # noqa: E402
from numcol.jit import cache  # noqa: E402
from tests.support.compiled_models import check  # noqa: E402

HOPPER = Limits(512, 32, 26 << 10, 132, (9, 0), 227 << 10)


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
