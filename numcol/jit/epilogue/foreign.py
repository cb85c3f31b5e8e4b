"""Other libraries' activations. They take arrays, so no kernel can call them, but most have a name here."""

import functools
from typing import Any

import numpy as np

from numcol.jit.epilogue.activations import ACTIVATIONS

LIBRARIES = frozenset({"torch", "jax", "jaxlib", "flax", "keras", "tensorflow", "cupy", "cupyx"})
_SYNONYMS = {"swish": "silu", "expit": "sigmoid", "logistic": "sigmoid"}


def complaint(function: Any) -> str | None:
    """For such a function, an error message that completes "the epilogue ...". None for any other."""
    if isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__objclass__", function)  # of a method, such as torch.Tensor.relu
    library = str(getattr(owner, "__module__", None)).partition(".")[0]
    name = str(getattr(function, "__name__", type(function).__name__))
    if isinstance(function, np.ufunc) and name in _SYNONYMS:
        library = "scipy"
    elif library not in LIBRARIES:
        return None
    plain = name.lower().removeprefix("special_").partition(".")[0].rstrip("_")
    if (ours := _SYNONYMS.get(plain, plain)) in ACTIVATIONS:
        remedy = f'pass epilogue="{ours}"' + ", which is the exact form" * (ours == "gelu") + ", or"
    else:
        remedy = f"pass one of {', '.join(map(repr, ACTIVATIONS))}, or"
    return f"uses {library}'s {name}, a function of arrays: {remedy} write it for one number, with math"
