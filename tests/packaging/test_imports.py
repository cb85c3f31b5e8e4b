"""What a new process loads, and what it does without a GPU."""

import subprocess
import sys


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


def test_importing_numcol_imports_nothing_heavy():
    heavy = "{'torch', 'dask', 'matplotlib', 'numba.cuda', 'xarray', 'zarr'}"
    program = f"import sys, numcol, numcol.compat; sys.exit(sorted({heavy} & set(sys.modules)) or None)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_gpus_planners_need_no_compiler(python):
    """A process whose kernels are all in the cache is spared its import."""
    assert python("import numcol.cuda.backend; print('numba.cuda' in sys.modules)").strip() == "False"
