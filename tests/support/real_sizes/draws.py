"""What users bring, drawn at random. A *family* keeps its usage and its window, and so shares its kernels."""

import dataclasses
import math

from tests.support.cases import PAD_MODES, Case, draw_order, draw_pad_mode, pick
from tests.support.conv_problems import Problem
from tests.support.real_sizes.calls import Usage
from tests.support.real_sizes.tensors import STYLES

COMMON = "float16", "bfloat16", "float32"
FLOAT8 = "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
INTEGERS = "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "bool"
DTYPES = *COMMON, "float64", "complex64", "complex128", *FLOAT8, *INTEGERS

_SPATIAL = {1: "W", 2: "HW", 3: "DHW"}
_KERNELS = {
    1: (1, 2, 3, 3, 4, 5, 6, 7, 10, 11, 16, 31, 128),
    2: (1, 1, 1, 2, 3, 3, 3, 3, 3, 4, 5, 6, 7, 7, 8, 10, 12, 14, 16),
    3: (1, 2, 2, 3, 3, 3, 4, 5),
}
_SIZES = {
    1: (128, 256, 1000, 3000, 4096, 16000, 65536),
    2: (7, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256, 512),
    3: (4, 8, 16, 24, 32, 48, 64),
}
_LAYOUTS = {
    1: ("W", "W", "CW", "WC", "NCW"),
    2: ("HW", "HW", "HW", "HWC", "CHW", "NCHW", "NHWC"),
    3: ("DHW", "DHW", "DHWC", "NCDHW"),
}
_FEW = 1, 1, 2, 3, 3, 3, 4, 4, 5, 6, 7
_MANY = 8, 12, 16, 17, 24, 31, 32, 33, 40, 48, 63, 64, 64, 65, 80, 96, 127, 128, 128, 129, 192, 256, 320, 512


def _chance(rng, share):
    return bool(rng.random() < share)


def styles(rng):
    odd = _chance(rng, 0.45)
    return tuple(pick(rng, STYLES) if odd and _chance(rng, 0.6) else "dense" for _ in range(4))


