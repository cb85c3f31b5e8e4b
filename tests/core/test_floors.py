"""The oldest releases of the optional libraries: declared, and named to whoever has an older one."""

import configparser
import subprocess
import sys
import types
from pathlib import Path

import pytest

from numcol.core import floors

# A library that has its array class and nothing else: the message must come before any use of it.
OLD = """
import sys, types
library = sys.modules[{module!r}] = sys.modules[{home!r}] = types.ModuleType({module!r})
library.__version__ = {version!r}
setattr(library, {kind!r}, Array := type("Array", (), {{"__dask_graph__": dict}}))
import importlib, numcol
for call in (
    lambda: numcol.im2col(Array(), 2),
    lambda: numcol.conv(Array(), [1]),
    lambda: numcol.map_patches(abs, Array(), 2),
    *[lambda: importlib.import_module("numcol.compat.torch")] * ({module!r} == "torch"),
):
    try:
        call()
        sys.exit("no error")
    except ImportError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("module", "home", "kind", "version", "needed"),
    [
        ("torch", "torch", "Tensor", "2.4.1+cu121", "PyTorch 2.5"),
        ("jax", "jax", "Array", "0.8.0", "JAX 0.8.1"),
        ("cupy", "cupy", "ndarray", "12.3.0", "CuPy 13.2"),
        ("dask", "dask.array", "Array", "2023.12.1", "Dask 2024.8"),
    ],
)
def test_an_old_library_is_named(module, home, kind, version, needed):
    program = OLD.format(module=module, home=home, kind=kind, version=version)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.splitlines()) == {
        f"numcol needs {needed} or later; {version} is installed: upgrade {needed.split()[0]}"
    }


@pytest.mark.parametrize(
    "version", ["2.5.0", "2.5.0a0+git1234", "2.10.0.dev20260101", "3.0", "0+unknown", ""]
)
def test_releases_compare_as_numbers(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__=version))
    assert floors.require("torch") is None


def test_the_extras_declare_the_same_floors():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    extras = setup["options.extras_require"]
    for extra in "torch", "jax", "dask", "cupy12", "cupy13":
        assert extras[extra].endswith(f">={floors.FLOORS[extra.rstrip('123')][1]}")
