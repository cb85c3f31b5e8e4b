"""The primitives, and JAX as the `xp` of an operation's derivatives. `rules` says how they transform."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from numcol.core.window import Shape, WindowDim
from numcol.interop.jax import meshes
from numcol.interop.jax.staged import Held, Staged
from numcol.ops.operation import Operation
from numcol.runtime import transfer
from numcol.runtime.workspace import Weights

CALL = Primitive("numcol")
# An elementary call's `tangent`. As one primitive, it is transposed into the operation's own `adjoint`.
TANGENT = Primitive("numcol_tangent")

_ACTIVATIONS = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
}  # the others have the same names there


def bind(kind: type[Operation], spec: Any, inputs: Sequence[Any], *options: Any) -> Any:
    """`options` are the last fields of `Staged`."""
    staged, arrays = Staged.of(kind, spec, inputs, *options)
    return CALL.bind(*meshes.alike(arrays), call=staged)


def as_array(value: Any) -> Any:
    """A `Conv`'s weights become a constant of JAX's. Any other input stays as it is."""
    return jnp.asarray(transfer.to_numpy(value)) if type(value) is Weights else value


class Namespace:
    cat = staticmethod(jnp.concatenate)
    stop_gradient = staticmethod(jax.lax.stop_gradient)

    def __init__(self, backend: str) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    def apply(self, kind: type[Operation], spec: Any, *inputs: Any) -> Any:
        if Held in map(type, inputs):  # an adjoint wants the values of what is being transposed
            raise TypeError("this call of numcol is not linear in what is to be transposed: use jax.vjp")
        return bind(kind, spec, inputs, inputs[0].dtype, self._backend, True)

    def opaque(self, kind: type[Operation], spec: Any, dtype: np.dtype, *inputs: Any) -> Any:
        return bind(kind, spec, inputs, jax.dtypes.canonicalize_dtype(dtype), self._backend)

    def astype(self, array: Any, dtype: np.dtype) -> Any:
        return jnp.asarray(array, jax.dtypes.canonicalize_dtype(dtype))

    def placed(self, values: Any, dtype: np.dtype, like: Any) -> Any:
        return self.astype(values, dtype)

    def placeholder(self, shape: Shape, like: Any) -> Any:
        return jnp.zeros(shape, like.dtype)

    def pad_to(self, array: Any, shape: Shape) -> Any:
        pads = [(0, size - has) for size, has in zip(shape, array.shape, strict=True)]
        return array if shape == array.shape else jnp.pad(array, pads)

    def gather(self, array: Any, axis: int, indices: Any) -> Any:
        return jnp.take_along_axis(array, indices, axis)

    def activation(self, name: str, array: Any) -> Any:
        return (_ACTIVATIONS.get(name) or getattr(jax.nn, name))(array)

    def padded_for(self, image: Any, padding: Any, layout: str, dims: Sequence[WindowDim]) -> Any:
        """JAX traces anew for other sizes."""
        return image
