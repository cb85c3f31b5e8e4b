"""CPython's private parts: the environment's dictionary, how a process was started, and bytecode."""

import contextlib
import dis
import functools
import multiprocessing
import operator
import os
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from numcol.internals import holds

_environ: Any = os.environ
_OUTER_LOADS = "LOAD_GLOBAL", "LOAD_DEREF"
_PREFIX = "_captured_"  # of a lifted variable's parameter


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


def _with_parameters(code: types.CodeType, names: Sequence[str]) -> types.CodeType:
    load_fast, push_null, nop = (dis.opmap[name] for name in ("LOAD_FAST", "PUSH_NULL", "NOP"))
    count, words, instructions = len(names), bytearray(code.co_code), list(dis.get_instructions(code))
    ends = [following.offset for following in instructions[1:]] + [len(words)]
    for instruction, end in zip(instructions, ends, strict=True):
        start = instruction.offset
        if instruction.opname in _OUTER_LOADS and instruction.argval in names:
            load = [load_fast, names.index(instruction.argval)]
            if instruction.opname == "LOAD_GLOBAL" and words[start + 1] & 1:  # it is about to be called
                load = [*load, push_null, 0] if sys.version_info >= (3, 13) else [push_null, 0, *load]
            words[start:end] = load + [nop, 0] * ((end - start - len(load)) // 2)
        elif instruction.opcode in dis.haslocal + dis.hasfree:
            paired = isinstance(instruction.argval, tuple)  # from Python 3.13 on, two may share a byte
            words[start + 1] += count * (0x11 if paired else 1)
    return code.replace(
        co_code=bytes(words),
        co_argcount=code.co_argcount + count,
        co_posonlyargcount=code.co_posonlyargcount and code.co_posonlyargcount + count,
        co_nlocals=code.co_nlocals + count,
        co_varnames=(*(_PREFIX + name for name in names), *code.co_varnames),
    )


def _listing(code: types.CodeType, lifting: Sequence[str] = ()) -> list[tuple[str, Any]]:
    return [
        ("LOAD_FAST", _PREFIX + op.argval)
        if op.opname in _OUTER_LOADS and op.argval in lifting
        else (op.opname, op.argval)
        for op in dis.get_instructions(code)
        if op.opname not in ("NOP", "PUSH_NULL")
    ]


def lifted(code: types.CodeType, names: Sequence[str]) -> types.CodeType:
    """Lambda lifting: the code with leading parameters in place of these globals and free variables.

    It edits the bytecode, since Numba folds what is captured from its first pass on. It raises ValueError
    unless the result disassembles as intended: an index may not fit, or this Python's bytecode may differ.
    """
    with contextlib.suppress(LookupError):
        if _listing(result := _with_parameters(code, names)) == _listing(code, names):
            return result
    raise ValueError(f"cannot make parameters of {names}")
