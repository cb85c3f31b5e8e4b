"""The package's own exception, and the check that every named option shares."""

from collections.abc import Collection


class BackendError(RuntimeError):
    """A backend that was asked for cannot run here. The message says why, and what to install."""


def on_amd(name: str, remedy: str) -> BackendError:
    """ROCm's builds of the array libraries call their devices CUDA's."""
    return BackendError(f"{name} is on an AMD GPU (ROCm), and numcol runs only on NVIDIA's: pass {remedy}")


# SciPy's, PyTorch's and OpenCV's names for ours.
_SYNONYMS = {
    ("pad_mode", "nearest"): "edge",
    ("pad_mode", "replicate"): "edge",
    ("pad_mode", "mirror"): "reflect",
    ("pad_mode", "reflect_101"): "reflect",
    ("pad_mode", "grid-mirror"): "symmetric",
    ("pad_mode", "circular"): "wrap",
    ("pad_mode", "grid-wrap"): "wrap",
    ("pad_mode", "zeros"): "constant",
    ("pad_mode", "grid-constant"): "constant",
}


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Returns `value`, which must be one of `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    if isinstance(value, str) and (ours := _SYNONYMS.get((name, value.lower()))):
        raise ValueError(f"{name} {value!r} is called {ours!r} here: pass {name}={ours!r}")
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


class Traced(TypeError):
    """Values are asked of one of JAX's tracers, which has none."""

    @classmethod
    def of(cls, name: str, remedy: str) -> "Traced":
        return cls(
            f"{name} is being traced by jax.jit, grad or vmap, but its values are needed now: {remedy}"
        )
