"""Run a derivative's program, and carry a rounding-error scale σ beside every value."""

from gradoracle.oracle.walk import branches, elementwise, estimate, moves, sums  # noqa: F401
from gradoracle.oracle.walk.core import ELEMENTWISE, Arithmetic, Walk
from gradoracle.oracle.walk.number import Number
from gradoracle.oracle.walk.products import ProductWalk

__all__ = ["ELEMENTWISE", "Arithmetic", "Number", "ProductWalk", "Walk"]
