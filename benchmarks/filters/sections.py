"""The cases of each section, on each device."""

import argparse
import itertools

from benchmarks.cases import Shape
from benchmarks.contest import Job
from benchmarks.filters.dense import Dense
from benchmarks.filters.gaussians import Gaussian, width_of
from benchmarks.filters.ndimage import FUNCTIONS, Function

NAMES = "gaussians", "volumes", "dense", "series", "ndimage", "tiny", "memory"
DTYPES = "float32", "uint8", "float64"
_PIXELS = DTYPES[:2]
_SIDES = {"cpu": (1 << 22, 2048, 128), "cuda": (1 << 24, 4096, 256)}  # by rank
_LEAST_SIDES = 1 << 15, 256, 96
_SIGMAS = 1, 2, 3, 5, 10, 20


def _gaussians(shape: Shape, *sigmas: int, channels: int = 0, dtypes: tuple[str, ...] = _PIXELS) -> list[Job]:
    cases = itertools.product(dtypes, sigmas)
    return [Gaussian("gaussian", dtype, shape, width_of(sigma), channels) for dtype, sigma in cases]


def _dense(shape: Shape, *widths: int, channels: int = 0, dtype: str = "float32") -> list[Job]:
    return [Dense("dense", dtype, shape, width, channels) for width in widths]


def _functions(*cases: tuple[str, Shape, int], names: tuple[str, ...] = FUNCTIONS) -> list[Job]:
    return [Function(name, *case) for name in names for case in cases]


def _sections(device: str, shrink: int) -> dict[str, list[Job]]:
    series, photo, volume = (
        (max(round(side / shrink ** (1 / rank)), least),) * rank
        for rank, side, least in zip((1, 2, 3), _SIDES[device], _LEAST_SIDES, strict=True)
    )
    on_cpu, small = device == "cpu", (min(512, photo[0]),) * 2
    grey = photo if on_cpu else (2 * photo[0],) * 2  # so that a copy of its bytes outgrows the GPU's cache
    each_size = [(dtype, *case) for dtype in _PIXELS for case in ((small, 3), (small, 9), (photo, 5))]
    return {
        "gaussians": _gaussians(grey, *_SIGMAS) + _gaussians(photo, *_SIGMAS, channels=3),
        "volumes": _gaussians(volume, 1, 2, 5, 10, *[20] * (volume[0] > width_of(20) or on_cpu)),
        "dense": [
            *_dense(photo, 3, 5, 7, 9, 11, 15, 21, 31, 63, 127, 255),
            *_dense(photo, 3, 7, 15, 63, dtype="uint8"),
            *_dense(photo, 3, 15, 63, channels=3),
            *_dense(photo, 3, 7, 31, channels=3, dtype="uint8"),
            *_dense(volume, 3, 7, 15),
        ],
        "series": [
            *_dense(series, 16, 32, 64, 128, 256, 1001, 4001, 16001),
            *_dense(series, 16, 256, dtype="uint8"),
            *_gaussians(series, 1, 20, dtypes=("float32",)),
        ],
        # CuPy's generic_filter takes no Python function.
        "ndimage": _functions(*each_size, ("float64", small, 5))
        if on_cpu
        else _functions(("float32", photo, 5), names=FUNCTIONS[:-1]),
        "tiny": _functions(*((dtype, (16, 16), 3) for dtype in DTYPES)) * on_cpu,
        "memory": [
            *_gaussians(grey, 1, 20, dtypes=("float32",)),
            *_gaussians(photo, 5, channels=3, dtypes=("uint8",)),
            *_gaussians(volume, 2, 10, dtypes=("float32",)),
            *_dense(photo, 3, 31, 255),
            *_dense(series, 16001),
            *_dense(volume, 15),
        ],
    }


def select(device: str, options: argparse.Namespace) -> dict[str, list[Job]]:
    def is_wanted(job: Job) -> bool:
        size = job.sigma if isinstance(job, Gaussian) else job.width
        named = any(word in job.label for word in options.cases)
        return named and job.dtype in options.dtypes and size in (options.sizes or [size])

    sections = _sections(device, options.shrink)
    chosen = {name: list(filter(is_wanted, sections[name])) for name in NAMES if name in options.sections}
    return {name: jobs for name, jobs in chosen.items() if jobs}
