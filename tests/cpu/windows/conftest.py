import numpy as np
import pytest

from numcol.cpu import backend
from numcol.cpu.windows import tiling
from numcol.runtime import dispatch
from tests.support.cases import fenced, pick


@pytest.fixture
def taken(monkeypatch):
    """The names of the paths that plans take. Their tiles shrink at random, and their scratch memory is
    noise, between pages that kill the process."""
    names, rng, program = [], np.random.default_rng(0), tiling.program

    def noting(path):
        def row(plan):
            found = path(plan)
            names.append(path.__name__)
            return found

        return row

    def in_small_tiles(plan, method):
        return program(
            plan,
            method._replace(scratch_bytes=pick(rng, [0, 16 << 10, 1 << 20]), growth=pick(rng, [1, 2, 4])),
        )

    def launcher(kernel, table, scratch_bytes, tasks, moved_bytes):
        def launch(addresses, *unused):
            for thread in range(3):
                scratch = fenced(rng.integers(0, 256, scratch_bytes, np.uint8), at_end=thread > 0)
                kernel.call(table.ctypes.data, addresses, 0, 0, scratch.ctypes.data, thread, 3)

        return launch

    for name in "reduce_windows", "map_windows":
        monkeypatch.setitem(backend.PATHS, name, [*map(noting, backend.PATHS[name])])
    monkeypatch.setattr(tiling, "program", in_small_tiles)
    monkeypatch.setattr(tiling, "launcher", launcher)
    monkeypatch.setattr(tiling, "_MOST_SPILLED", 0)
    dispatch.forget_plans()
    yield names
    dispatch.forget_plans()
