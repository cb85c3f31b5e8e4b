"""The public API is exactly what signatures.txt lists. Users rely on every line, so lines may only be added,
and signatures extended by keywords with defaults. Such an addition goes into the listing too."""

from pathlib import Path

import pytest

import numcol
from tests.support.signatures import COMMAND, MODULES, section

SECTIONS = Path(__file__).with_name("signatures.txt").read_text("utf-8").strip().split("\n\n")
LISTED = {text[1 : text.index("]")]: text for text in SECTIONS}


@pytest.mark.parametrize("name", sorted({*LISTED, *MODULES, COMMAND}))
def test_the_signatures_are_those_listed(name):
    if name == "numcol.compat.torch":
        pytest.importorskip("torch")
    assert section(name) == LISTED[name]


def test_the_exported_names():
    assert numcol.__all__ == [
        "BackendError", "Conv", "Window", "available_backends", "col2im", "conv", "conv_grad_image",
        "conv_grad_weight", "conv_separable", "conv_transpose", "euclid_gcd", "im2col", "map_patches",
        "map_windows", "output_size", "reduce_windows", "reduce_windows_grad", "use_backend",
    ]  # fmt: skip
