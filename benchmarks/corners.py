"""Times the hardest kinds of im2col and col2im beside the floor, after checking every result.

means       col2im's mean of photographs, scans and sound, into their own integers
narrow      the cases of `benchmarks.columns` in uint8 and float16
orders      three of those cases in float32, with the columns in other orders
reductions  the same three, with the other reductions
runs        windows in which only a few adjacent bytes move together

Every call writes into an existing array of the same dtype. The floor and the clocks are those of
`benchmarks.columns`.

The exit status is 1 if a result was wrong or a call failed.
"""

import argparse
import sys
from dataclasses import replace

from benchmarks import cases, command, geometries, variants
from benchmarks.cases import OPERATIONS, Case
from benchmarks.devices import Device
from benchmarks.geometries import Geometry
from benchmarks.report import Report

_KINDS = ("means", "narrow", "orders", "reductions", "runs")
_GPU_BATCHES = 16  # times the CPU's, so that no case fits in a GPU's cache

_MEANS = [
    Geometry(Case("photo", 1, 3, (480, 640), 8, 4, channels_last=True, order="(N L) *K C"), "uint8"),
    Geometry(Case("photo", 1, 3, (1080, 1920), 8, 4, channels_last=True, order="(N L) *K C"), "uint8"),
    Geometry(Case("photo", 1, 3, (1080, 1920), 3, padding=1, channels_last=True), "uint8"),
    Geometry(Case("photo", 1, 3, (720, 1280), 7, 3, channels_last=True), "uint8"),
    Geometry(Case("photo", 2, 4, (768, 1024), 16, 8, channels_last=True), "uint8"),
    Geometry(Case("photo", 8, 3, (512, 512), 4, 2, 1), "uint8"),
    Geometry(Case("grey", 1, 1, (1024, 1024), 5), "uint8"),
    Geometry(Case("grey", 1, 1, (1024, 1024), 5, channels_last=True), "uint8"),
    Geometry(Case("grey", 1, 1, (2048, 2048), 8, 4, channels_last=True), "uint8"),
    Geometry(Case("scan", 1, 1, (64, 128, 128), 3, padding=1), "int16"),
    Geometry(Case("scan", 1, 1, (64, 128, 128), 3, padding=1, channels_last=True), "int16"),
    Geometry(Case("scan", 1, 1, (96, 160, 160), 16, 8, channels_last=True), "int16"),
    Geometry(Case("scan", 4, 1, (512, 512), 6, 2), "int16"),
    Geometry(Case("sound", 8, 1, (480_000,), 512, 128), "int16"),
    Geometry(Case("sound", 8, 1, (480_000,), 512, 128, channels_last=True), "int16"),
    Geometry(Case("sound", 4, 2, (441_000,), 400, 160, channels_last=True), "int16"),
]
_RUNS = [
    Geometry(Case("grey", 4, 1, (720, 1280), 3, padding=1, channels_last=True), "uint8"),
    Geometry(Case("grey", 16, 1, (720, 1280), 2, 2, channels_last=True), "uint8"),
    Geometry(Case("photo", 2, 3, (720, 1280), 3, 2, 1, channels_last=True), "uint8"),
    Geometry(Case("photo", 1, 3, (720, 1280), 3, 1, 2, 2, channels_last=True), "uint8"),
    Geometry(Case("digits", 2048, 1, (28, 28), 5, padding=2), "uint8"),
    Geometry(Case("scan", 1, 1, (64, 128, 128), 3, padding=1, channels_last=True), "uint8"),
    Geometry(Case("sound", 4, 2, (441_000,), 5, 2, channels_last=True), "int16"),
    Geometry(Case("tiles", 512, 8, (16, 16), 3, 2, 1), "float16"),
]


def select(device: str, kind: str, operation: str, shrink: int = 1) -> list[Geometry]:
    if kind in ("means", "runs"):
        own = _RUNS if kind == "runs" else _MEANS if operation == "col2im" else []
        times, reduce = _GPU_BATCHES if device == "cuda" else 1, "mean" if kind == "means" else "sum"
        return [
            Geometry(replace(case, batch=case.batch * times, reduce=reduce).shrunk(shrink), dtype)
            for case, dtype in own
        ]
    names = cases.NAMES if kind == "narrow" else variants.CASES
    usual = cases.select(device, list(names), ["first", "last"], shrink)
    if kind == "narrow":
        return [Geometry(case, dtype) for dtype in ("uint8", "float16") for case in usual]
    if kind == "orders":
        return [
            Geometry(replace(case, order=order), "float32") for case in usual for order in variants.ORDERS
        ]
    others = variants.REDUCTIONS.values() if operation == "col2im" else []
    return [Geometry(replace(case, **options), "float32") for case in usual for options in others]


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    for operation in options.operations:
        everything: dict[Geometry, float] = {}
        for kind in options.kinds:
            if chosen := select(device.name, kind, operation, options.shrink):
                ratios = geometries.over_the_floor(device, chosen, [operation], report)[operation]
                geometries.summarise(f"{device.name} {operation} {kind}", ratios, report)
                everything |= ratios
        geometries.summarise(f"{device.name} {operation} all", everything, report)


if __name__ == "__main__":
    flags = command.parser("benchmarks.corners", __doc__, {"--kinds": _KINDS, "--operations": OPERATIONS})
    sys.exit(command.run(flags, _measure))
