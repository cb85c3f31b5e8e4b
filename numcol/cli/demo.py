"""Cuts a photograph into overlapping patches and puts it back, on every backend that works."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.cli import stopwatch
from numcol.columns import col2im, im2col
from numcol.core.errors import BackendError
from numcol.runtime import selector as backend

_PATCH = 8
_STRIDE = 4
_SIMULATED_SIDE = 16  # the simulator moves a few thousand elements a second
# Pillow's modes whose values are indices or bits, with the mode that holds what they show.
_INDIRECT_MODES = {"1": "L", "P": "RGB", "PA": "RGBA"}


class DemoError(Exception):
    """The demo cannot start, for a reason that fits on one line."""


def _missing(package: str) -> DemoError:
    return DemoError(f'the demo needs {package}: install numcol\'s extra, as in pip install ".[demo]"')


def _default_photograph() -> np.ndarray:
    try:
        from skimage.data import astronaut  # its file ships inside the package
    except ImportError:
        raise _missing("scikit-image") from None
    return np.asarray(astronaut())


def _read(path: str) -> np.ndarray:
    try:
        from PIL import Image
    except ImportError:
        raise _missing("Pillow") from None
    try:
        with Image.open(path) as picture:
            mode = _INDIRECT_MODES.get(picture.mode)
            return np.asarray(picture.convert(mode) if mode else picture)
    except Image.UnidentifiedImageError:
        raise DemoError(f"cannot read {path}: it is not an image in a format that Pillow knows") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DemoError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _numpy_patches(image: np.ndarray) -> np.ndarray:
    after = [_PATCH - size if size < _PATCH else (_PATCH - size) % _STRIDE for size in image.shape[:2]]
    padded = np.pad(image, [(0, after[0]), (0, after[1]), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_PATCH, _PATCH), axis=(0, 1))
    return np.moveaxis(windows[::_STRIDE, ::_STRIDE], 2, -1)


def _timed(call: Callable[[], np.ndarray], repeat: bool) -> tuple[np.ndarray, float]:
    """The result, and the least time that a call took."""
    result, seconds = stopwatch.timed(call)
    return result, stopwatch.least_seconds(call) if repeat else seconds


def _rate(moved_bytes: int, seconds: float) -> str:
    rate = moved_bytes / seconds
    scale, unit = (1e9, "GB/s") if rate >= 1e9 else (1e6, "MB/s") if rate >= 1e6 else (1e3, "kB/s")
    return f"{seconds * 1e3:9.3f} ms {rate / scale:6.1f} {unit}"


def _round_trip(image: np.ndarray, name: str) -> bool:
    chosen = backend.load(name)
    simulated = backend.is_simulated(name)
    print(f"\n{name}: {chosen.describe()}", flush=True)
    if simulated:
        top, left = (max(0, size - _SIMULATED_SIDE) // 2 for size in image.shape[:2])
        image = image[top : top + _SIMULATED_SIDE, left : left + _SIMULATED_SIDE]
        print(f"  It runs the GPU's kernels in Python, so it gets a {image.shape[0]}x{image.shape[1]} crop.")
    elif not chosen.on_host:
        print("  The times include the transfers to and from the GPU.")

    options: dict[str, Any] = {"stride": _STRIDE, "padding": "cover", "layout": "HWC", "order": "*L *K C"}
    patches, cutting = _timed(lambda: im2col(image, _PATCH, backend=name, **options), not simulated)
    back, joining = _timed(
        lambda: col2im(
            patches, image.shape, _PATCH, reduce="mean", dtype=patches.dtype, backend=name, **options
        ),
        not simulated,
    )
    cut = np.array_equal(patches, _numpy_patches(image), equal_nan=True)
    joined = np.array_equal(back, image, equal_nan=True)
    moved, count = image.nbytes + patches.nbytes, patches.shape[0] * patches.shape[1]
    verdict = f"{count:,} {'patch' if count == 1 else 'patches'}, equal to NumPy's"
    print(f"  im2col {_rate(moved, cutting)}  {verdict if cut else 'MISMATCH with NumPy'}")
    verdict = "the image is back exactly"
    print(f"  col2im {_rate(moved, joining)}  {verdict if joined else 'MISMATCH with the image'}", flush=True)
    return cut and joined


def run(path: str | None) -> bool:
    """Whether every backend that works got it right. Raises DemoError if there is nothing to try."""
    image = np.atleast_3d(_default_photograph() if path is None else _read(path))
    names = backend.available_backends()
    if not names:
        raise DemoError("no backend works here: `python -m numcol info` says why")
    print(f"{path or 'The astronaut of scikit-image'}: {'x'.join(map(str, image.shape))}, {image.dtype.name}")
    print(f"It is cut into {_PATCH}x{_PATCH} patches at stride {_STRIDE}, and put back by their mean.")
    print("Throughput counts the bytes of the image and of the patches, after a warm-up.")
    correct = True
    for name in names:
        try:
            correct &= _round_trip(image, name)
        except BackendError as error:
            print(f"  FAILED: {error}")
            correct = False
    if absent := [name for name in backend.NAMES if name not in names]:
        print(f"\nNot available here: {', '.join(absent)}. `python -m numcol info` says why.")
    return correct