def _window(rng, rank):
    kernel = (pick(rng, _KERNELS[rank]),) * rank
    if _chance(rng, 0.15):
        kernel = tuple(pick(rng, _KERNELS[rank][:-3]) for _ in kernel)
    if _chance(rng, 0.25):  # patches
        return kernel, {"stride": kernel, "padding": pick(rng, [0, 0, 0, "cover"])}
    stride = pick(
        rng, [1, 1, 1, 1, 2, 2, 4, tuple(pick(rng, [1, 2, 3, max(1, size // 2)]) for size in kernel)]
    )
    dilation = pick(rng, [1] * 8 + [2, 3, 12 if rank < 3 else 2])
    halves = tuple(dilation * (size - 1) // 2 for size in kernel)
    causal = tuple((dilation * (size - 1), 0) for size in kernel)
    return kernel, {
        "stride": stride,
        "dilation": dilation,
        "padding": pick(rng, [0, 0, 1, halves, halves, halves, "same", "same", "full", causal]),
        "pad_mode": draw_pad_mode(rng, rank, 14),
        "flip": _chance(rng, 0.1),
    }


def _sizes(rng, kernel, dilation):
    """Often just off a tile."""
    size = pick(rng, _SIZES[len(kernel)])
    sizes = [pick(rng, [size] * 3 + [pick(rng, _SIZES[len(kernel)])]) for _ in kernel]
    return [
        max(size + pick(rng, [0, 0, 0, -1, 1, 2, 3]), dilation * (taps - 1) + 1)
        for size, taps in zip(sizes, kernel, strict=True)
    ]


def _shrunk(rng, build, batch, sizes, spans, fits):
    """As large as `fits`, or else as small as it goes."""
    while not fits(made := build(batch, tuple(sizes))) and (batch > 1 or sizes != spans):
        axis = pick(rng, range(-1, len(sizes)))
        if axis < 0:
            batch = max(1, batch // 2)
        else:
            sizes[axis] = max(spans[axis], sizes[axis] * 2 // 3)
    return made


def _spans(window):
    kernel = getattr(window, "kernel", None) or window.kernel_size
    return [window.dilation * (taps - 1) + 1 for taps in kernel]


def _depths(rng):
    kind = pick(
        rng, ["dense"] * 6 + ["stem"] * 3 + ["head", "few", "groups", "groups", "depthwise", "depthwise"]
    )
    if kind == "depthwise":
        return {"groups": pick(rng, _MANY + _FEW), "filters": pick(rng, [1, 1, 1, 2, 4])}
    if kind == "groups":
        channels = pick(rng, [2, 3, 4, 8, 16, 24, 32, 64])
        return {
            "groups": pick(rng, [2, 3, 4, 8, 32]),
            "channels": channels,
            "filters": pick(rng, [channels, 2 * channels, 5]),
        }
    channels, filters = (pick(rng, _FEW if kind in ("few", few) else _MANY) for few in ("stem", "head"))
    return {"channels": channels, "filters": filters}


def conv_usage(rng, dtype):
    inexact = dtype in ("float32", "float64", "complex64", "complex128")
    result = "float32" if dtype in FLOAT8 or (dtype in COMMON and _chance(rng, 0.1)) else None
    rounds = dtype in COMMON and _chance(rng, 0.15)
    finishes = ["", "", "bias", "bias", "bias residual", *["bias relu"] * ("complex" not in dtype)]
    return Usage(
        dtype,
        ("int32" if dtype in ("int8", "uint8", "bool") else "int64") if dtype in INTEGERS else result,
        styles(rng),
        whole=rounds or not inexact or _chance(rng, 0.4),
        fresh=_chance(rng, 0.4),
        finish=pick(rng, finishes),
        packed=_chance(rng, 0.25),
        compute_dtype=pick(rng, ["tf32", "float16", "bfloat16", *FLOAT8[:3]]) if rounds else None,
        fastmath=dtype == "float32" and not rounds and _chance(rng, 0.25),
    )


def conv_family(rng, most_products, most_elements):
    """Yields problems for ever."""

    def fits(problem):
        shapes = problem.image_shape, problem.weight_shape, problem.result_shape
        columns = (
            math.prod(problem.result_shape) // problem.filters * problem.channels * math.prod(problem.kernel)
        )
        return (
            columns * problem.filters <= most_products
            and max(*map(math.prod, shapes), columns // 16) <= most_elements
        )

    def draw(like):
        def build(batch, size):
            return dataclasses.replace(like, batch=batch, size=size)

        sizes = _sizes(rng, like.kernel, like.dilation)
        return _shrunk(rng, build, pick(rng, [1, 1, 2, 3, 4, 8, 17, 32, 128]), sizes, _spans(like), fits)

    while True:
        rank = pick(rng, [1, 1, 2, 2, 2, 2, 2, 3])
        (kernel, window), depths = _window(rng, rank), _depths(rng)
        shared = (
            "channels" not in depths and depths["filters"] == 1 and _chance(rng, 0.3)
        )  # one filter for all
        layout = pick(rng, ["NC{}", "N{}C"]).format(_SPATIAL[rank])
        window["pad_value"] = pick(rng.spawn(1)[0], [0, 0, 0, 1])  # which every dtype holds
        like = Problem(
            layout, (), kernel, weight_layout=_SPATIAL[rank] if shared else None, **depths, **window
        )
        if fits(first := draw(like)):
            break
    yield first
    while True:
        yield draw(like)


def columns_usage(rng, dtype):
    reduce = pick(rng, ["sum", "sum", "sum", "mean", "mean", *["max", "min"] * ("complex" not in dtype)])
    wide = "float32" if dtype in FLOAT8 else "int64" if dtype in INTEGERS else None
    return Usage(
        dtype,
        wide if reduce == "sum" or dtype == "bool" else None,
        styles(rng),
        fresh=_chance(rng, 0.4),
        reduce=reduce,
        weighted=reduce in ("sum", "mean") and _chance(rng, 0.25),
        accumulate=reduce == "sum" and _chance(rng, 0.2),
    )


def columns_family(rng, most_elements):
    """Yields cases for ever."""
    rank = pick(rng, [1, 2, 2, 2, 2, 3])
    kernel, window = _window(rng, rank)
    layout = pick(rng, ["NC{}", "NC{}", "N{}C", "N{}C", "{}C", "C{}", "{}"]).format(_SPATIAL[rank])
    like = Case((), kernel, layout, order=draw_order(rng, layout) if _chance(rng, 0.4) else None, **window)
    channels = pick(rng, _FEW * 2 + _MANY[:14] * (most_elements > 64 * 16 * math.prod(kernel)))

    def build(batch, sizes):
        counts = dict(zip(_SPATIAL[rank], sizes, strict=True), N=batch, C=channels)
        return dataclasses.replace(like, shape=tuple(counts[letter] for letter in layout))

    def fits(case):
        return max(math.prod(case.shape), math.prod(case.cols_shape)) <= most_elements

    if not fits(build(1, _spans(like))):  # even at its least, a wide dilation can make gigabytes
        yield from columns_family(rng, most_elements)
    while True:
        sizes = _sizes(rng, kernel, like.dilation)
        yield _shrunk(rng, build, pick(rng, [1, 1, 2, 3, 8, 32]), sizes, _spans(like), fits)


def filter_geometry(rng, kernel):
    modes = ("constant", *PAD_MODES)
    return {
        "layout": pick(rng, _LAYOUTS[len(kernel)]),
        "stride": pick(rng, [1] * 8 + [2, 3]),
        "dilation": pick(rng, [1] * 9 + [2]),
        "padding": pick(rng, ["same"] * 4 + [0, "full", tuple((width - 1, 0) for width in kernel)]),
        "pad_mode": pick(rng, modes) if rng.random() < 0.85 else tuple(pick(rng, modes) for _ in kernel),
    }


def image_shape(rng, kernel, geometry, most_elements, is_layer=False):
    """Often just off a tile."""
    layout, rank = geometry["layout"], len(kernel)
    sizes = {
        "N": pick(rng, [1, 2, 3, 8, 32]),
        "C": pick(rng, [3, 16, 17, 64, 96, 256] if is_layer else [1, 2, 3, 3, 3, 4, 16, 31]),
    }
    sizes = {letter: sizes[letter] for letter in layout if letter in sizes}
    spans = [geometry["dilation"] * (width - 1) + 1 for width in kernel]
    elements = most_elements / pick(rng, [1, 1, 2, 4, 30])
    for letter in sizes:  # each plane has about a window's pixels, or windows, at least
        while sizes[letter] > 1 and math.prod([*sizes.values(), *spans]) > elements:
            sizes[letter] //= 2
    side = (elements / math.prod(sizes.values())) ** (1 / rank)
    is_padded = geometry["padding"] in ("same", "full")
    for letter, span in zip(layout.strip("NC"), spans, strict=True):
        size = pick(rng, [2 ** int(math.log2(max(side, 1))), int(side * rng.uniform(0.5, 1.3))])
        sizes[letter] = max(size + pick(rng, [0, 0, -1, 1, 3]), 1 if is_padded else span)
    if rank > 1 and not is_layer and rng.random() < 0.4:  # rows as long as a large image's, but fewer
        first, width = (
            layout.strip("NC")[0],
            pick(rng, [1024, 1920, 2048, 4096] if rank == 2 else [128, 256]),
        )
        rows = sizes[first] * sizes["W"] // width
        if rows >= spans[0] and width >= spans[-1]:
            sizes |= {first: rows, "W": width}
    return tuple(sizes[letter] for letter in layout)
