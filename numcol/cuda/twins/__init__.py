"""A GPU in plain Python, after the PTX manual and the driver's: what the simulator's primitives run on.

Nothing here knows numcol's kernels. What the hardware refuses, or leaves undefined, raises `Fault`. What is
asynchronous spoils its target when it starts, and lands as late as it may: a missing wait shows.
"""


class Fault(RuntimeError):
    """A kernel or a launch that a real GPU would refuse, hang on, or get wrong."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Fault(message)
