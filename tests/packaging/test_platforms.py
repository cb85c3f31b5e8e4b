"""The package with what only Linux has taken away, under the names of other systems."""

import platform
import sys

import pytest

WITHOUT_LINUX = """
import ctypes, importlib, mmap, pkgutil, platform, signal
import ml_dtypes, numba, numba.cuda, tqdm

OPTIONAL = "torch", "jax", "cupy", "dask", "matplotlib"

# Numba has its own ways on each system, and must keep this one's.
numba.get_num_threads(), numba.njit(lambda: 0)()

def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])
    if event == "ctypes.dlopen" and sys._getframe(2).f_globals["__name__"].startswith("numcol"):
        raise OSError(arguments[0])

sys.addaudithook(refuse)
for module, prefixes in (
    (os, ("fork", "register_at_fork", "sched_", "sysconf", "getuid", "geteuid", "posix_", "memfd_", "nice")),
    (mmap, ("MADV_", "MAP_", "PROT_")),
    (signal, ("pthread_", "setitimer", "alarm", "SIGALRM", "SIGKILL")),
):
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "termios"]))
ctypes.c_long, ctypes.c_ulong, np.long, np.ulong = ctypes.c_int32, ctypes.c_uint32, np.int32, np.uint32
sys.platform, platform.machine = os.environ["SYSTEM"], lambda: "ARM64"

import numcol
from numcol.jit import host
from numcol.cli.main import main

def everything():
    work()
    work(5, "simulator")
    image, weight = np.ones((1, 8, 200, 200), np.float32), np.ones((8, 8, 3, 3), np.float32)
    assert (numcol.conv(image, weight) == 72).all()
    assert (numcol.map_patches(np.negative, image, 32) == -1).all()
    assert numcol.im2col(np.float32([1, 2]), 1, stride=2**40, padding=2**40).tolist() == [[0, 1, 0]]
    try:
        numcol.im2col(np.broadcast_to(np.float32(0), (2**22,) * 2), 64)
    except MemoryError as error:
        assert "bytes" in str(error)
    else:
        raise AssertionError("no MemoryError")

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(OPTIONAL))  # whose own checks would see through this
    for module in pkgutil.walk_packages(numcol.__path__, "numcol."):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            assert any(name in str(error).lower() for name in OPTIONAL), error
    everything()
    del os.environ["NUMCOL_CACHE_DIR"]
    main(["info"])
    print("x86", host.IS_X86)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the whole suite shows it")
@pytest.mark.parametrize(
    ("system", "expected"),
    [("darwin", ["Library/Caches/numcol", "cannot run on macOS"]), ("win32", ["AppData/numcol"])],
)
def test_as_on_another_system(python, system, expected):
    output = python(
        WITHOUT_LINUX,
        SYSTEM=system,
        LOCALAPPDATA="AppData",
        NUMBA_CACHE_DIR="",
        NUMBA_THREADING_LAYER="workqueue",
    )
    for text in *expected, "3 threads", f"x86 {platform.machine() == 'x86_64'}":
        assert text in output
