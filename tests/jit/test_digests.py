"""A change of any one bit shows, in its own span alone, and nothing beside a span is read."""

import numpy as np
import pytest

from numcol.cpu.digest import ChangeFinder
from numcol.cuda import digest, simulator
from numcol.jit.digests import pieces_of


class Simulated:
    def __init__(self, spans):
        pieces = pieces_of(spans, digest.piece_bytes(simulator.LIMITS))
        self.launch, self.flags = digest.launch(len(pieces), simulator.LIMITS), np.zeros(len(spans), np.uint8)
        self.arrays = pieces, np.zeros(len(pieces) * self.launch.threads, np.uint64), self.flags
        self.spans = [*((each.ctypes.data, each.nbytes) for each in self.arrays), *spans]
        self.changes()

    def changes(self):
        self.flags[:] = 0
        addresses, sizes = zip(*self.spans, strict=True)
        with simulator.confined(addresses, [(at, (0, size)) for at, size in enumerate(sizes)], (1, 2)):
            simulator.BACKEND.execute(self.launch, addresses)
        return self.flags.nonzero()[0].tolist()


@pytest.mark.parametrize("where", ["cpu", "simulator", "gpu"])
def test_changes(rng, where, request):
    longest = 1100 if where == "simulator" else 400_003
    memory = rng.integers(0, 256, longest + 200, np.uint8)
    if where == "gpu":
        request.getfixturevalue("gpu")
        torch = pytest.importorskip("torch")
        from numcol.interop.torch.compiler import gpu_watch

        memory, stream = torch.from_numpy(memory).cuda(), torch.cuda.current_stream().cuda_stream
    first = memory.data_ptr() if where == "gpu" else memory.ctypes.data
    cuts = [(1, 3), (10, 37), (64, 32), (103, longest)]
    spans = [(first + start, size) for start, size in cuts]
    if where == "gpu":
        finder = gpu_watch.ChangeFinder(spans, memory.device, stream)
    else:
        finder = (ChangeFinder if where == "cpu" else Simulated)(spans)
    for place, (start, size) in enumerate(cuts):
        for at in start - 1, start, start + size // 2, start + size - 1, start + size:
            memory[at] ^= 1 << int(rng.integers(8))
            if where == "gpu":
                finder.start(stream)
            assert finder.changes() == [place] * (start <= at < start + size)
