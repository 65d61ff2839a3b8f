"""Run a derivative's program in float64, and compute σ for every value on the way.

σ is the scale of the rounding error that a correct kernel may have. The way in is
`ErrorInterpreter.run`. Each primitive (a basic JAX operation, like an ATen operator) has a rule
that maps `Tracked` operands to `Tracked` results. The imports below register those rules.

The rules alone carry σ through an elementwise program. For any other, `SampledInterpreter` takes
only each step's own error from them, and measures what becomes of it.
"""

from gradoracle._rounding import boundary, control, estimate, library, moves, sums  # noqa: F401
from gradoracle._rounding.arithmetic import Arithmetic
from gradoracle._rounding.interpreter import ELEMENTWISE, ErrorInterpreter
from gradoracle._rounding.sampled import SampledInterpreter
from gradoracle._rounding.tracked import Tracked

__all__ = [
    "ELEMENTWISE",
    "Arithmetic",
    "ErrorInterpreter",
    "SampledInterpreter",
    "Tracked",
]
