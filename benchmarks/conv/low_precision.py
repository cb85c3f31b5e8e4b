"""Times bfloat16 and int8 convolution on the CPU, where AMX or dot-product instructions multiply.

All arrays have their channels last. "Conv" has packed its weights, and "plain" packs them at every call.
"float32" is a `Conv` of the same layer in float32. The peer is the fastest of these, all from oneDNN:

  last      eager PyTorch, in bfloat16
  packed    with prepacked weights: bfloat16, or uint8 by int8 into float32, as wide as numcol's int32
  to-uint8  the same into uint8, which writes a quarter of the bytes

The values are small whole numbers, so every sum is exact, and each result is checked against PyTorch's
float32. The exit status is 1 if one was wrong or a call failed.
"""

import argparse
import functools
import statistics
import sys
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import numcol
from benchmarks import command, machine
from benchmarks.conv import inputs, layers, peers
from benchmarks.conv.inputs import Inputs
from benchmarks.conv.layers import Layer
from benchmarks.conv.sections import Job, Section
from benchmarks.devices import Device
from benchmarks.report import Report, cell, say
from benchmarks.timing import Call
from numcol.cpu.conv.common import configs, packing
from numcol.jit import host

_LAYERS = ("resnet56", "resnet14", "pointwise", "stride2", "stem", "single")
_DTYPES = {"bfloat16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16), "int8": (np.uint8, np.int8)}  # image, weight
_FEATURES = ("amx-bf16", "amx-int8", "avx512bf16", "avx512vnni", "avxvnni")
_COLUMNS = ("Conv", "plain", "float32", "last", "packed", "to-uint8")
_UINT8_SCALE = 16.0  # of the peer's quantized result


def _draw(layer: Layer) -> Inputs:
    data = inputs.draw("cpu", Job(Section("", "float32"), layer))
    whole = data._replace(image=data.image.abs().mul(4).round(), weight=data.weight.mul(4).round())
    return peers.stored(whole, channels_last=True)


def _ours(layer: Layer, data: Inputs, dtypes: tuple[Any, Any]) -> dict[str, Call]:
    image, weight = (x.movedim(1, -1).numpy().astype(dtype) for x, dtype in zip(data, dtypes, strict=False))
    options: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding, "layout": "NHWC"}
    return {
        "Conv": functools.partial(numcol.Conv(weight, **options), image),
        "plain": functools.partial(numcol.conv, image, weight, **options),
    }


def _instruction(first_call: Call) -> str:
    """What multiplies in a layer that numcol has not planned before."""
    with mock.patch.object(packing, "plain", wraps=packing.plain) as spy:
        first_call()
    config = spy.call_args.args[1]
    if config.kernel == configs.AMX:
        return "AMX"
    if (dot := config.shape.dot) is None:
        return "float32 FMA" if config.shape.dtype == np.float32 else "int32"
    if dot.image == ml_dtypes.bfloat16:
        return "vdpbf16ps"
    return "vpdpbusd" if dot.depth == 4 else "int16 pairs"


def _bfloat16_peers(layer: Layer, data: Inputs) -> dict[str, Call]:
    job, narrow = Job(Section("", "bfloat16"), layer), Inputs(*(x.bfloat16() for x in data))
    ways = {"last": peers.eager(job, narrow)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():
        ways["packed"] = peers.prepacked(job, narrow)
    return ways


def _int8_peers(layer: Layer, data: Inputs) -> dict[str, Call]:
    image, onednn = data.image.to(torch.uint8), torch.ops.onednn
    scales, zeros = torch.ones(layer.filters), torch.zeros(layer.filters, dtype=torch.int64)
    geometry = [layer.stride] * 2, [layer.padding] * 2, [1, 1], 1
    weight = onednn.qconv_prepack(data.weight.to(torch.int8), scales, 1.0, 0, *geometry, image.shape)
    call = functools.partial(onednn.qconv_pointwise, image, 1.0, 0, weight, scales, zeros, None, *geometry)
    return {
        "packed": lambda: call(1.0, 0, torch.float32, "none", [], None),
        "to-uint8": lambda: call(_UINT8_SCALE, 0, None, "none", [], None),
    }


def _check(name: str, result: Any, exact: torch.Tensor) -> None:
    """Only the rounding into a narrow result may differ."""
    rtol, atol = 2**-8 * str(result.dtype).endswith("bfloat16"), 0
    if isinstance(result, np.ndarray):
        result = torch.from_numpy(result.astype(np.float32)).movedim(-1, 1)
    if result.dtype == torch.uint8:
        exact, atol = (exact / _UINT8_SCALE).clamp(0, 255), 1
    torch.testing.assert_close(result.float(), exact, rtol=rtol, atol=atol, msg=lambda why: f"{name}: {why}")


def _speeds(device: Device, layer: Layer, dtype: str) -> tuple[float, float]:
    """Of `Conv`: over the best peer, and over float32."""
    data = _draw(layer)
    ours = _ours(layer, data, _DTYPES[dtype])
    instruction = _instruction(ours["Conv"])
    ours["float32"] = _ours(layer, data, (np.float32, np.float32))["Conv"]
    ways = (_int8_peers if dtype == "int8" else _bfloat16_peers)(layer, data)
    exact = torch.conv2d(data.image, data.weight, None, layer.stride, layer.padding)
    for name, call in (ours | ways).items():
        _check(name, call(), exact)
    times = device.time_evenly(ours | ways)
    peer = min(ways, key=times.__getitem__)
    speeds = times[peer] / times["Conv"], times["float32"] / times["Conv"]
    row = [cell(times[name] * 1e6 if name in times else None, 10, 1) for name in _COLUMNS]
    say(f"{layer.name:14}{instruction:12}{''.join(row)}{cell(speeds[0], 10)}{cell(speeds[1], 10)}")
    return speeds


def _measure(device: Device, options: argparse.Namespace, report: Report) -> None:
    present = (f"{name} {'yes' if name in host.FEATURES else 'no'}" for name in _FEATURES)
    say(f"Instructions: {', '.join(present)}")
    for dtype in options.dtypes:
        columns = "".join(f"{name:>10}" for name in (*_COLUMNS, "over peer", "over f32"))
        say(f"\n{f'{dtype}, us':14}{'numcol uses':12}{columns}")
        speeds = []
        for layer in layers.select("cpu", options.cases, options.shrink):
            with report.attempt(f"{dtype} {layer.name}"):
                speeds.append(_speeds(device, layer, dtype))
        if speeds:
            peer, wide = map(statistics.geometric_mean, zip(*speeds, strict=True))
            means = f"mean of {len(speeds)}: {peer:.2f} over the best peer, {wide:.2f} over float32"
            report.add(f"{dtype}, Conv", means)


if __name__ == "__main__":
    machine.keep_freed_memory()
    lists = {"--dtypes": (*_DTYPES,), "--cases": _LAYERS}
    flags = command.parser("benchmarks.conv.low_precision", __doc__, lists)
    flags.set_defaults(device="cpu")
    sys.exit(command.run(flags, _measure))
