"""How long a real GPU's memory and streams live: under CUDA graphs, and across a reset."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

TIMEOUT = 300  # only to end a hang
# Those of lifetimes.py, and the library that each needs.
SCENARIOS = {
    "cupy_graph": "cupy",
    "graph_keeps_a_conv_and_then_frees_it": "cupy",
    "torch_graph_outlives_a_conv": "torch",
    "numba_graph": "numba",
    "refusals_spare_a_capture": "numba",
    "dropping_a_conv_spares_a_capture blocking": "cupy",
    "dropping_a_conv_spares_a_capture non-blocking": "cupy",
    "dropping_a_conv_waits_for_its_work": "cupy",
    "a_result_keeps_its_stream": "cupy",
    "calls_go_on_after_numba_closes": "numba",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_in_a_process_of_its_own(gpu, scenario):
    if not importlib.util.find_spec(library := SCENARIOS[scenario]):
        pytest.skip(f"needs {library}")
    if library == "torch" and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    command = sys.executable, "-X", "faulthandler", "-m", "tests.support.cuda.lifetimes", *scenario.split()
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, timeout=TIMEOUT)
    if done.returncode:
        pytest.fail(f"exit status {done.returncode}\n{done.stderr.decode()[-2500:]}", pytrace=False)
