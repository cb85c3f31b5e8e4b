"""What compiling costs. As a program, ``first_calls DEVICE NUMBER,SIDE``, it prints one call's seconds."""

import functools
import sys

import numcol
from benchmarks import new_process
from benchmarks.windows.functions import FUNCTIONS

# The reduction or the function, the dtype and the window's width.
CALLS = (
    ("max", "uint8", 15),
    ("var", "float32", 31),
    ("median", "uint8", 3),
    ("median", "float32", 7),
    ("median", "float32", 15),
    ("range", "float32", 3),
    ("sigma", "float32", 31),
    ("bilateral", "float32", 9),
)


def _first_call(device: str, number: int, side: int) -> float:
    name, dtype, width = CALLS[number]
    image = new_process.random_array(device, (side, side), dtype)
    if name in FUNCTIONS:
        call = functools.partial(numcol.map_windows, FUNCTIONS[name][0], image, width)
    else:
        call = functools.partial(numcol.reduce_windows, image, width, name)
    return new_process.first_call(device, call, padding="same", pad_mode="edge").seconds


if __name__ == "__main__":
    print(_first_call(sys.argv[1], *map(int, sys.argv[2].split(","))))
