"""The notebooks run, their own assertions hold, and they are stored with clean outputs."""

import re
import tempfile
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
Config = pytest.importorskip("traitlets.config").Config

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def pictures_per_cell(notebook):
    return [sum("image/png" in out.get("data", {}) for out in cell.outputs) for cell in code_cells(notebook)]


def test_it_runs_and_draws_what_is_stored(notebook, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # it would replace the notebook's inline backend
    # Beside other tests, threads that wait for each other make many small calls several times slower.
    for pool in "NUMBA", "OMP", "OPENBLAS":
        monkeypatch.setenv(f"{pool}_NUM_THREADS", "1")
    stored = pictures_per_cell(notebook)
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket's name
        monkeypatch.setenv("IPYTHONDIR", folder)
        # Sockets in files, since parallel tests would race for ports.
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        nbclient.NotebookClient(notebook, config=config, timeout=300).execute(cwd=folder)
    assert pictures_per_cell(notebook) == stored


def test_it_is_stored_after_one_clean_run(notebook):
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any(pictures_per_cell(notebook))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        text = output.get("text") or output.data["text/plain"]
        assert output.get("name") != "stderr" or re.fullmatch(r"100%\|.*\n", text), "a warning"
        assert not re.search(r"\r|/\w+/\w+", text), "an unfinished progress bar or a path"
