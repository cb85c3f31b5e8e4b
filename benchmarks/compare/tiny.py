"""Calls so small that their time is the host's: checking arguments, finding the plan and launching."""

from collections.abc import Callable
from typing import Any

import torch

import numcol
from benchmarks.cases import TINY
from benchmarks.devices import Device
from benchmarks.timing import Call

_IMAGE, _WEIGHT = (1, 32, 8, 8), (32, 32, 3, 3)


def _operations(device: Device, convert: Callable[[torch.Tensor], Any]) -> dict[str, Call]:
    shapes = TINY.image_shape, TINY.columns_shape, _IMAGE, _WEIGHT
    small, columns, image, weight = (convert(device.random(shape, "float32")) for shape in shapes)
    shape, kernel = TINY.image_shape, TINY.kernel
    return {
        "im2col": lambda: numcol.im2col(small, kernel),
        "col2im": lambda: numcol.col2im(columns, shape, kernel),
        "conv": lambda: numcol.conv(image, weight, padding=1),
        "conv_transpose": lambda: numcol.conv_transpose(image, weight, padding=1),
        "conv_grad_image": lambda: numcol.conv_grad_image(image, weight, _IMAGE, padding=1),
        "conv_grad_weight": lambda: numcol.conv_grad_weight(image, image, _WEIGHT, padding=1),
    }


def _untracked(device: Device, convert: Callable[[torch.Tensor], Any]) -> dict[str, Call]:
    shapes = TINY.image_shape, TINY.columns_shape, _IMAGE, _IMAGE, _WEIGHT, _WEIGHT[:1]
    small, columns, image, out, weight, bias = (convert(device.random(shape, "float32")) for shape in shapes)
    layer, kernel = numcol.Conv(weight, bias, padding=1, epilogue="relu"), TINY.kernel
    return _operations(device, convert) | {
        "im2col out": lambda: numcol.im2col(small, kernel, out=columns),
        "conv relu": lambda: numcol.conv(image, weight, bias, padding=1, epilogue="relu"),
        "Conv": lambda: layer(image),
        "Conv out": lambda: layer(image, out=out),
    }


def _with_backward(calls: dict[str, Callable[[], Any]]) -> dict[str, Call]:
    def both(call: Callable[[], Any]) -> Call:
        grad = torch.ones_like(call())
        return lambda: call().backward(grad)

    return calls | {f"{name} and backward": both(call) for name, call in calls.items()}


def _compat(device: Device) -> dict[str, Call]:
    from numcol.compat import (
        torch as compat,
    )  # not above: it registers operators, which the others do without

    shapes = TINY.image_shape, TINY.columns_shape, _IMAGE, _WEIGHT
    small, columns, image, weight = (device.random(shape, "float32").requires_grad_() for shape in shapes)
    return _with_backward(
        {
            "unfold": lambda: compat.unfold(small, TINY.kernel),
            "fold": lambda: compat.fold(columns, TINY.size, TINY.kernel),
            "conv2d": lambda: compat.conv2d(image, weight, padding=1),
        }
    )


KINDS: dict[str, Callable[[Device], dict[str, Call]]] = {
    "array": lambda device: _untracked(device, device.for_array_peer) if device.xp else {},  # NumPy or CuPy
    "tensor": lambda device: _untracked(device, lambda tensor: tensor),
    "tracked": lambda device: _with_backward(_operations(device, torch.Tensor.requires_grad_)),
    "compat.torch": _compat,
}
