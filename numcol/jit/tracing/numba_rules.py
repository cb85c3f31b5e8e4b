"""Inside a function that the user has decorated with `njit`, integers follow Numba's rules, not NumPy's."""

from typing import Any

from numcol.core.dtypes import INT64, UINT64
from numcol.jit.graph.nodes import BOOL
from numcol.jit.tracing.library import OPERATORS, Library
from numcol.jit.tracing.numbers import mixed_of
from numcol.jit.tracing.values import Scalar, each_part, is_array


def widened(library: Library, function: Any, values: list[Any]) -> list[Any]:
    """For an operator. Two integers are computed in 64 bits, and one of Python's widens an array."""
    name = OPERATORS[function].__name__ if function in OPERATORS else None
    if name is None or len(values) != 2 or any(isinstance(value, tuple | list) for value in values):
        return values
    kinds = [library.dtype_of(library.tensor(value)) for value in values]
    if any(kind.kind == "f" for kind in kinds) or ("bitwise" in name and set(kinds) == {BOOL}):
        return values
    if any(map(is_array, values)):
        return [value if is_array(value) else library.strong(value) for value in values]
    if all(kind.kind == "u" for kind in kinds) and not any(map(mixed_of, values)):
        return [library.cast(value, UINT64) for value in values]
    return [library.cast(value, INT64, True) for value in values]


def boxed(library: Library, returned: Any) -> Any:
    """Python gets its own numbers back from such a function."""

    def one(value: Any) -> Any:
        if not isinstance(value, Scalar):
            return value
        return library.cast(value, INT64 if value.dtype.kind in "iu" else value.dtype, True)

    return each_part(one, returned)
