"""Threads, forks, imports and the disk cache. Each test has a process of its own, which may abort or hang."""

import os
import shutil
import sys
import tracemalloc
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import numcol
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


def files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_importing_and_calling_load_no_other_array_library(python):
    code = """
        import numcol
        heavy = {"torch", "jax", "cupy", "numba.cuda"}
        print(heavy & set(sys.modules))
        work(8)
        print(heavy & {"torch", "jax", "cupy"} & set(sys.modules))
    """
    assert python(code).split() == ["set()", "set()"]


def test_without_a_gpu_its_backend_raises_and_nothing_falls_back(python):
    code = """
        import numcol
        print(sorted(numcol.available_backends()))
        out = np.zeros((1, 1))
        try:
            numcol.im2col([1.0], 1, out=out)
        except numcol.BackendError as error:
            assert not out.any()
            print(error)
    """
    listed, message = python(code, CUDA_VISIBLE_DEVICES="", NUMCOL_BACKEND="cuda").split("\n", 1)
    assert listed == "['cpu', 'simulator']"
    assert "cuda" in message.lower()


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


# One small kernel, since these tests compile it again and again.
TINY = """
    import numcol
    results = []
    count = compiles(lambda: results.append(numcol.im2col(np.float32([1, 2, 3]), 2).tolist()))
    assert results == [[[1, 2], [2, 3]]]
    print("compiled" if count else "loaded")
"""


def test_an_unwritable_cache(python, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert python(TINY, NUMCOL_CACHE_DIR=tmp_path / "file" / "cache") == "compiled"


def flipped(content):
    middle = len(content) // 2
    return (
        content[:middle] + bytes(byte ^ 0x10 for byte in content[middle : middle + 8]) + content[middle + 8 :]
    )


def test_a_damaged_cache_mends_itself(python, tmp_path):
    cache = tmp_path / "cache"
    assert python(TINY, NUMCOL_CACHE_DIR=cache) == "compiled"
    for damage in lambda content: content[: len(content) // 2], flipped:
        for path in files(cache):
            path.write_bytes(damage(path.read_bytes()))
        assert python(TINY, NUMCOL_CACHE_DIR=cache) == "compiled"
    assert python(TINY, NUMCOL_CACHE_DIR=cache) == "loaded"


def test_an_edited_package_never_runs_a_stale_kernel(python, tmp_path):
    package = tmp_path / "numcol"  # beside the script, so it is the one imported
    shutil.copytree(Path(numcol.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
        import numcol
        assert numcol.__path__ == [os.path.join(os.path.dirname(__file__), "numcol")]
        print(numcol.col2im(np.ones((2, 2), np.float16), (3,), 2).tolist())
    """
    assert python(code) == "[1.0, 2.0, 1.0]"
    # A helper in another file than the kernel, with the same time stamp: all that Numba's own cache misses.
    helpers = package / "jit" / "casts.py"
    stamp = helpers.stat()
    with helpers.open("a") as file:
        file.write("\ndecode = lambda builder, *rest, old=decode: builder.fneg(old(builder, *rest))\n")
    os.utime(helpers, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert python(code) == "[-1.0, -2.0, -1.0]"


def test_a_new_image_size_compiles_nothing(python, tmp_path, compiled_backend):
    code = f"""
        from pathlib import Path
        entries = lambda: set(Path(os.environ["NUMCOL_CACHE_DIR"]).rglob("*"))
        work(56, {compiled_backend!r})
        before = entries()
        assert before
        print([compiles(work, size, {compiled_backend!r}) for size in (4, 7, 57, 128, 501)])
        print(len(entries() - before))
    """
    assert python(code, NUMCOL_CACHE_DIR=tmp_path / "cache").splitlines() == ["[0, 0, 0, 0, 0]", "0"]


def test_padding_that_comes_with_a_new_size_compiles_nothing(python, tmp_path):
    code = """
        import numcol

        def tiles(side):
            options = {"stride": 4, "padding": "cover", "pad_mode": "reflect"}
            numcol.col2im(numcol.im2col(np.ones((side, side)), 4, **options), (side, side), 4, **options)

        print(compiles(tiles, 8) > 0, compiles(tiles, 9))
    """
    assert python(code, NUMCOL_CACHE_DIR=tmp_path / "cache") == "True 0"


def peak_bytes(function, *arguments, **options):
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("layout", "pad_mode"), [("NCHW", "constant"), ("NHWC", "reflect")])
def test_extra_memory_is_under_a_twentieth_of_the_result(layout, pad_mode):
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "layout": layout, "pad_mode": pad_mode}

    def peaks(side):
        image = np.ones([{"N": 1, "C": 4}.get(letter, side) for letter in layout], np.float32)
        cols, forward = peak_bytes(numcol.im2col, image, **options)
        _, back = peak_bytes(numcol.col2im, cols, image.shape, reduce="mean", **options)
        _, into = peak_bytes(numcol.im2col, image, out=cols, **options)
        return forward / cols.nbytes, back / image.nbytes, into / cols.nbytes

    peaks(300)  # the compiler's memory does not count
    assert peaks(2050) == pytest.approx((1, 1, 0), abs=0.05)
