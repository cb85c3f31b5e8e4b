"""Convolutions that reach each of the GPU's kernels and features, and how to tell which were reached."""

import dataclasses

import ml_dtypes  # noqa: F401 (for the names of its dtypes)
import numpy as np
import pytest

import numcol
from numcol.cuda import simulator
from numcol.cuda.conv import records
from numcol.cuda.conv.igemm import tiles
from numcol.cuda.runtime.launch import limits_of
from numcol.cuda.twins.gpus import GPUS
from numcol.runtime import dispatch
from tests.support.conv_problems import Problem

BLACKWELL, HOPPER, ADA, AMPERE, TURING = (12, 0), (9, 0), (8, 9), (8, 0), (7, 5)


_CHEAPEST = tiles.cheapest
_FLAGS = "compensated", "cropped", "outer_columns", "spaced"
_EXCHANGES = {
    "": "none", records.ALONG_COLUMNS: "columns", records.ALONG_ROWS: "rows", records.BY_PAIRS: "pairs",
    records.BY_ROWS: "elements",
}  # fmt: skip


def _small(capability):
    """With two multiprocessors, a small problem counts as a large one."""
    return GPUS["{}.{}".format(*capability)]._replace(multiprocessors=2)


def small_gpu(capability):
    return limits_of(_small(capability))


def simulate_small_gpu(capability, monkeypatch):
    """Few blocks are resident, so that one which stays takes several tiles."""
    backend = simulator.SimulatedGpu(_small(capability)._replace(resident_threads=1))
    monkeypatch.setattr(simulator, "chosen", lambda: backend)


def _gemm_features(gemm, image, weights, storing):
    found = {gemm.op_class, gemm.factors[0].name, f"box={gemm.widths[0]}", f"columns={gemm.tile.columns}"}
    found |= {f"filled={gemm.filled}", f"taps={gemm.taps}", f"exchange={_EXCHANGES[storing.exchange]}"}
    found |= {f"rows={gemm.tile.rows}", f"fetches={gemm.fetches}"}
    found |= {flag for flag in ("tf32x3", "interleaved", "stores_in_bulk", "skips") if getattr(gemm, flag)}
    for name, feed, transposed in zip(("image", "weights"), (image, weights), gemm.transposed, strict=True):
        found.add(f"{name}={getattr(feed, 'mode', 'threads')}{'.T' * transposed}")
    return found | ({f"gathers={image.gathers}"} if hasattr(image, "gathers") else set())


def features(launches):
    found = set()
    for launch in launches:
        name, constants = launch.variant.name, launch.variant.constants
        found |= {name, *["resident"] * (launch.multiple > 1)}
        found |= {flag for flag in _FLAGS for each in constants if getattr(each, flag, False)}
        if name in ("tma", "multistage"):
            found |= _gemm_features(*constants)
        if name == "packing":
            found.add("loads={1}x{2}/{0}".format(*constants[1]))
    return found


def steer(patch, wanted):
    """The planner takes its cheapest choice with these features, if there is one."""

    def missing(choice, candidate):
        schedule = candidate and candidate.schedule(choice)
        return len(set(wanted.split()) - features([*schedule.launches, *schedule.packing])) if schedule else 0

    def cheapest(found, limits):
        ranked = sorted(found, key=lambda each: each[0].cycles)
        whole = next((each for each in ranked if not missing(*each)), None)
        return whole or _CHEAPEST(ranked, limits)

    patch.setattr(tiles, "cheapest", cheapest)
    dispatch.forget_plans()


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    operation: str
    problem: Problem
    has: str  # some of its features, on Hopper unless it names another GPU
    dtype: str = "float16"
    options: dict = dataclasses.field(default_factory=dict)

    def launches(self, capability):
        """As planned for such a GPU."""
        found, (first, second) = [], self.problem.factor_shapes(self.operation)
        with pytest.MonkeyPatch.context() as patch:
            simulate_small_gpu(capability, patch)
            steer(patch, self.has)
            patch.setattr(
                simulator.SimulatedGpu, "execute", lambda self, launch, addresses: found.append(launch)
            )
            getattr(numcol, self.operation)(
                np.zeros(first, self.dtype),
                np.zeros(second, self.options.get("second_dtype", self.dtype)),
                compute_dtype=self.options.get("compute_dtype"),
                backend="simulator",
                **self.problem.keywords(self.operation),
            )
        return found

    def shrunk(self, capability):
        """With fewer pixels, as long as it keeps its kernels, and each keeps a few tiles."""

        def kernels(case):
            return {(launch.variant, min(launch.tiles, 3)) for launch in case.launches(capability)}

        case, wanted = self, kernels(self)
        for axis, taps in enumerate((1, *self.problem.kernel)):
            while True:
                counts = [case.problem.batch, *case.problem.size]
                counts[axis] = counts[axis] * 2 // 3
                problem = dataclasses.replace(case.problem, batch=counts[0], size=tuple(counts[1:]))
                smaller = dataclasses.replace(case, problem=problem)
                if counts[axis] < 2 * taps or kernels(smaller) != wanted:
                    break
                case = smaller
        return case


