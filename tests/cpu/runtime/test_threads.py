"""Threads and forks. Each test has a process of its own, which may abort or hang."""

import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.processes import PRELUDE

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def need_openmp():
    pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)


def need_tbb(monkeypatch):
    """pip puts the library where the system does not look."""
    try:
        library = next(file for file in metadata.files("tbb") if file.name == "libtbb.so.12")
    except (metadata.PackageNotFoundError, StopIteration):
        pytest.skip("needs tbb")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(library.locate()).parent), prepend=os.pathsep)


@pytest.fixture(params=["omp", "workqueue", "tbb"])
def layer(request, monkeypatch):
    if request.param == "omp":
        need_openmp()
    if request.param == "tbb":
        need_tbb(monkeypatch)
    return request.param


def test_many_threads_at_once(python, layer):
    code = """
        import numba, numcol
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, [400, 400, 9, 257] * 12))
        print(numba.threading_layer())
    """
    assert python(code, NUMBA_THREADING_LAYER=layer) == layer


@needs_fork
def test_forking_after_parallel_work(python, layer):
    code = """
        def family():
            work()
            in_child("fork", work)

        work()
        in_child("fork", family)
        if os.fork() == 0:
            work()
            os._exit(0)
        work()
        print(os.wait()[1])
    """
    assert python(code, NUMBA_THREADING_LAYER=layer) == "0"


@needs_fork
def test_forking_while_other_threads_call(python, layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        work()
        done, statuses = threading.Event(), []

        def busy():
            while not done.is_set():
                work(200)

        with ThreadPoolExecutor(2) as pool:
            threads = [pool.submit(busy) for _ in range(2)]
            try:
                for _ in range(5):
                    if os.fork() == 0:
                        work(300)
                        os._exit(0)
                    statuses.append(os.wait()[1])
            finally:
                done.set()
        [thread.result() for thread in threads]
        assert statuses == [0] * 5, statuses
    """
    python(code, NUMBA_THREADING_LAYER=layer)


@needs_fork
def test_forking_after_torchs_parallel_work(python):
    pytest.importorskip("torch")
    code = """
        import torch
        torch.set_num_threads(2)
        torch.rand(2000, 2000).exp().sum()

        assert "numcol" not in sys.modules  # these two children import it after the fork
        in_child("fork", work)
        if os.fork() == 0:
            work()
            os._exit(0)
        print(os.wait()[1], flush=True)

        import numcol
        in_child("fork", work)
        work()
        loader = torch.utils.data.DataLoader(
            [300, 400], None, num_workers=2, collate_fn=lambda size: work(size) or size,
            multiprocessing_context="fork",
        )
        print(*loader)
    """
    assert python(code).split() == ["0", "300", "400"]


counts_threads = pytest.mark.skipif(
    sys.platform != "linux" or os.cpu_count() < 2, reason="counts threads in /proc"
)


@counts_threads
def test_spawned_and_forkserver_workers_keep_their_threads(python):
    need_openmp()  # which starts its threads at the first parallel call
    code = """
        import numcol

        def count_new_threads():
            work(8)
            before = set(os.listdir("/proc/self/task"))
            work()
            print(len(set(os.listdir("/proc/self/task")) - before), flush=True)

        def family():
            count_new_threads()
            in_child("fork", count_new_threads)

        if __name__ == "__main__":
            count_new_threads()
            multiprocessing.set_start_method("forkserver")  # numcol has left the choice open
            in_child("spawn", count_new_threads)
            in_child("fork", count_new_threads)
            in_child("forkserver", family)
    """
    parent, spawned, forked, served, its_fork = map(int, python(code, NUMBA_THREADING_LAYER="omp").split())
    assert parent == spawned == served > forked == its_fork == 0


@needs_fork
@pytest.mark.parametrize("preloaded", ["work()", "import torch; torch.rand(2000, 2000).exp().sum()"])
def test_a_forkserver_that_has_used_threads(python, tmp_path, preloaded):
    need_openmp()
    if "torch" in preloaded:
        pytest.importorskip("torch")
    (tmp_path / "preloaded.py").write_text(PRELUDE + preloaded)
    code = """
        if __name__ == "__main__":
            multiprocessing.set_forkserver_preload(["preloaded"])
            in_child("forkserver", work)
        else:
            assert "preloaded" in sys.modules
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    python(code, NUMBA_THREADING_LAYER="omp", OMP_NUM_THREADS=2, PYTHONPATH=path)


@counts_threads
def test_with_tbb_a_forked_child_has_threads(python, monkeypatch):
    need_tbb(monkeypatch)
    code = """
        import numba
        os.dup2(1, 2)  # Numba's pool complains there of a fork that it could not prepare for

        def has_threads():
            work()
            print(numba.threading_layer(), len(os.listdir("/proc/self/task")) > 1, flush=True)

        for _ in range(2):
            has_threads()
            in_child("fork", has_threads)
    """
    output = python(code, NUMBA_THREADING_LAYER="default", OPENBLAS_NUM_THREADS=1, PYTHONWARNINGS="ignore")
    assert output.splitlines() == ["tbb True"] * 4


def test_torchs_thread_count_is_left_alone(python):
    pytest.importorskip("torch")
    code = """
        import torch
        torch.set_num_threads(1)
        print(torch.get_num_threads())
        work()
        print(torch.get_num_threads())
    """
    assert python(code).split() == ["1", "1"]


def test_a_first_call_while_the_interpreter_exits(python):
    code = """
        import atexit, numcol
        atexit.register(lambda: print(work() or "done"))
    """
    assert python(code) == "done"


@needs_fork
@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch has GNU's OpenMP there")
def test_pytorchs_layers_run_on_its_threads(python):
    pytest.importorskip("torch")
    code = """
        import torch
        from unittest import mock
        from numcol.compat.torch import conv2d
        from numcol.cpu.runtime import openmp, threads

        image, weight = (torch.randint(9, shape).float() for shape in ((4, 16, 64, 64), (16, 16, 3, 3)))
        expected = torch.conv2d(image, weight).numpy()

        def check():
            assert np.array_equal(conv2d(image, weight).numpy(), expected)

        threads._contention.note = lambda *times: None  # a busy machine must not change the choice
        real = openmp.Team.share_out
        with mock.patch.object(openmp.Team, "share_out", autospec=True, side_effect=real) as share_out:
            for count in 1, 2, 5:
                torch.set_num_threads(count)
                check()
                print(share_out.call_args and share_out.call_args.args[-1], torch.get_num_threads())
                share_out.reset_mock()
            work()
            assert not share_out.called
        in_child("fork", check)
    """
    assert python(code, NUMBA_THREADING_LAYER="workqueue").splitlines() == ["None 1", "2 2", "3 5"]
