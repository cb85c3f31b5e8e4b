"""The objects in this folder's pickles, which commit bb6964e made: see `make.py`.

The pickles name this module's classes and function, so those must stay here.
"""

import math

import ml_dtypes
import numpy as np

from numcol import Conv, Window

PROTOCOLS = 0, 2, 4, 5


def numbers(*shape, dtype="float32"):
    """From -3 to 3, the same in every run."""
    return (np.arange(math.prod(shape)) * 5 % 7 - 3).reshape(shape).astype(dtype)


def add_scaled(value, residual, scale):
    return value + residual * scale


class ScaledConv(Conv):
    def __init__(self, scale, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scale = scale

    def __call__(self, image):
        return self.scale * super().__call__(image)


class NamedWindow(Window):
    def __init__(self, name, kernel_size):
        super().__init__(kernel_size, padding="same")
        self.name = name


# The image's shape, the weight, the bias and the options.
LAYERS = {
    "no bias": ((1, 2, 3, 3), numbers(3, 2, 2, 2), None, {"layout": "NCHW"}),
    "default layout": ((5,), numbers(2), None, {}),
    "array bias": ((1, 2, 3, 2), numbers(3, 2, 2, 2), numbers(3), {"layout": "NHWC"}),
    "float bias": ((5,), numbers(2), 0.5, {}),
    "integer bias": ((5,), numbers(2), 3, {}),
    "NumPy scalar bias": ((5,), numbers(2), np.float32(-2), {}),
    "0-d bias": ((5,), numbers(2), np.array(4, np.float32), {}),
    "steps": ((4, 5), numbers(2, 2), None, {"stride": (2, 1), "padding": (1, (0, 2)), "dilation": [1, 3]}),
    "border": ((5,), numbers(4), None, {"padding": "same", "pad_mode": "reflect", "flip": True}),
    "groups": ((1, 4, 3), numbers(4, 2, 2), numbers(4), {"layout": "NCW", "groups": 2}),
    "weight layout": ((2, 3, 2), numbers(2, 2, 2, 3), None, {"layout": "HWC", "weight_layout": "HWIO"}),
    "strided weight": ((3, 4), numbers(3, 2).T[::-1], None, {}),
    "bfloat16 weight": ((5,), numbers(2, dtype=ml_dtypes.bfloat16), None, {}),
    "dtype by name": ((5,), numbers(2), None, {"dtype": "int16"}),
    "dtype by class": ((5,), numbers(2), None, {"dtype": np.float64}),
    "compute_dtype": ((5,), np.float32([257, 3]), None, {"compute_dtype": "bfloat16"}),
    "fastmath": ((5,), numbers(2), None, {"fastmath": True}),
    "named epilogue": ((5,), numbers(2), 1.0, {"epilogue": "relu"}),
    "function": ((5,), numbers(2), 1.0, {"epilogue": add_scaled}),
    "cpu": ((5,), numbers(2), None, {"backend": "cpu"}),
    "simulator": ((5,), numbers(2), None, {"backend": "simulator"}),
}
# The kernel size and the options.
WINDOWS = {
    "one size": (3, {}),
    "named padding": (3, {"stride": 2, "padding": "same"}),
    "one axis": ((3,), {"padding": (1, 2)}),
    "bare pair": (2, {"padding": (1, 2)}),
    "each axis": ((2, 3), {"stride": (2, 1), "padding": (1, (0, 2)), "dilation": 2}),
}


def objects():
    made = {name: Conv(weight, bias, **options) for name, (_, weight, bias, options) in LAYERS.items()}
    made |= {name: Window(kernel_size, **options) for name, (kernel_size, options) in WINDOWS.items()}
    made |= {
        "Conv subclass": ScaledConv(3, numbers(2), 1.0, stride=2),
        "Window subclass": NamedWindow("blur", 3),
        "Conv with an attribute": Conv(numbers(2)),
    }
    made["Conv with an attribute"].name = "stem"
    return made
