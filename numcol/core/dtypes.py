"""Which dtypes each operation takes, and in which it sums and answers."""

import functools
import importlib
import numbers
from typing import Any, NamedTuple

import numpy as np

FLOAT32, FLOAT64, INT64, UINT64 = map(np.dtype, (np.float32, np.float64, np.int64, np.uint64))
REDUCTIONS = ("sum", "mean", "max", "min")
SHORT_MEAN = 256  # so many integers of 8 bits sum exactly in 16, and those of 16 bits in a float32
LONGEST_FLOAT32_SUM = 256  # equal terms, whose roundings do not cancel, then err by less than 1e-5

# The floats under 32 bits that kernels can decode and round to. All but the first are ml_dtypes'.
_SMALL_FLOATS = frozenset({
    "float16", "bfloat16", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn",
    "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
})  # fmt: skip


def named(name: Any) -> np.dtype:
    """`numpy.dtype`, with ml_dtypes' names too. That takes up to a second to import, so it waits."""
    try:
        return np.dtype(name)
    except TypeError:
        importlib.import_module("ml_dtypes")
        return np.dtype(name)


def is_small_float(dtype: np.dtype) -> bool:
    return dtype.type.__name__ in _SMALL_FLOATS


def is_float(dtype: np.dtype) -> bool:
    return dtype in (FLOAT32, FLOAT64) or is_small_float(dtype)


def is_integer(dtype: np.dtype) -> bool:
    """Bool counts: it holds 0 or 1."""
    return dtype.kind in "biu" and dtype.type.__module__ == "numpy"


def is_complex(dtype: np.dtype) -> bool:
    return dtype in (np.complex64, np.complex128)


def real_part(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"f{dtype.itemsize // 2}") if is_complex(dtype) else dtype


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def check_movable(name: str, dtype: np.dtype) -> None:
    numeric = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    if not numeric or dtype.itemsize not in (1, 2, 4, 8, 16):
        raise TypeError(f"{name} must hold numbers of at most 16 bytes; got dtype {dtype}")


def check_summable(name: str, dtype: np.dtype) -> None:
    if not (is_integer(dtype) or is_float(dtype) or is_complex(dtype)):
        raise TypeError(
            f"{name} must be bool, integer, float8, bfloat16, float16, float32, float64, complex64 or "
            f"complex128; got dtype {dtype}"
        )


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.lru_cache(maxsize=64)
def _of_torch(dtype: Any) -> np.dtype:
    return named(str(dtype).removeprefix("torch."))


def as_dtype(value: Any) -> np.dtype:
    """The `dtype` argument: whatever NumPy takes, or a PyTorch dtype."""
    try:
        return _of_torch(value) if type(value).__module__ == "torch" else native(named(value))
    except (TypeError, ValueError):
        raise TypeError(f"dtype must name a data type; got {value!r}") from None


def scalar_bytes(name: str, value: Any, dtype: np.dtype) -> bytes:
    """A number as an element of `dtype`. Floats round; any other loss is an error."""
    if isinstance(value, np.generic) and value.dtype == dtype:
        return value.tobytes()
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if "complex" not in dtype.name and number.imag == 0:
        number = number.real
    try:
        with np.errstate(all="ignore"):
            element = np.array(number, dtype)
            stored = element.item()
            if "int" in dtype.name or dtype.kind == "b":
                fits = stored == number
            else:
                given, kept = np.complex128(number), np.complex128(stored)
                fits = number == 0 or (np.isnan(given), np.isinf(given)) == (np.isnan(kept), np.isinf(kept))
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"{name} must be a value that {dtype} can hold; got {value!r}")
    return element.tobytes()


def default_result(cols: np.dtype, reduce: str, weighted: bool) -> np.dtype:
    """What NumPy's reduction of the same name gives."""
    if cols.kind not in "biu" or reduce in ("max", "min"):
        return cols
    return FLOAT64 if reduce == "mean" or weighted else UINT64 if cols.kind == "u" else INT64


class Reduction(NamedTuple):
    """The arithmetic of a col2im, on real numbers: a kernel is compiled for one of these."""

    source: np.dtype
    result: np.dtype
    reduce: str
    weighted: bool
    accumulate: bool
    imaginary: bool = False  # the imaginary part of real columns: every entry reads as zero
    few_taps: bool = False  # on any pixel: so few that integers of 16 bits can be summed in 32
    long_sums: bool = False  # so many that float32's roundings would add up
    narrow_sums: np.dtype | None = None  # integers that take the accumulator's place, with the same results
    short_mean: bool = False  # into integers, of at most `SHORT_MEAN` taps

    def with_taps(self, most: int) -> "Reduction":
        """For pixels that get at most so many."""
        narrow = self.source.itemsize <= 2 and self.accumulator in (INT64, UINT64)
        return self._replace(few_taps=True) if narrow and most <= 2**15 else self

    def with_overlap(self, taps: int) -> "Reduction":
        """For pixels that get about so many."""
        rounds = self.accumulator == FLOAT32 and self.reduce in ("sum", "mean")
        return self._replace(long_sums=True) if rounds and taps > LONGEST_FLOAT32_SUM else self

    @property
    def accumulator(self) -> np.dtype:
        source, result = self.source, self.result
        if self.narrow_sums is not None:
            return self.narrow_sums
        if self.long_sums:
            return FLOAT64
        if is_float(source):
            return FLOAT64 if FLOAT64 in (source, result) else FLOAT32
        if self.reduce in ("max", "min"):
            return np.dtype(np.uint8) if source.kind == "b" else source
        if self.reduce == "sum" and not self.weighted and (is_integer(result) or source.itemsize < 8):
            return np.dtype(f"{'u' if source.kind == 'u' else 'i'}{4 if self.few_taps else 8}")
        return FLOAT32 if source.itemsize == 1 and is_float(result) and result != FLOAT64 else FLOAT64

    @property
    def saturates(self) -> bool:
        """Whether each addition does. For unsigned numbers, that equals saturating the whole sum."""
        return self.reduce == "sum" and self.narrow_sums is not None and self.narrow_sums == self.source

    @property
    def counted(self) -> bool:
        """Whether each pixel also reduces its weights, or ones: to divide by, or to tell it is uncovered."""
        return self.reduce != "sum"

    @property
    def only_copies(self) -> bool:
        """Whether a pixel with a single tap is that tap, bit for bit."""
        return self.source == self.result and not (self.weighted or self.accumulate or self.imaginary)

    @property
    def identity(self) -> float:
        """The accumulator's value before the first tap."""
        if self.reduce in ("sum", "mean"):
            return 0
        low, high = (-np.inf, np.inf) if is_float(self.accumulator) else integer_range(self.accumulator)
        return low if self.reduce == "max" else high

    def __repr__(self) -> str:
        flags = [name for name, value in self._asdict().items() if value is True]
        flags += [] if self.narrow_sums is None else [f"in_{self.narrow_sums.name}"]
        return "_".join([self.source.name, self.reduce, self.result.name, *flags])


def working(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels hold a number: floats under 32 bits become float32."""
    return FLOAT32 if is_small_float(dtype) else dtype
