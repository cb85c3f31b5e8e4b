"""Random calls of `numcol.compat.ndimage`, and what SciPy gives for each in double precision."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pytest

from numcol.compat import ndimage

MODES = "reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror", "grid-wrap", "grid-constant"
REAL = "bool", "uint8", "int16", "uint16", "int32", "int64", "float16", "float32", "float32", "float64"
LINEAR = [name for name in ndimage.__all__ if name.startswith(("con", "cor", "gauss", "uniform"))]


def contrast(buffer, gain, offset=0):
    return gain * (buffer[0] - buffer.mean()) + offset


class Case(NamedTuple):
    name: str
    image: np.ndarray
    options: dict[str, Any]
    output: Any = None

    def __repr__(self):
        return f"{self.name} of {self.image.dtype}{self.image.shape} to {self.output}, with {self.options}"

    def run(self, image=None, **changes):
        image = self.image if image is None else image
        return getattr(ndimage, self.name)(image, **{"output": self.output} | self.options | changes)

    @property
    def is_complex(self):
        return np.iscomplexobj(self.image) or np.iscomplexobj(self.options.get("weights"))

    def exact(self):
        theirs = getattr(pytest.importorskip("scipy.ndimage"), self.name)
        image, options = self.image.astype(np.promote_types(self.image.dtype, float)), dict(self.options)
        if image.ndim == 1 and self.name.startswith(("median", "rank", "percentile")):
            # SciPy's own code for one axis ignores a footprint's holes.
            window = options.pop("footprint") if "footprint" in options else np.ones(options.pop("size"))
            options |= {
                "footprint": window[None],
                "origin": [0, *np.ravel(options.get("origin", 0))],
                "axes": None,
            }
            return theirs(image[None], **options)[0]
        with warnings.catch_warnings(action="ignore"):
            return theirs(image, **options)

    def check(self, result):
        """An integer must be the nearest one, and a float right to a few roundings of the largest term."""
        exact, result = self.exact(), np.asarray(result)
        dtype = np.dtype(self.output or self.image.dtype)
        dtype = np.promote_types(dtype, np.complex64) if self.is_complex else dtype
        assert (result.shape, result.dtype) == (exact.shape, dtype), self
        if dtype.kind in "biu":
            ends = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            exact, tolerance = np.nan_to_num(exact).clip(*ends), 0.505
        else:
            terms = np.append([self.image.astype(exact.dtype), exact], self.options.get("cval", 0))
            largest = np.abs(terms[np.isfinite(terms)]).max(initial=0)
            tolerance = largest * max(np.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16), 1e-13)
        np.testing.assert_allclose(result.astype(exact.dtype), exact, 0, tolerance, err_msg=repr(self))


def random_image(rng, shape, dtype):
    values = rng.uniform(-100 * (np.dtype(dtype).kind in "ifc"), 2 if dtype == "bool" else 200, (2, *shape))
    values = values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]
    return np.asarray(values > 1 if dtype == "bool" else values).astype(dtype)


def _one(rng, *choices):
    return choices[rng.integers(len(choices))]


def _weights(rng, shape):
    weights = rng.normal(size=shape) * _one(rng, 1, rng.random(shape) < 0.7) / np.prod(shape) ** 0.5
    return weights + 1j * rng.normal(size=shape) / 4 if rng.random() < 0.15 else weights


def _window(rng, name, sizes, is_line):
    if name.startswith("gaussian"):
        drawn = {"sigma": rng.uniform(0.6, 2.5, len(sizes)), "order": rng.choice([0, 0, 1, 2], len(sizes))}
        drawn |= _one(rng, {}, {"radius": np.array(sizes) - 1})
        return {key: each.item() if is_line else each.tolist() for key, each in drawn.items()} | {
            "truncate": _one(rng, 4.0, 2.5)
        }
    origins = [int(rng.integers(size)) - size // 2 for size in sizes]
    options = {"origin": origins[0] if is_line else origins}
    if name.startswith("co"):
        return options | {"weights": _weights(rng, sizes)}
    mask = rng.random(sizes) < 0.7
    mask.flat[rng.integers(mask.size)] = True
    if is_line or name == "uniform_filter" or rng.random() < 0.5:
        options["size"], taps = sizes[0] if is_line else sizes, mask.size
    else:
        options["footprint"], taps = mask, int(mask.sum())
    function = {"function": contrast, "extra_arguments": (0.5,), "extra_keywords": {"offset": 3}}
    return options | {
        "rank_filter": {"rank": int(rng.integers(-taps, taps))},
        "percentile_filter": {"percentile": rng.uniform(-100, 100)},
        "generic_filter": _one(rng, function, {"function": _one(rng, np.mean, np.median, np.std, np.ptp)}),
    }.get(name, {})


def draw(rng, name, dtypes=REAL, longest=12, most_axes=3):
    shape = tuple(rng.integers(1, longest + 1, rng.integers(1, most_axes + 1)).tolist())
    is_line, is_complex = name.endswith("1d"), name in LINEAR and rng.random() < 0.15
    image = random_image(rng, shape, _one(rng, *(("complex64", "complex128") if is_complex else dtypes)))
    axes = rng.permutation(len(shape))[: 1 if is_line else rng.integers(1, 4)] - _one(rng, 0, len(shape))
    sizes = rng.integers(1, 6 if len(axes) > 1 else 12, len(axes)).tolist()
    if rng.random() < 0.7:
        axes = np.sort(axes)
    else:  # SciPy pairs sizes and origins in different orders, so each origin must suit every size
        sizes = sizes[:1] * len(axes)
    options = _window(rng, name, sizes, is_line) | ({"axis": axes[0]} if is_line else {"axes": axes.tolist()})
    is_separable = name in ("gaussian_filter", "uniform_filter") or (
        name[:3] in "minmax" and "size" in options
    )
    modes = rng.choice(MODES, len(axes)).tolist()
    options["mode"] = modes if is_separable and not is_line else modes[0]
    options["cval"] = _one(rng, 0, 1, -7.3, 300.0) + (2j if is_complex else 0)
    case = Case(name, image, options)
    outputs = ("complex64", "complex128") if case.is_complex else dtypes
    return case._replace(output=_one(rng, None, None, _one(rng, *outputs)))
