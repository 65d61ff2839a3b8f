"""Special functions outside the catalogue, which JAX sums in loops: SciPy gives their values.

Derivatives in the parameters of a hypergeometric function are NaN, which means no reference.
"""

import numpy as np
import scipy.special
from jax import lax

from gradoracle._derivatives.rules.elementary import quotient
from gradoracle._derivatives.rules.families import from_library
from gradoracle._derivatives.rules.registry import STABLE, Rule, undetermined, with_slopes


def _checked_hyp2f1(a: np.ndarray, b: np.ndarray, c: np.ndarray, x: np.ndarray) -> np.ndarray:
    """SciPy's loses digits at large parameters. It is NaN where it misses its own equation."""
    f0, f1, f2 = (scipy.special.hyp2f1(a + k, b + k, c + k, x) for k in range(3))
    terms = [x * (1 - x) * (a + 1) * (b + 1) / (c + 1) * f2, (c - (a + b + 1) * x) * f1, -c * f0]
    return np.where(abs(sum(terms)) > 1e-12 * abs(c * f0), np.nan, f0)


expi = with_slopes(from_library(scipy.special.expi), lambda x, _: quotient(lax.exp(x), x))
exp1 = with_slopes(from_library(scipy.special.exp1), lambda x, _: -quotient(lax.exp(-x), x))
hyp1f1: Rule = with_slopes(
    from_library(scipy.special.hyp1f1, 64.0),
    *[undetermined] * 2,
    lambda a, b, x, _: a / b * hyp1f1(a + 1, b + 1, x),
)
hyp2f1: Rule = with_slopes(
    from_library(_checked_hyp2f1, 64.0),
    *[undetermined] * 3,
    lambda a, b, c, x, _: a * b / c * hyp2f1(a + 1, b + 1, c + 1, x),
)

STABLE.update({"exp1()": exp1, "expi()": expi, "hyp1f1()": hyp1f1, "hyp2f1()": hyp2f1})
