"""The fast paths of convolution on the CPU."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

import numcol
from benchmarks import fast_paths
from benchmarks.conv import layers
from benchmarks.conv.layers import Layer
from benchmarks.devices import Device
from benchmarks.fast_paths import FIRST_CALL, TIME, Case, FastPath, Measure, pytorch
from benchmarks.timing import Call
from numcol.core.tiles import Unsuitable
from numcol.cpu import backend
from numcol.cpu.conv.common import (
    configs,
    dot_products,
    epilogue,
    geometry,
    load_balance,
    schedule,
)
from numcol.cpu.conv.direct import amx, indirection, interleaved, non_finite, selection, sizing, tiles
from numcol.cpu.conv.direct import planner as direct
from numcol.cpu.conv.weight_gradient import planner as weight_gradient
from numcol.cpu.conv.weight_gradient import tiles as gradient_tiles
from numcol.cpu.conv.winograd import planner as winograd
from numcol.cpu.conv.winograd import transforms
from numcol.jit import host
from numcol.ops.conv.plan import ConvPlan

Off = Callable[[], AbstractContextManager[object]]
_NEVER = sys.maxsize

# Layers of common networks, where `benchmarks.conv` has none of the kind.
_SMALL = Layer("small", 1, 32, 32, (28, 28), 3)
_DEEP = Layer("resnet7", 1, 512, 512, (7, 7), 3)
_DEEP_BATCH = Layer("resnet7x8", 8, 512, 512, (7, 7), 3)
_DEEP14 = Layer("vgg14", 1, 512, 512, (14, 14), 3)
_DEEP_STRIDE2 = Layer("stride2deep", 8, 256, 256, (28, 28), 3, stride=2)
_EXPAND = Layer("expand", 8, 16, 96, (112, 112), 1)
_EXPAND_SMALL = Layer("expand1", 1, 16, 96, (56, 56), 1)
_PROJECT = Layer("project", 1, 96, 24, (56, 56), 1)
_NARROW = Layer("narrow", 1, 24, 24, (112, 112), 3)
_WIDE = Layer("pointwise7", 1, 2048, 512, (7, 7), 1)
_UPSAMPLING = Layer("upsampling", 1, 64, 128, (512,), 41, stride=20)
_DEPTHWISE7 = Layer("depthwise7", 1, 384, 384, (14, 14), 7, groups=384)
_DEPTHWISE_LARGE = Layer("depthwise112", 16, 64, 64, (112, 112), 3, groups=64)
_DILATED = Layer("atrous", 1, 256, 256, (33, 33), 3)
_HALVING = Layer("halving", 8, 144, 144, (56, 56), 3, stride=2, groups=144)
_POSITIONS = Layer("positions", 1, 192, 192, (2000,), 127, groups=4)
_CUBE = Layer("cube", 1, 64, 64, (16, 16, 16), 5)
_RAGGED = Layer("ragged", 8, 58, 58, (28, 28), 3, groups=58)
_FORTY = Layer("forty", 8, 240, 40, (28, 28), 1)
_GREY = Layer("grey", 4, 1, 32, (256, 256), 3)
_TWO_FILTERS = Layer("two filters", 8, 32, 2, (112, 112), 5)
_HEAD = Layer("head", 1, 128, 3, (128, 128), 3)
_LARGE = Layer("large", 1, 16, 32, (260, 250), 3)


def _setting(owner: object, name: str, value: object) -> Off:
    return lambda: mock.patch.object(owner, name, value)


def _without_row(table: str, path: object) -> Off:
    return lambda: mock.patch.dict(
        backend.PATHS, {table: [row for row in backend.PATHS[table] if row is not path]}
    )


def _without_configs(unwanted: Callable[[configs.Config], object]) -> Off:
    every = selection.candidates
    return _setting(selection, "candidates", lambda plan: [c for c in every(plan) if not unwanted(c)])


def _without_winograd(outputs: int, stride: int) -> Off:
    others = [each for each in transforms.ALGORITHMS if (each.outputs, each.stride) != (outputs, stride)]
    return _setting(transforms, "ALGORITHMS", others)


def _unsuitable(*arguments: object) -> None:
    raise Unsuitable


def _needs(feature: str) -> Callable[[], str | None]:
    return lambda: None if feature in host.FEATURES else f"the processor has no {feature}"


def _why_no_amx() -> str | None:
    return None if amx.is_available() else "the processor has no AMX, or the system withholds it"


def _conv(layer: str | Layer, **options: Any) -> Case:
    case = fast_paths.convolution(layer, **options)

    def make(device: Device) -> Call:
        direct._layers.clear()  # which the runner does not know of
        return case.make(device)

    return case._replace(make=make)


def _arrays(layer: Layer, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Channels last. Small whole numbers are exact in every dtype."""
    rng = np.random.default_rng(0)
    shapes = ((first, *rest, channels) for first, channels, *rest in (layer.image_shape, layer.weight_shape))
    image, weight = (rng.integers(4, size=shape, dtype=np.int8) for shape in shapes)
    return image.astype(np.uint8 if dtype == np.int8 else dtype), weight.astype(dtype)


