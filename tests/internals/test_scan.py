"""Only numcol/internals/ may use another library's private parts."""

import ast
import re
from pathlib import Path

import pytest

import numcol

PACKAGE = Path(numcol.__file__).parent
# Named tuples' methods, and the call that Numba's guide to extending it shows.
DOCUMENTED = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_getvalue"}
# These modules are private, though no underscore says so. That guide uses `cgutils`.
PRIVATE_MODULE = re.compile(
    r"numba\.(core(?!\.cgutils\b)|cpython|misc|np|parfors|cuda\.(core|cudadrv|dispatcher|simulator))\b"
    r"|numpy\.core\b|(?!numcol\.)[a-z]\w*(\.\w+)*\._[a-zA-Z]"
)


def is_private(name):
    return bool(re.fullmatch(r"_[a-zA-Z]\w*", name)) and name not in DOCUMENTED


def dotted_name(node):
    return f"{dotted_name(node.value)}.{node.attr}" if hasattr(node, "attr") else getattr(node, "id", "")


def names_private_module(text):
    """Asking whether PyTorch's compiler has been imported uses nothing of it."""
    return re.fullmatch(r"[\w.]+", text) and PRIVATE_MODULE.match(text) and text != "torch._dynamo"


def own_names(trees):
    """The attributes and functions that the package defines itself."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            names.add(node.attr)
    return names


def private_uses(tree, own):
    foreign = {}  # by each imported name, its dotted one
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                dotted = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if not dotted.startswith("numcol"):
                    foreign[alias.asname or alias.name] = dotted
                    if PRIVATE_MODULE.match(dotted):
                        yield node.lineno, dotted
        elif isinstance(node, ast.Attribute):
            root, _, rest = (name := dotted_name(node)).partition(".")
            in_module = root in foreign and PRIVATE_MODULE.match(f"{foreign[root]}.{rest}")
            if in_module or (is_private(node.attr) and node.attr not in own):
                yield node.lineno, name
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            name = str(getattr(node.args[1], "value", ""))
            if is_private(name) and name not in own:
                yield node.lineno, name
        elif isinstance(node, ast.Constant) and names_private_module(str(node.value)):
            yield node.lineno, node.value


def test_no_private_part_is_used_outside_internals():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "internals"]
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in paths}
    own = own_names(trees.values()) | {"_repr_png_"}
    uses = [f"{path}:{line} {what}" for path, tree in trees.items() for line, what in private_uses(tree, own)]
    assert not uses, "\n".join(uses)


@pytest.mark.parametrize(
    "source",
    [
        "array._meta",
        "getattr(os.environ, '_data', None)",
        "import torch; torch._C.DispatchKey",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "from numba.core import compiler",
        "import numba; numba.np.ufunc.parallel",
        "from numba import cuda; cuda.dispatcher",
        "sys.modules['numba.core.rewrites']",
    ],
)
def test_the_scan_finds_each_kind_of_use(source):
    assert list(private_uses(ast.parse(source), own=set()))
