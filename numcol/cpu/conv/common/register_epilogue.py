"""What a kernel does to its sums while they are in registers: a bias, a ReLU, and the store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numcol.core import dtypes
from numcol.cpu.conv.common import vectors
from numcol.cpu.conv.common.schedule import Strided
from numcol.cpu.primitives.simd import fence
from numcol.jit import host
from numcol.jit.arithmetic import OutputStage
from numcol.jit.memory import emit_store
from numcol.jit.primitives import I32, I64, Value, resize, splat


class RegisterEpilogue(NamedTuple):
    bias: Strided | None = None  # its vectors lie as the sums' do
    relu: bool = False
    non_temporal: bool = False  # whole lines go to memory, past the cache

    def floor(self, dtype: np.dtype) -> int:
        """The bits of the least number that is stored."""
        if self.relu or dtypes.is_complex(dtype):
            return 0
        least = dtypes.integer_range(dtype)[0] if dtypes.is_integer(dtype) else -np.inf
        return int(np.array(least, dtype).view(f"i{dtype.itemsize}"))


NO_EPILOGUE = RegisterEpilogue()


def split_off(
    finish: OutputStage, outputs: Sequence[Strided], axes: Sequence[int]
) -> tuple[RegisterEpilogue, OutputStage, Sequence[Strided]]:
    """For a kernel that writes the result, with vectors along `axes`: its part of the finish, then the rest
    with its outputs."""
    result, bias = outputs[0], outputs[1] if finish.biased else None
    if bias and (finish.operands[0] != finish.result or any(bias.steps[a] != result.steps[a] for a in axes)):
        return NO_EPILOGUE, finish, outputs
    relu = bool(finish.epilogue and finish.epilogue.name == "relu")
    rest = OutputStage(finish.result, finish.result, epilogue=None if relu else finish.epilogue)
    return RegisterEpilogue(bias, relu), rest, [result]


def floor_vector(builder: Any, word: Value, dtype: np.dtype) -> Value:
    kind = vectors.number_type(dtype, vectors.lanes_of(dtype))
    return splat(
        builder, builder.bitcast(resize(builder, word, 8 * dtype.itemsize), kind.element), kind.count
    )


def can_bypass_cache(builder: Any, flag: Value, address: Value) -> Value:
    """Only a call tells whether its result starts on a line."""
    misaligned = builder.and_(address, I64(host.LINE - 1))
    return builder.icmp_unsigned("<", misaligned, flag)


def store(builder: Any, non_temporal: Value, addresses: Sequence[Value], sums: Sequence[Value]) -> None:
    with builder.if_else(non_temporal) as branches:
        for branch, streamed in zip(branches, (True, False), strict=True):
            with branch:
                for at, total in zip(addresses, sums, strict=True):
                    instruction = emit_store(builder, at, total)
                    if streamed:
                        instruction.align = host.VECTOR_BYTES
                        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def fence_if(builder: Any, flag: Value) -> None:
    with builder.if_then(builder.icmp_signed("!=", flag, I64(0))):
        fence(builder)