def _custom(
    layer: str | Layer,
    dtype: Any = np.float32,
    measure: Measure = TIME,
    new_size: bool = False,
    infinite: bool = False,
    biased: bool = False,
    **options: Any,
) -> Case:
    """A `Conv` with these `options`. It may have an `infinite` weight, or have met another size before."""
    chosen = layers.select("cpu", [layer], 1)[0] if isinstance(layer, str) else layer

    def make(device: Device) -> Call:
        direct._layers.clear()
        image, weight = _arrays(chosen, dtype)
        if infinite:
            weight.flat[0] = np.inf
        geometry = {name: getattr(chosen, name) for name in ("stride", "padding", "groups")}
        bias = np.ones(len(weight), dtype) if biased else None
        conv = numcol.Conv(weight, bias, layout=f"N{'DHW'[-chosen.rank :]}C", **geometry | options)
        for crop in (2, 1) * new_size:
            conv(image[:, crop:].copy())
        return functools.partial(conv, image)

    words = [chosen.name, np.dtype(dtype).name, *["new size"] * new_size, *["infinite"] * infinite]
    return Case(" ".join(["Conv", *words, *(f"{k}={v}" for k, v in options.items())]), make, measure)


def _without_amx(case: Case) -> Case:
    """AMX would take the layer from the dot-product instructions."""

    def make(device: Device) -> Call:
        with mock.patch.object(amx, "is_available", lambda: False):
            call = case.make(device)
            call()
        return call

    return case._replace(make=make)


def _patch_gradient(device: Device) -> Call:
    rng, shapes = np.random.default_rng(0), ((4, 768, 7, 7), (4, 3, 224, 224))
    grad, image = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return functools.partial(numcol.conv_grad_weight, grad, image, (768, 3, 32, 32), stride=32)


def _each_phase_alone(plan: ConvPlan) -> list[geometry.Phases]:
    return [geometry.Phases(geometry.view_of(plan, dims), [dims]) for dims in plan.passes]


_winograd = functools.partial(_conv, call="Conv", fastmath=True)

