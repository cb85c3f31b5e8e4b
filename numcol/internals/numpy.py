"""The address of an array's data, read from the array object: a tenth of the time of `array.ctypes.data`."""

import ctypes
import sys

import numpy as np

from numcol.internals import holds

_DATA_FIELD = object.__basicsize__  # in NumPy's C struct, the data pointer follows the object's header
_word_at = ctypes.c_size_t.from_address


def _from_struct(array: np.ndarray) -> int:
    return _word_at(id(array) + _DATA_FIELD).value


def _from_ctypes(array: np.ndarray) -> int:
    return array.ctypes.data


def _struct_agrees() -> bool:
    # Only CPython's `id` is an address, and the probe itself must not read past the object.
    if sys.implementation.name != "cpython" or np.ndarray.__basicsize__ <= _DATA_FIELD:
        return False
    owner = np.empty((3, 4))
    arrays = owner, owner[1:, 2:], owner[::-1].T, np.empty((), np.int8), np.frombuffer(b"text", np.uint8)
    return all(_from_struct(array) == _from_ctypes(array) for array in arrays)


address_of = _from_struct if holds(_struct_agrees) else _from_ctypes
