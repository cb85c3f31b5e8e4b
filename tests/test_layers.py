"""Data goes one way, and so do imports: lazy ones too."""

import ast
import graphlib
from pathlib import Path

import pytest

import numcol

PACKAGE = Path(numcol.__file__).parent
# A module may import from its own layer and from those before it. A package's name stands for all of it.
LAYERS = [
    "errors floors stopwatch dtypes host cache jit.primitives indexmath window layout plan geometry tiling "
    "handles epilogue arithmetic conv_plan conv_geometry",
    "jit arrays.base arrays.numpy",
    "cpu cuda",
    "arrays backend",
    "frontend",
    "autograd chunked routing blending columns convolution patches",
    "compat verify plot demo __main__ __init__",
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def dotted(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def imports():
    """For each module, those of the package that it names in an import statement."""
    trees = {dotted(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    graph = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{name} has a relative import"
                for alias in node.names:
                    first, *parts = f"{getattr(node, 'module', alias.name)}.{alias.name}".split(".")
                    if first == "numcol":
                        graph[name].add(longest_prefix(parts, trees) or "__init__")
    return graph


def longest_prefix(parts, known):
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in known), None)


def rank(module):
    listed = longest_prefix(module.split("."), RANKS)
    assert listed, f"{module} needs a place in LAYERS"
    return RANKS[listed]


def test_there_is_no_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_no_module_imports_from_a_later_layer(imports):
    assert len(imports) > 100 and "frontend.column_calls" in imports["columns"]
    assert not [(name, each) for name, used in imports.items() for each in used if rank(each) > rank(name)]


@pytest.mark.parametrize(("backend", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_backend_does_not_import_the_other(imports, backend, other):
    used = {each for name, used in imports.items() if name.split(".")[0] == backend for each in used}
    assert not [each for each in used if each.split(".")[0] == other]
