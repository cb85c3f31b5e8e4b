"""The ways in which an array's values may lie in the host's memory. Each makes a copy."""

import numpy as np


def _placed(values, offset, gap):
    """Starts `offset` bytes into a block, with `gap` bytes after each element."""
    step = values.itemsize + gap
    block = np.zeros(values.size * step + offset, np.uint8)
    copy = np.ndarray(values.size, values.dtype, block, offset, (step,)).reshape(values.shape)
    copy[...] = values
    return copy


def _swapped(values):
    return values.astype(values.dtype.newbyteorder())


class _Subclass(np.ndarray):
    pass


WRITABLE = {
    "contiguous": np.copy,
    "reversed": lambda values: np.flip(np.flip(values).copy()),
    "fortran": lambda values: values.copy("F"),
    "stepped": lambda values: values.repeat(3, -1)[..., ::3],
    "off by 4": lambda values: _placed(values, 4, 0),
    "unaligned": lambda values: _placed(values, 1, 0),
    "unaligned steps": lambda values: _placed(values, 0, 1),
    "field": lambda values: _placed(values, 1, 1),
    "swapped": _swapped,
    "swapped and unaligned": lambda values: _placed(_swapped(values), 1, 0),
    "subclass": lambda values: values.copy().view(_Subclass),
}
READABLE = WRITABLE | {
    "read-only": lambda values: np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape),
    "memoryview": lambda values: memoryview(values.copy()),
    "list of arrays": lambda values: list(values.copy()),
}
