"""The package as its users install it."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import numcol

ROOT = Path(__file__).parents[2]
CALL = """
import json, numcol
cols = numcol.im2col([1, 2, 3], 2, backend="cpu")
print(json.dumps([numcol.__file__, cols.tolist(), numcol.col2im(cols, (3,), 2, backend="cpu").tolist()]))
"""


def run(*command, cwd, **variables):
    # Inside a git hook, the GIT_ variables would point these commands at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def tree(tmp_path):
    """A copy, since building writes into the tree."""
    pytest.importorskip("setuptools", minversion="70.1")
    copy = tmp_path / "tree"
    for folder in "numcol", "tests", "benchmarks":
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "setup.cfg", "README.rst":
        shutil.copy(ROOT / name, copy)
    return copy


def sources(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def check_install(requirement, tree):
    site = tree.parent / "site"
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *flags, "--target", site, requirement, cwd=tree.parent)

    assert {path.name for path in site.iterdir()} == {"numcol", f"numcol-{numcol.__version__}.dist-info"}
    assert sources(site / "numcol") == sources(tree / "numcol")
    assert (site / "numcol" / "py.typed").is_file()

    (installed,) = metadata.distributions(path=[str(site)])
    assert installed.metadata["Requires-Python"] == ">=3.11"
    assert {"cu12", "cu13", "demo"} <= set(installed.metadata.get_all("Provides-Extra"))
    assert any(need.startswith("numba>") and "extra" not in need for need in installed.requires)

    where, cols, image = json.loads(run(sys.executable, "-c", CALL, cwd=tree.parent, PYTHONPATH=str(site)))
    assert Path(where) == site / "numcol" / "__init__.py"
    assert (cols, image) == ([[1, 2], [2, 3]], [1, 4, 3])


def test_it_runs_from_a_wheel(tree):
    pytest.importorskip("build.__main__")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", tree, cwd=tree.parent)
    (wheel,) = (tree / "dist").glob("*.whl")
    assert wheel.name.endswith("-py3-none-any.whl")
    check_install(wheel, tree)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_it_runs_from_a_git_url(tree):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Add the tree"]:
        run(*git, *arguments, cwd=tree, GIT_CONFIG_GLOBAL=os.devnull)
    check_install(f"git+{tree.as_uri()}", tree)


def test_the_public_names():
    assert sorted(numcol.__all__) == [
        "BackendError",
        "Conv",
        "Window",
        "available_backends",
        "col2im",
        "conv",
        "conv_grad_image",
        "conv_grad_weight",
        "conv_separable",
        "conv_transpose",
        "euclid_gcd",
        "im2col",
        "map_patches",
        "map_windows",
        "output_size",
        "reduce_windows",
        "reduce_windows_grad",
        "use_backend",
    ]
    assert all(getattr(numcol, name).__doc__ for name in numcol.__all__)
