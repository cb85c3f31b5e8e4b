"""A call as a `buffer_callback`: the kernels read and write XLA's own buffers, on XLA's stream.

They are planned and compiled while JAX lowers the call, so that XLA can supply the workspace too. A callback
runs on a thread of XLA's, and must never call JAX. It is left out of XLA's CUDA graphs, since some programs
wait for the GPU.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from numcol.interop.jax import buffers, subnormals
from numcol.interop.jax.staged import Staged
from numcol.ops.program import WORKSPACE_ALIGNMENT
from numcol.runtime import dispatch, selector
from numcol.runtime.arrays import HOST, Array
from numcol.runtime.shortcut import FRESH_ALIGNMENT, Shortcut
from numcol.runtime.workspace import BYTE, Weights


class _OnDevice:
    """A staged call, ready for one device."""

    def __init__(self, call: Staged, device: int) -> None:
        self._call, self._device = call, device
        self._shortcut: Shortcut | None = None
        self._fixed: list[Any] = [
            Weights(each, "weights", device) if type(each) is Weights and each.device != device else each
            for each in call.inputs
        ]
        self._read = _read(call)
        inputs, result = self._views(buffers.Execution(0, []), [0] * len(self._read), 0)
        inputs = [dispatch.read(call.kind, index, each) for index, each in enumerate(inputs)]
        backend, signatures = selector.select(call.backend, inputs[0]), map(dispatch.signature, inputs)
        self._prepared = dispatch.prepared(
            call.kind, call.spec, call.dtype, backend, result.signature(), *signatures
        )
        self.workspace_bytes = self._prepared.plan_ahead(call.spec, inputs, result)

    def _views(self, owner: Any, addresses: Sequence[int], result: int) -> tuple[list[Any], Array]:
        call, inputs, found = self._call, self._fixed.copy(), dict(zip(self._read, addresses, strict=True))
        for index in call.held:
            shape, dtype = inputs[index]
            inputs[index] = buffers.view(owner, found.get(index, result), shape, dtype, self._device)
            if index not in found:  # it is unread, so any address will do
                inputs[index].strides = (0,) * len(shape)
        return inputs, buffers.view(owner, result, call.operation.shape, call.dtype, self._device)

    def run(self, stream: int, addresses: list[int], result: int, workspace: int, room: int) -> None:
        bits = result
        for address in addresses:
            bits |= address
        is_usual = not bits % FRESH_ALIGNMENT and room >= self.workspace_bytes
        if is_usual and self._shortcut:
            self._shortcut.run_at(addresses, result, workspace, stream)
            return
        call = self._call
        inputs, target = self._views(buffers.Execution(stream, [(workspace, room)]), addresses, result)
        if not is_usual:
            dispatch.run(call.kind, call.spec, inputs, call.dtype, target, call.backend)
            return
        inputs = [dispatch.read(call.kind, index, each) for index, each in enumerate(inputs)]
        self._prepared.fill(call.spec, inputs, target)
        self._shortcut = self._found_shortcut()

    def _found_shortcut(self) -> Shortcut | None:
        if self._call.operation.captured(self._call.spec):
            return None
        return self._prepared.shortcut([each for each in self._fixed if type(each) is Weights])


def _read(call: Staged) -> list[int]:
    """The inputs that the callback takes. XLA then need not make the others."""
    return [index for index in call.held if index not in call.operation.unread]


def as_callback(*arrays: Any, call: Staged, is_gpu: bool) -> Any:
    result = jax.ShapeDtypeStruct(call.operation.shape, call.dtype)
    if not result.size:
        return jnp.zeros(result.shape, result.dtype)
    on_device = functools.cache(functools.partial(_OnDevice, call))
    # Which of several GPUs will run it is not known yet. The others make their plans when they first do.
    room = on_device(
        jax.local_devices(backend="cuda")[0].local_hardware_id if is_gpu else HOST
    ).workspace_bytes
    results = [result, *[jax.ShapeDtypeStruct((room + WORKSPACE_ALIGNMENT,), BYTE)] * bool(room)]
    address_of = buffers.address_of

    def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        device, stream = (outputs[0].__dlpack_device__()[1], context.stream) if is_gpu else (HOST, 0)
        start = address_of(outputs[1]) if room else 0
        workspace = start + -start % WORKSPACE_ALIGNMENT
        on_device(device).run(stream, [*map(address_of, inputs)], address_of(outputs[0]), workspace, room)

    inputs = call.spread(arrays)
    run = buffer_callback(callback if is_gpu else subnormals.keeping(callback), results)
    return run(*(inputs[index] for index in _read(call)))[0]
