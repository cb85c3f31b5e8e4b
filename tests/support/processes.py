"""A fixture that runs a script in a process of its own, which may abort or hang."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

TIMEOUT = 600  # only to end a hang
# `work` is large enough for threads. It imports numcol itself, so that a script can choose the moment.
PRELUDE = """
import multiprocessing, os, sys, threading
import numpy as np

def work(size=400, backend="cpu"):
    import numcol
    image = np.arange(2 * size * size, dtype=np.float32).reshape(1, 2, size, size)
    cols = numcol.im2col(image, 3, padding=1, backend=backend)
    assert np.array_equal(cols[:, 4::9].reshape(image.shape), image)
    back = numcol.col2im(cols, image.shape, 3, padding=1, backend=backend)
    assert np.array_equal(back[..., 1:-1, 1:-1], 9 * image[..., 1:-1, 1:-1])

def in_child(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode

def compiles(function, *arguments):
    from numba.core import event
    with event.install_recorder("numba:compile") as recorder:
        function(*arguments)
    return len(recorder.buffer) // 2
"""


@pytest.fixture
def python(tmp_path):
    """Runs a script after the prelude, with these environment variables, and returns what it printed."""

    def run(code, **variables):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + textwrap.dedent(code))
        environment = {**os.environ, "NUMBA_NUM_THREADS": "3", "NUMBA_ENABLE_CUDASIM": "0", **variables}
        with subprocess.Popen(
            [sys.executable, "-B", script],
            env={name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output, errors = process.communicate(timeout=TIMEOUT)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers, which hold the pipes open
                raise
        assert process.returncode == 0, errors
        return output.strip()

    return run
