"""Run a derivative's program, and carry a rounding-error scale σ beside every value."""

from gradoracle._rounding import branches, elementwise, estimate, moves, sums  # noqa: F401
from gradoracle._rounding.interpreter import ELEMENTWISE, Arithmetic, ErrorInterpreter
from gradoracle._rounding.products import ProductInterpreter
from gradoracle._rounding.tracked import Tracked

__all__ = ["ELEMENTWISE", "Arithmetic", "ErrorInterpreter", "ProductInterpreter", "Tracked"]
