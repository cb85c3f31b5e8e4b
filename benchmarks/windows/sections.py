"""The cases of each section, on each device."""

import argparse
import importlib
import itertools

from benchmarks.contest import Job
from benchmarks.report import say
from benchmarks.windows import pooling
from benchmarks.windows.mapped import Mapped
from benchmarks.windows.reductions import MODULES, Moving, Reduction

NAMES = "map", "taps", "boxes", "disks", "volumes", "series", "medians", "pooling", "memory"
DTYPES = "float32", "uint8", "uint16", "float64", "float16"
_PIXELS = DTYPES[:3]
_SIDES = {"cpu": (1 << 22, 2048, 128), "cuda": (1 << 26, 8192, 400)}  # by rank
_LEAST_SIDES = 2000, 104, 16
_MAPPED = (
    ("range", "float32", (3, 7, 15)),
    ("range", "uint8", (3, 7)),
    ("sigma", "float32", (3, 7, 15)),
    ("bilateral", "float32", (5, 9)),
    ("pattern", "uint8", (3,)),
    ("pattern", "uint16", (3,)),
    ("slope", "float32", (3,)),
    ("life", "uint8", (3,)),
)


def _sections(device: str, shrink: int) -> dict[str, list[Job]]:
    series, photo, volume = (
        (max(round(side / shrink ** (1 / rank)), least),) * rank
        for rank, side, least in zip((1, 2, 3), _SIDES[device], _LEAST_SIDES, strict=True)
    )
    on_cpu = device == "cpu"

    def reductions(
        names: str,
        shape: tuple[int, ...],
        *widths: int,
        disk: bool = False,
        dtypes: tuple[str, ...] = _PIXELS,
    ) -> list[Job]:
        found: list[Job] = []
        for name, dtype, width in itertools.product(names.split(), dtypes, widths):
            in_opencv = len(shape) == 2 and (name != "median" or dtype == "uint8" or width <= 5)
            peer = "CuPy" if not on_cpu else "OpenCV" if in_opencv else "SciPy"
            found.append(Reduction(name, dtype, shape, width, peer, disk))
        return found

    growing = [(photo, width) for width in (3, 5, 7, 9, 15, 21, 31)] + [(volume, 5)]
    moving = itertools.product(
        ("min", "max", "sum", "mean", "var", "median"), ("float32", "float64"), (3, 15, 101)
    )
    return {
        "map": [Mapped(name, dtype, photo, width) for name, dtype, widths in _MAPPED for width in widths],
        "taps": [
            Mapped(name, "float32", *each, raced=False) for name in ("range", "sigma") for each in growing
        ],
        "boxes": reductions("min max sum mean var", photo, 3, 5, 9, 15, 31, 101),
        "disks": reductions("max mean", photo, 7, 31, disk=True),
        "volumes": reductions("max mean var", volume, 3, 7, 15),
        "series": [Moving(name, dtype, series, width) for name, dtype, width in moving] * on_cpu,
        # CuPy sorts each window in a thread's local memory, which 101x101 would fill with gigabytes.
        "medians": reductions("median", photo, 3, 5, 7, 9, 15, 31, *[101] * on_cpu)
        + reductions("median", volume, 3, 5),
        "pooling": [*pooling.jobs(device, shrink)],
        "memory": [
            *reductions("max var", photo, 3, 31, 101, dtypes=_PIXELS[:1]),
            *reductions("median", photo, 3, 15, 31, dtypes=_PIXELS[:2]),
            *reductions("max", photo, 31, disk=True, dtypes=_PIXELS[:1]),
            *reductions("var", volume, 3, 15, dtypes=_PIXELS[:1]),
            *(Mapped("sigma", "float32", photo, width, raced=False) for width in (3, 31)),
        ],
    }


def _is_installed(peer: str) -> bool:
    try:
        importlib.import_module(MODULES.get(peer, "torch"))
    except ImportError as error:
        say(f"LEFT OUT, the cases whose peer is {peer}: {error}")
        return False
    return True


def select(device: str, options: argparse.Namespace) -> dict[str, list[Job]]:
    def is_wanted(job: Job) -> bool:
        named = any(word in job.label for word in options.cases)
        return named and job.dtype in options.dtypes and job.width in (options.windows or [job.width])

    sections = _sections(device, options.shrink)
    chosen = {name: list(filter(is_wanted, sections[name])) for name in NAMES if name in options.sections}
    peers = set(filter(_is_installed, sorted({job.peer for jobs in chosen.values() for job in jobs})))
    chosen = {name: [job for job in jobs if job.peer in peers] for name, jobs in chosen.items()}
    return {name: jobs for name, jobs in chosen.items() if jobs}
