"""The general convolution on the CPU: each thread takes a range of outputs."""

import functools
import math

import numpy as np

from numcol.cpu.runtime import threads
from numcol.cpu.runtime.compiler import Compiled, compile_function
from numcol.jit.primitives import rename
from numcol.jit.tables import word
from numcol.ops.conv import algorithm
from numcol.ops.conv.plan import ConvPlan
from numcol.ops.program import Addresses, Program
from numcol.runtime.arrays.numpy import address_of

_COST = 16  # a product takes as long here as so many bytes take to copy


@functools.cache
def _kernel(form: algorithm.Form) -> Compiled:
    convolve = algorithm.convolve_one(form)

    def kernel(
        table: int, addresses: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        outputs, columns = word(table, 0), word(table, 1)
        for output in range(outputs * thread // threads, outputs * (thread + 1) // threads):
            convolve(table, 2, addresses, output // columns, output % columns)

    return compile_function(rename(kernel, *form))


def conv(plan: ConvPlan) -> Program:
    (batch, groups, filters), launches = plan.result.shape[:3], []
    for dims in plan.passes:
        outputs = batch * groups * filters * math.prod(dim.windows for dim in dims)
        products = outputs * plan.image.shape[2] * math.prod(dim.kernel for dim in dims)
        table = np.array([outputs, groups * filters, *algorithm.records(plan, dims)], np.int64)
        kernel = _kernel(algorithm.form(plan))
        launches.append(threads.launcher(kernel, table, 0, outputs, (outputs + products) * _COST))

    def run(addresses: Addresses, stream: int) -> None:
        words = np.array(algorithm.address_words(plan.operands, addresses), np.int64)
        for launch in launches:
            launch(address_of(words), 0, 0, stream)

    return Program(run)


def weight_gradient(plan: ConvPlan) -> Program:
    run = conv(plan.weight_gradient_as_forward()).run
    return Program(lambda addresses, stream: run(algorithm.gradient_addresses(addresses), stream))
