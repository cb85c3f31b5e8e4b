"""What compiling costs. As a program, ``first_calls DEVICE NUMBER,SIDE``, it prints one call's seconds."""

import functools
import sys

import numpy as np

import numcol
from benchmarks import new_process

# The function, the image's dtype and the window's width.
CALLS = (
    ("conv_separable", "float32", 9),
    ("conv_separable", "uint8", 161),
    ("conv", "float32", 5),
    ("conv", "float32", 63),
)


def _first_call(device: str, number: int, side: int) -> float:
    name, dtype, width = CALLS[number]
    image, options = (
        new_process.random_array(device, (side, side), dtype),
        {"padding": "same", "dtype": dtype},
    )
    if name == "conv_separable":
        call = functools.partial(numcol.conv_separable, image, (np.ones(width, np.float32),) * 2, **options)
    else:
        weight = new_process.random_array(device, (width, width))
        call = functools.partial(numcol.conv, image, weight, fastmath=True, **options)
    return new_process.first_call(device, call).seconds


if __name__ == "__main__":
    print(_first_call(sys.argv[1], *map(int, sys.argv[2].split(","))))
