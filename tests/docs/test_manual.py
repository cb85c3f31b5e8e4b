"""The manual builds without a warning and is complete, and the README leads to all of it."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = (
    "numcol",
    "numcol.plot",
    "numcol.compat.ck",
    "numcol.compat.clblast",
    "numcol.compat.ndimage",
    "numcol.compat.torch",
)


def build(source, target):
    pytest.importorskip("numpydoc")
    command = sys.executable, "-m", "sphinx", "--fail-on-warning", "--quiet", source, target
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_manual_builds_with_every_public_name(tmp_path):
    pytest.importorskip("torch")
    done = build(ROOT / "docs", tmp_path)
    assert done.returncode == 0, done.stderr

    described = set(re.findall(r'id="(numcol\.[\w.]+)"', (tmp_path / "api.html").read_text("utf-8")))
    public = {f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__}
    assert public - described == set()

    links = {
        link
        for page in tmp_path.glob("*.html")
        for link in re.findall(r'href="([^"#]+)', page.read_text("utf-8"))
    }
    assert {
        link for link in links if "://" not in link and not (tmp_path / link.split("?")[0]).exists()
    } == set()


def test_a_broken_link_fails_the_build(tmp_path):
    shutil.copy(ROOT / "docs" / "conf.py", tmp_path)
    (tmp_path / "index.rst").write_text(
        "Top\n===\n\n`a <index.rst#top>`_ `b <index.rst#end>`_ `c <lost.rst>`_\n"
    )
    done = build(tmp_path, tmp_path / "html")
    assert done.returncode != 0
    assert re.findall(r"broken link: ([\w.#]+)", done.stderr) == ["index.rst#end", "lost.rst"]


def test_the_readme_links_to_every_page_and_notebook():
    readme = (ROOT / "README.rst").read_text("utf-8")
    linked = {ROOT / link for link in re.findall(r"(?:<|image:: )((?:docs|notebooks)/[\w.-]+)", readme)}
    assert {path for path in linked if not path.is_file()} == set()
    assert {*ROOT.glob("docs/*.rst"), *ROOT.glob("notebooks/*.ipynb")} - linked == set()