PATHS = [
    FastPath("direct", _without_row("conv", direct.conv), [_conv(_SMALL)]),
    FastPath(
        "weight gradient",
        _without_row("conv_grad_weight", weight_gradient.weight_gradient),
        [_conv(_SMALL, operation="grad-weight")],
    ),
    FastPath("winograd", _without_row("conv", winograd.conv), [_winograd("resnet56")]),
    FastPath("winograd F(4x4)", _without_winograd(4, 1), [_winograd("resnet56")]),
    FastPath("winograd F(2x2)", _without_winograd(2, 1), [_winograd(_DEEP)]),
    FastPath("winograd stride 2", _without_winograd(2, 2), [_winograd("stride2"), _winograd(_DEEP_STRIDE2)]),
    FastPath(
        "winograd weight prefetch",
        _setting(winograd, "_DISTANT_BYTES", _NEVER),
        [_winograd("resnet14"), _winograd(_DEEP14)],
    ),
    FastPath(
        "winograd unpacked weights",
        _setting(winograd, "_MOST_PACKINGS", 0),
        [_conv(_DEEP14, fastmath=True)],
    ),
    FastPath("unpacked weights", _setting(direct, "_FEW_WINDOWS", 0), [_conv(_DEEP)]),
    FastPath(
        "vectors along filters",
        _without_configs(lambda config: config.along == configs.ALONG_FILTERS),
        [_conv("single")],
    ),
    FastPath(
        "vectors along groups",
        _without_configs(lambda config: config.along == configs.ALONG_GROUPS),
        [_conv("depthwise")],
    ),
    FastPath(
        "vectors along pixels",
        _without_configs(lambda config: config.along == configs.ALONG_PIXELS),
        [_conv("photo", operation="filter", channels_last=False)],
    ),
    FastPath(
        "half vectors",
        _without_configs(lambda config: config.shape.half_tail),
        [_conv(_PROJECT, call="Conv"), _conv(_NARROW, call="Conv")],
        _needs("avx512vl"),
    ),
    FastPath(
        "depthwise",
        _without_configs(lambda config: config.kernel == configs.DEPTHWISE),
        [_conv("depthwise"), _conv(_DEPTHWISE7, call="Conv")],
    ),
    FastPath(
        "dot products int8",
        _setting(dot_products, "choose", lambda product: None),
        [_without_amx(_custom("single", np.int8))],
        _needs("sse2"),
    ),
    FastPath(
        "dot products of four bytes (VNNI)",
        _setting(dot_products, "choose", lambda product: dot_products.Dot(*[np.dtype(np.int16)] * 2)),
        [_without_amx(_custom("single", np.int8))],
        _needs("avx512vnni"),
    ),
    FastPath(
        "dot products bfloat16",
        _setting(dot_products, "choose", lambda product: None),
        [_custom("single", ml_dtypes.bfloat16)],
        lambda: None if dot_products._has_fast_bfloat16() else "it is for AMD's processors with avx512bf16",
    ),
    FastPath(
        "AMX",
        _without_configs(lambda config: config.kernel == configs.AMX),
        [_custom("resnet14", ml_dtypes.bfloat16), _custom("resnet14", np.int8)],
        _why_no_amx,
    ),
    FastPath(
        "prefetch",
        _setting(schedule.Commands, "prefetch", lambda *arguments: None),
        [_conv("pointwise"), _conv("pointwise", operation="grad-weight"), _conv(_WIDE, call="Conv")],
    ),
    FastPath(
        "non-temporal stores",
        _setting(tiles, "_STREAMED_BYTES", _NEVER),
        [_conv(_EXPAND), _conv("depthwise"), _conv(_DEPTHWISE_LARGE), _conv("stem")],
        _needs("avx512bw"),
    ),
    FastPath(
        "bias and clamp in registers",
        _setting(epilogue, "split", lambda stage, outputs, axes: (epilogue.UNFUSED, stage, outputs)),
        [_conv("depthwise", operation="relu"), _conv(_EXPAND_SMALL, operation="relu")],
    ),
    FastPath(
        "vectorised activations",
        _setting(epilogue, "is_vector_code", lambda stage: stage.epilogue is None),
        [_custom(_EXPAND_SMALL, biased=True, epilogue=name) for name in ("silu", "gelu")],
    ),
    FastPath(
        "load balance",
        _setting(load_balance, "_PLENTY", 0),
        [_conv(_SMALL, call="Conv"), _winograd(_DEEP14)],
    ),
    FastPath(
        "arrays in place",
        _setting(tiles.Planner, "_can_read_in_place", lambda planner: False),
        [_conv("depthwise"), _conv("pointwise")],
    ),
    FastPath(
        "skipped padding",
        _setting(indirection, "_MOST_REGIONS", 0),
        [_conv(_DEEP_BATCH, call="Conv"), _conv("depthwise")],
    ),
    FastPath(
        "interleaved phases",
        _setting(interleaved, "_covers", lambda plan: False),
        [_conv(_HALVING, operation="grad-image", channels_last=False)],
    ),
    FastPath(
        "rising taps",
        _setting(geometry, "with_rising_taps", lambda plan: (plan, 0)),
        [_conv(layer, operation="grad-image") for layer in (_POSITIONS, _TWO_FILTERS)],
    ),
    FastPath("chunks staged apart", _setting(sizing, "_SHORT_RUN", 0), [_conv(_POSITIONS), _conv(_CUBE)]),
    FastPath(
        "ragged vectors in place",
        _setting(tiles.Planner, "_can_overlap", lambda planner: False),
        [_conv(_RAGGED, call="Conv")],
    ),
    FastPath("narrow last panel", _setting(configs, "_FEW_PANELS", 0), [_conv(_FORTY, call="Conv")]),
    FastPath("channels-last copy", _setting(sizing, "_FEW_USES", 0), [_conv(_WIDE, channels_last=False)]),
    FastPath(
        "short sums in planes", _setting(selection, "_FEW_TERMS", 0), [_conv(_GREY, channels_last=False)]
    ),
    FastPath(
        "planes in chunks", _setting(sizing, "_STAGED_PLANES", 1 << 20), [_conv(_HEAD, channels_last=False)]
    ),
    FastPath(
        "depthwise weight gradient",
        _setting(weight_gradient, "_depthwise", _unsuitable),
        [_conv(layer, operation="grad-weight") for layer in ("depthwise", _HALVING, _RAGGED)],
    ),
    FastPath(
        "weight gradient along channels",
        _setting(weight_gradient, "_along_channels", _unsuitable),
        [_conv(_HEAD, operation="grad-weight")],
    ),
    FastPath(
        "weight gradient's pixels in place",
        _setting(gradient_tiles.Planner, "_can_read_in_place", lambda planner: False),
        [_conv(_FORTY, operation="grad-weight", channels_last=last) for last in (False, True)],
    ),
    FastPath(
        "weight gradient of patches",
        _setting(gradient_tiles, "_SHORT_ROW", 0),
        [Case("grad-weight of 32x32 patches", _patch_gradient, TIME)],
    ),
    FastPath(
        "phases in one grid",
        _setting(geometry, "phases", _each_phase_alone),
        [_conv(_UPSAMPLING, operation="grad-image", measure=measure) for measure in (TIME, FIRST_CALL)],
    ),
    FastPath(
        "tiles between far taps",
        _setting(geometry, "_FEW_TAPS", 0),
        [_custom(_LARGE, dilation=100, padding=100)],
    ),
    FastPath(
        "dynamic tiles",
        _setting(direct, "_MOST_DYNAMIC_PASSES", 0),
        [_custom(_SMALL, measure=FIRST_CALL, new_size=True)],
    ),
    FastPath(
        "padded copy",
        _setting(schedule, "_QUICK_KINDS", _NEVER),
        [_custom(_LARGE, measure=FIRST_CALL, dilation=100, padding=100, pad_mode="reflect")],
    ),
    FastPath(
        "patched infinite weights",
        _setting(non_finite, "patched", lambda plan, panels, skipping, exact: exact),
        [_custom(_DILATED, infinite=True, dilation=24, padding=24)],
    ),
    *pytorch.ON_CPU,
]
