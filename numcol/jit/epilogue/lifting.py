"""Lambda lifting: a function's code with parameters in place of some of its globals and free variables.

It is done in the bytecode, since Numba folds what is captured from its first pass on.
"""

import dis
import sys
import types
from collections.abc import Sequence

_VARIABLE_OPCODES = frozenset(dis.haslocal + dis.hasfree)
_LOAD, _NULL, _NOTHING = (dis.opmap[name] for name in ("LOAD_FAST", "PUSH_NULL", "NOP"))


def lifted(code: types.CodeType, names: Sequence[str]) -> types.CodeType:
    """The new parameters come first. A `ValueError` means that an instruction has no room left."""
    count, words, instructions = len(names), bytearray(code.co_code), list(dis.get_instructions(code))
    ends = [following.offset for following in instructions[1:]] + [len(words)]
    for instruction, end in zip(instructions, ends, strict=True):
        start, argument = instruction.offset, instruction.arg or 0
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and instruction.argval in names:
            if argument > 255:
                raise ValueError("too many names")
            load = [_LOAD, names.index(instruction.argval)]
            if instruction.opname == "LOAD_GLOBAL" and argument & 1:  # it is about to be called
                load = [*load, _NULL, 0] if sys.version_info >= (3, 13) else [_NULL, 0, *load]
            words[start:end] = load + [_NOTHING, 0] * ((end - start - len(load)) // 2)
        elif instruction.opcode in _VARIABLE_OPCODES:
            paired = isinstance(instruction.argval, tuple)  # from Python 3.13 on, two may share a byte
            if (max(divmod(argument, 16)) + count > 15) if paired else (argument + count > 255):
                raise ValueError("too many variables")
            words[start + 1] += count * (0x11 if paired else 1)
    return code.replace(
        co_code=bytes(words),
        co_argcount=code.co_argcount + count,
        co_posonlyargcount=code.co_posonlyargcount and code.co_posonlyargcount + count,
        co_nlocals=code.co_nlocals + count,
        co_varnames=(*(f"_captured_{name}" for name in names), *code.co_varnames),
    )
