"""The standard library's private parts."""

import functools
import multiprocessing
import operator
import os
from collections.abc import Callable
from typing import Any

from numcol.internals import holds

_environ: Any = os.environ


def _dictionary_agrees() -> bool:
    names = list(os.environ)
    return len(_environ._data) == len(names) and _environ.encodekey(names[0]) in _environ._data


def variable_test(name: str) -> Callable[[], bool]:
    """Returns a function that tells whether an environment variable is set now.

    `os.environ` takes a microsecond to find nothing, a tenth of a tiny call. Its dictionary does not.
    """
    if holds(_dictionary_agrees):
        return functools.partial(operator.contains, _environ._data, _environ.encodekey(name))
    return lambda: name in os.environ


def start_method() -> str | None:
    """How `multiprocessing` started this process, if it did. The public call tells only the default."""
    if multiprocessing.parent_process() is None:
        return None
    own = getattr(multiprocessing.current_process(), "_start_method", None)
    known = own in multiprocessing.get_all_start_methods()
    return own if known else multiprocessing.get_start_method(allow_none=True)
