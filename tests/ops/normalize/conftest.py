from tests.support.pointwise import machine, plain_loops

__all__ = ["machine", "plain_loops"]
