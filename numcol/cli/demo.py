"""Cuts a photograph into overlapping patches and puts it back, on every backend that works. Then it filters
the photograph, and runs a network on it."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from numcol.cli import CommandError, demo_jobs, info, stopwatch
from numcol.columns import col2im, im2col
from numcol.core.errors import BackendError
from numcol.runtime import selector

_PATCH = 8
_STRIDE = 4
_SIMULATED_SIDE = 16  # the simulator moves a few thousand elements a second
# Pillow's palette and 1-bit modes, and the modes that they are converted to for their colours.
_INDIRECT_MODES = {"1": "L", "P": "RGB", "PA": "RGBA"}


def _imported(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        advice = 'install numcol\'s extra, as in pip install ".[demo]"'
        raise CommandError(f"the demo needs {package}: {advice}") from None


def _read(path: str | None) -> np.ndarray:
    if path is None:
        return np.asarray(_imported("skimage.data", "scikit-image").astronaut())  # it needs no download
    pillow = _imported("PIL.Image", "Pillow")
    try:
        with pillow.open(path) as picture:
            mode = _INDIRECT_MODES.get(picture.mode)
            return np.asarray(picture.convert(mode) if mode else picture)
    except pillow.UnidentifiedImageError:
        raise CommandError(f"cannot read {path}: it is not an image in a format that Pillow knows") from None
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise CommandError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _numpy_patches(image: np.ndarray) -> np.ndarray:
    """The reference: zeros after each axis until the patches cover it, then a strided view."""
    after = [_PATCH - size if size < _PATCH else (_PATCH - size) % _STRIDE for size in image.shape[:2]]
    padded = np.pad(image, [(0, after[0]), (0, after[1]), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (_PATCH, _PATCH), axis=(0, 1))
    return np.moveaxis(windows[::_STRIDE, ::_STRIDE], 2, -1)


def _timed(call: Callable[[], np.ndarray], repeat: bool) -> tuple[np.ndarray, float]:
    """The result, and the seconds of that call or, with `repeat`, of the fastest of further ones."""
    result, seconds = stopwatch.timed(call)
    return result, stopwatch.least_seconds(call) if repeat else seconds


def _round_trip(image: np.ndarray, name: str) -> bool:
    chosen = selector.load(name)
    simulated = selector.is_simulated(name)
    print(f"\n{name}: {chosen.describe()}", flush=True)
    if simulated:
        top, left = (max(0, size - _SIMULATED_SIDE) // 2 for size in image.shape[:2])
        image = image[top : top + _SIMULATED_SIDE, left : left + _SIMULATED_SIDE]
        print(f"  It runs the GPU's kernels in Python, so it gets a {image.shape[0]}x{image.shape[1]} crop.")
    elif not chosen.on_host:
        print("  The times include the transfers to and from the GPU.")

    options: dict[str, Any] = {"stride": _STRIDE, "padding": "cover", "layout": "HWC", "order": "*L *K C"}
    patches, cutting = _timed(lambda: im2col(image, _PATCH, backend=name, **options), not simulated)
    options |= {"reduce": "mean", "dtype": patches.dtype, "backend": name}
    back, joining = _timed(lambda: col2im(patches, image.shape, _PATCH, **options), not simulated)
    cut = np.array_equal(patches, _numpy_patches(image), equal_nan=True)
    joined = np.array_equal(back, image, equal_nan=True)
    moved, count = image.nbytes + patches.nbytes, patches.shape[0] * patches.shape[1]
    verdict = f"{count:,} {'patch' if count == 1 else 'patches'}, equal to NumPy's"
    print(f"  im2col{stopwatch.speed(moved, cutting)}{verdict if cut else 'MISMATCH with NumPy'}")
    verdict = "the image is back exactly" if joined else "MISMATCH with the image"
    print(f"  col2im{stopwatch.speed(moved, joining)}{verdict}", flush=True)
    return cut and joined


def run(path: str | None) -> bool:
    """Whether every backend that works got it right. Raises CommandError if there is nothing to try."""
    image, names = np.atleast_3d(_read(path)), info.working_backends()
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
    if "cpu" in names:
        with selector.use_backend("cpu"):
            correct &= demo_jobs.run(image)
    info.mention_absent(names, before="\n")
    return correct
