"""The demo's second part: each job that people cut windows for, checked against another way, and timed."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numcol.cli import stopwatch
from numcol.filters import map_windows, reduce_windows
from numcol.patches import map_patches
from numcol.separable import conv_separable

_SIDE = 256
_SAME: dict[str, Any] = {"padding": "same", "pad_mode": "reflect", "layout": "HWC"}
_MOST_ERROR = 1e-3  # of the largest value


class Job(NamedTuple):
    label: str
    ours: Callable[[], Any]
    peer: str
    theirs: Callable[[], Any]


def _windows(image: np.ndarray, size: int) -> np.ndarray:
    padded = np.pad(image, [(size // 2, size // 2)] * 2 + [(0, 0)], "reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(0, 1))


def _contrast(w: Any) -> Any:
    return (w[2, 2] - w.mean()) / (w.std() + 0.1)


def _filters(image: np.ndarray) -> list[Job]:
    def contrast() -> np.ndarray:
        windows = _windows(image, 5)
        return (image - windows.mean((3, 4))) / (windows.std((3, 4)) + 0.1)

    taps = np.exp(-(np.linspace(-3, 3, 13, dtype=np.float32) ** 2) / 2)
    return [
        Job("your own function", lambda: map_windows(_contrast, image, 5, **_SAME), "NumPy", contrast),
        Job(
            "5x5 median",
            lambda: reduce_windows(image, 5, "median", **_SAME),
            "NumPy",
            lambda: np.median(_windows(image, 5), (3, 4)),
        ),
        Job(
            "13x13 Gaussian",
            lambda: conv_separable(image, (taps, taps), **_SAME),
            "NumPy",
            lambda: _windows(image, 13) @ taps @ taps,
        ),
    ]


def _networks(image: np.ndarray) -> list[Job]:
    import torch
    from torch import nn

    def layer(channels: int, filters: int, size: int, groups: int = 1) -> list[Any]:
        convolution = nn.Conv2d(channels, filters, size, padding=size // 2, groups=groups)
        return [convolution, nn.BatchNorm2d(filters), nn.ReLU6()]

    torch.manual_seed(0)
    blocks = [each for _ in range(2) for each in (*layer(32, 32, 3, groups=32), *layer(32, 32, 1))]
    model = nn.Sequential(*layer(3, 32, 3), *blocks, nn.Conv2d(32, 4, 1)).eval().requires_grad_(False)
    model.to(memory_format=torch.channels_last)
    fast = torch.compile(model, backend="numcol", dynamic=False)
    batch = torch.from_numpy(image).permute(2, 0, 1)[None]

    def in_tiles(forward: Any) -> Any:
        return map_patches(forward, batch, 128, layout="NCHW", halo=3, batch_size=4, padding="shift")

    return [
        Job("a network, compiled", lambda: fast(batch), "eager", lambda: model(batch)),
        Job("the same, in tiles", lambda: in_tiles(fast), "eager", lambda: in_tiles(model)),
    ]


def _show(job: Job) -> bool:
    ours, theirs = np.asarray(job.ours()), np.asarray(job.theirs())
    is_right = bool(np.abs(ours - theirs).max() <= _MOST_ERROR * max(np.abs(theirs).max(), 1))
    seconds, other = stopwatch.least_seconds(job.ours), stopwatch.least_seconds(job.theirs)
    verdict = f"{other / seconds:6.1f} times the speed of" if is_right else "MISMATCH with"
    print(f"  {job.label:22}{seconds * 1e3:8.3f} ms {verdict} {job.peer}", flush=True)
    return is_right


def run(photo: np.ndarray) -> bool:
    """On the middle of the photograph, which is repeated if it is small, as three channels from 0 to 1."""
    places = [(np.arange(_SIDE) + max(size - _SIDE, 0) // 2) % size for size in photo.shape[:2]]
    image = np.nan_to_num(photo[np.ix_(*places, np.arange(3) % photo.shape[2])].astype(np.float32))
    image /= np.abs(image).max() or 1
    print(
        f"\nOther jobs, on the CPU, on {_SIDE}x{_SIDE}x3 of it in float32. First calls compile, for seconds."
    )
    verdicts = [*map(_show, _filters(image))]
    if importlib.util.find_spec("torch"):
        verdicts += map(_show, _networks(image))
    else:
        print('  With PyTorch installed, it also shows torch.compile(model, backend="numcol").')
    return all(verdicts)
