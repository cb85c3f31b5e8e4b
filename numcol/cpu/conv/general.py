"""The general convolution on the CPU: each thread takes a range of outputs."""

import functools
import math

import numpy as np

from numcol.arrays.numpy import address_of
from numcol.conv_plan import Addresses, ConvPlan, Program
from numcol.cpu import threads
from numcol.cpu.compiler import Compiled, compile_function
from numcol.jit import conv_general
from numcol.jit.primitives import rename
from numcol.jit.tables import word

_COST = 16  # a product takes as long here as so many bytes take to copy


@functools.cache
def _kernel(form: conv_general.Form) -> Compiled:
    convolve = conv_general.convolve_one(form)

    def kernel(
        table: int, addresses: int, target: int, weights: int, scratch: int, thread: int, threads: int
    ) -> None:
        outputs, columns = word(table, 0), word(table, 1)
        for output in range(outputs * thread // threads, outputs * (thread + 1) // threads):
            convolve(table, 2, addresses, output // columns, output % columns)

    return compile_function(rename(kernel, *form))


def conv(plan: ConvPlan) -> Program:
    (batch, groups, filters), launches = plan.result.shape[:3], []
    for courses in plan.passes:
        outputs = batch * groups * filters * math.prod(course.windows for course in courses)
        products = outputs * plan.image.shape[2] * math.prod(course.kernel for course in courses)
        table = np.array([outputs, groups * filters, *conv_general.records(plan, courses)], np.int64)
        kernel = _kernel(conv_general.form(plan))
        launches.append(threads.launcher(kernel, table, 0, outputs, (outputs + products) * _COST))

    def run(addresses: Addresses, stream: int) -> None:
        words = np.array(conv_general.address_words(plan.operands, addresses), np.int64)
        for launch in launches:
            launch(address_of(words), 0, 0, stream)

    return Program(run)


def weight_gradient(plan: ConvPlan) -> Program:
    run = conv(plan.weight_gradient_as_forward()).run
    return Program(lambda addresses, stream: run(conv_general.gradient_addresses(addresses), stream))