def layer(channels, filters, size=(9, 11), layout="NHWC", kernel=3, batch=3, padding=1, **options):
    return Problem(layout, size, (kernel,) * len(size), channels, filters, batch, padding=padding, **options)


FORWARD, TRANSPOSE, IMAGE, WEIGHT = "conv", "conv_transpose", "conv_grad_image", "conv_grad_weight"
BIASED, E4M3, WIDE = {"biased": True}, {"compute_dtype": "float8_e4m3fn"}, (13, 15)


def uneven(channels, filters, **options):
    """No two axes are alike, so none can stand in for another."""
    options = {"stride": (3, 2), "dilation": (1, 2), "padding": ((0, 2), (1, 0))} | options
    return Problem("NHWC", (14, 11), (4, 3), channels, filters, 2, **options)


def planes(channels, filters):
    """A pointwise layer that TMA can load with the channels first."""
    return layer(channels, filters, (10, 12), "NCHW", 1, padding=0)


CASES = [
    Case("uneven", FORWARD, uneven(32, 24), "tma"),
    Case("uneven space-to-depth", FORWARD, uneven(3, 24, stride=(4, 2), dilation=1), "tma im2col_gather"),
    Case("uneven phases", TRANSPOSE, uneven(16, 32), "tma"),
    Case("uneven gradient", WEIGHT, uneven(64, 16), "tma"),
    Case("uneven depthwise", FORWARD, uneven(1, 1, groups=8), "direct"),
    Case("wide", FORWARD, layer(64, 256, WIDE), "tma box=128 taps=1", options=BIASED),
    Case("ragged filters", FORWARD, layer(128, 65, stride=2), "tma exchange=none", "bfloat16"),
    Case("narrow boxes", FORWARD, layer(48, 17, dilation=2, flip=True), "tma box=32"),
    Case("row reuse", FORWARD, layer(64, 64, WIDE), "tma taps=3"),
    Case("row reuse in boxes", FORWARD, layer(32, 40, (11, 30), dilation=2), "tma taps=3 box=64"),
    Case("row reuse on the first axis", FORWARD, layer(64, 32, (20, 4, 3), "NDHWC"), "tma taps=3"),
    Case("signal", FORWARD, layer(64, 96, (300,), "NWC", 5, padding=((4, 0),)), "tma"),
    Case("groups", FORWARD, layer(64, 64, groups=3), "tma"),
    Case("merged groups", FORWARD, layer(4, 4, WIDE, groups=32), "tma packing", options=BIASED),
    Case("odd merged groups", FORWARD, layer(2, 3, groups=12), "multistage wgmma"),
    Case("channels first", FORWARD, layer(32, 65, layout="NCHW"), "tma packing", options=BIASED),
    Case("padded channels", FORWARD, layer(17, 65), "tma packing box=64"),
    Case("channels past the end", FORWARD, layer(40, 72, stride=2), "tma box=128 columns=96"),
    Case("row reuse past the end", FORWARD, layer(24, 48, WIDE), "tma box=64 taps=3"),
    Case("one chunk of channels", FORWARD, layer(8, 65), "multistage gathers=0"),
    Case(
        "pointwise",
        FORWARD,
        layer(24, 144, (40, 41), kernel=1, padding=0),
        "tma box=64 columns=160",
        options=BIASED,
    ),
    Case("resident weights", FORWARD, layer(128, 512, (40, 41), kernel=1, padding=0), "tma resident"),
    Case("row reuse by four taps", FORWARD, layer(16, 256, (11, 30), kernel=4), "tma taps=4"),
    Case("stem", FORWARD, layer(3, 64, (91, 92), kernel=7, stride=2, padding=3), "im2col_gather taps=4"),
    Case(
        "short stem",
        FORWARD,
        layer(3, 32, (60, 65), "NCHW", stride=2, flip=True),
        "im2col_gather filled=64",
        options=BIASED,
    ),
    Case("patches", FORWARD, layer(3, 40, (50, 67), kernel=8, stride=8, padding=0), "im2col_gather tma"),
    Case("strided signal", FORWARD, layer(4, 9, (999,), "NWC", 9, stride=4), "im2col_gather tma"),
    Case("unstrided stem", FORWARD, layer(3, 64, (40, 42), kernel=5), "multistage gathers=4"),
    Case("gathered", FORWARD, layer(65, 17, layout="NCHW", kernel=1, padding=0), "multistage gathers=1"),
    Case("reflected", FORWARD, layer(64, 32, pad_mode="reflect"), "multistage wgmma"),
    Case("four axes", FORWARD, layer(16, 16, (4, 3, 5, 4), "NABDEC", 2), "multistage wgmma"),
    Case("long sum", FORWARD, layer(512, 32, (4, 4), batch=1), "tma split_k", options=BIASED),
    Case("float8", FORWARD, layer(64, 128, WIDE), "tma float8_e4m3fn taps=3", options=E4M3),
    Case("e5m2", FORWARD, layer(17, 33), "float8_e5m2", options={"compute_dtype": "float8_e5m2"}),
    Case("fnuz", FORWARD, layer(32, 32), "float16", options={"compute_dtype": "float8_e4m3fnuz"}),
    Case("tf32", FORWARD, layer(32, 64), "tma float32", "float32", {"compute_dtype": "tf32"}),
    Case("float32", FORWARD, layer(32, 128, (20, 21)), "tma tf32x3", "float32", BIASED),
    Case("ragged float32", FORWARD, layer(40, 65, (30, 31), stride=2), "tma tf32x3", "float32"),
    Case(
        "grouped float32",
        TRANSPOSE,
        layer(32, 32, WIDE, groups=2, stride=2, batch=12),
        "tma tf32x3",
        "float32",
    ),
    Case("narrow float32", FORWARD, layer(8, 128, WIDE), "mma tf32x3", "float32", BIASED),
    Case("odd float32", FORWARD, layer(17, 65, batch=1, layout="NCHW"), "tf32x3 packing", "float32"),
    Case("int8", FORWARD, layer(128, 65), "tma int8", "int8", {"result": "int32"}),
    Case("bytes", FORWARD, layer(3, 17), "wgmma uint8", "uint8", {"second_dtype": "int8", "result": "int32"}),
    Case("float64", FORWARD, layer(17, 65), "simt", "float64"),
    Case("complex", IMAGE, layer(17, 9), "simt", "complex128"),
    Case("depthwise", FORWARD, layer(1, 1, (30, 9), groups=20), "direct packing", options=BIASED),
    Case(
        "long filter",
        FORWARD,
        layer(1, 1, (1510,), "NCW", 1500, 1),
        "direct compensated split_k",
        "float32",
        BIASED,
    ),
    Case("small groups", FORWARD, layer(3, 4, layout="NCHW", groups=5, stride=2), "direct", "float32"),
    Case("phases", TRANSPOSE, layer(64, 64, stride=2), "tma", options=BIASED),
    Case("skipped taps", IMAGE, layer(64, 64, stride=2), "skips weights=tiled.T cropped outer_columns"),
    Case("skips by threads", IMAGE, layer(64, 64, stride=2), "skips multistage"),
    Case("narrow phases", IMAGE, layer(96, 32, (8, 10), stride=2), "tma weights=tiled.T columns=96"),
    Case(
        "phases, channels first",
        TRANSPOSE,
        layer(32, 64, (8, 12), "NCHW", stride=2),
        "tma skips",
        options=BIASED,
    ),
    Case(
        "stem's phases",
        IMAGE,
        layer(3, 32, (21, 42), kernel=7, stride=2, padding=3),
        "tma taps=4 outer_columns",
    ),
    Case(
        "patches' phases",
        IMAGE,
        layer(3, 40, (14, 28), kernel=14, stride=14, padding=0),
        "tma exchange=pairs",
    ),
    Case(
        "vocoder",
        TRANSPOSE,
        layer(16, 32, (160,), "NCW", 16, padding=4, stride=8),
        "tma outer_columns",
        options=BIASED,
    ),
    Case(
        "depthwise phases",
        TRANSPOSE,
        layer(1, 1, WIDE, kernel=5, groups=12, stride=2),
        "direct spaced",
        options=BIASED,
    ),
    Case("weights in place", IMAGE, layer(40, 64, dilation=2), "tma weights=tiled.T exchange=columns"),
    Case(
        "flipped in place",
        FORWARD,
        layer(40, 24, flip=True),
        "weights=tiled box=128 exchange=columns",
        options=BIASED,
    ),
    Case(
        "many shared taps", FORWARD, layer(32, 32, (90,), "NWC", 11, dilation=3), "taps=11 box=64 interleaved"
    ),
    Case("taps past the kernel", FORWARD, layer(48, 48, (70,), "NWC", 23, groups=2), "tma taps=6"),
    Case("planes", FORWARD, planes(72, 40), "image=tiled.T exchange=rows cropped", options=BIASED),
    Case(
        "planes in bulk",
        FORWARD,
        planes(72, 40),
        "image=tiled.T stores_in_bulk exchange=rows",
        options=BIASED,
    ),
    Case("planes' gradient", IMAGE, planes(72, 24), "image=tiled.T weights=tiled.T filled=64"),
    Case("planes' weights", WEIGHT, planes(72, 40), "image=tiled weights=tiled"),
    Case(
        "rows in bulk",
        FORWARD,
        layer(64, 200, kernel=1, padding=0),
        "stores_in_bulk exchange=columns",
        options=BIASED,
    ),
    Case("odd planes", FORWARD, layer(24, 33, layout="NCHW"), "tma exchange=elements", options=BIASED),
    Case(
        "filters in pairs", FORWARD, layer(24, 58, kernel=1, padding=0), "tma exchange=pairs", options=BIASED
    ),
    Case(
        "transposing copy",
        FORWARD,
        layer(64, 16, (20, 22), "NCHW", 1, padding=0, stride=(1, 1), batch=3),
        "loads=4x1/4",
    ),
    Case("odd copy", FORWARD, layer(64, 16, (19, 21), "NCHW", 1, padding=0, batch=3), "loads=1x1/4"),
    Case("ragged copy", FORWARD, layer(62, 16, (19, 21), kernel=2, batch=3), "loads=1x2/4"),
    Case("one channel", FORWARD, layer(1, 32, WIDE), "direct", options=BIASED),
    Case("gaps", IMAGE, layer(32, 64, kernel=1, stride=3, padding=0), "tma split_k"),
    Case("gradient", WEIGHT, layer(64, 128, WIDE), "tma"),
    Case("gradient by rows", WEIGHT, layer(64, 64, WIDE), "taps=3 weights=windows.T"),
    Case("narrow gradient", WEIGHT, layer(32, 3, (60,), "NWC", 11, dilation=2), "tma taps=6 box=64"),
    Case("gradient in planes", WEIGHT, layer(40, 24, (6, 24), "NCHW"), "taps=3 weights=tiled"),
    Case("gradient in bulk", WEIGHT, layer(64, 72, (4, 5)), "stores_in_bulk"),
    Case("taps last", WEIGHT, layer(128, 232, (4, 4), "NCHW", batch=2), "tma taps_last"),
    Case(
        "patches' weights",
        WEIGHT,
        layer(3, 40, (28, 42), kernel=14, stride=14, padding=0),
        "tma im2col_gather",
    ),
    Case("split gradient", WEIGHT, layer(64, 64, (40, 50), kernel=1, padding=0), "tma split_k"),
    Case("merged gradient", WEIGHT, layer(8, 8, groups=16, stride=2), "tma split_k", "bfloat16"),
    Case("odd gradient", WEIGHT, layer(17, 65, layout="NCHW"), "multistage wgmma packing"),
    Case(
        "stem gradient", WEIGHT, layer(3, 64, (40, 44), kernel=7, stride=2, padding=3), "multistage gathers=4"
    ),
    Case("float32 gradient", WEIGHT, layer(32, 40, pad_mode="wrap"), "mma tf32x3", "float32"),
    Case("depthwise gradient", WEIGHT, layer(1, 1, WIDE, groups=20), "direct split_k"),
]
BY_NAME = {case.name: case for case in CASES}
