"""Sphinx's settings. `make docs` builds the manual."""

import inspect
import re
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util import logging

import numcol

project = "numcol"
release = version = numcol.__version__

extensions = ["sphinx.ext.autodoc", "numpydoc", "matplotlib.sphinxext.plot_directive"]
default_role = "py:obj"
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch", "numcol.interop.torch"]  # PyTorch can be a download of gigabytes
autodoc_typehints = "none"  # the docstrings have the types
numpydoc_show_class_members = False
plot_formats = ["svg"]
plot_html_show_formats = plot_html_show_source_link = False
toc_object_entries_show_parents = "hide"

html_show_copyright = False
html_theme_options = {"page_width": "1200px", "body_max_width": "none"}

_PAGE = re.compile(r"([\w/-]+)\.rst(?:#(.+))?")


def resolve_links(app: Sphinx, tree: nodes.document, source: str) -> None:
    """Points links to ``other.rst#section``, which a repository browser follows, at the built pages."""
    for link in tree.findall(nodes.reference):
        if match := _PAGE.fullmatch(link.get("refuri", "")):
            page, section = match.groups()
            if page not in app.env.found_docs or (section and section not in app.env.get_doctree(page).ids):
                logging.getLogger(__name__).warning("broken link: %s", match[0], location=link)
            link["refuri"] = app.builder.get_relative_uri(source, page) + (f"#{section}" if section else "")
            link["internal"] = True


def own_signature(app: Sphinx, kind: str, name: str, member: Any, *rest: Any) -> tuple[str, None] | None:
    """A subclass of the mocked ``torch.nn.Module`` would show the mock's parameters."""
    if kind != "class" or not name.startswith("numcol.compat.torch."):
        return None
    _, *parameters = inspect.signature(member.__init__).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])), None


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", resolve_links)
    app.connect("autodoc-process-signature", own_signature)
