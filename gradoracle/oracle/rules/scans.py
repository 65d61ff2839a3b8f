"""The running log-sum-exp, whose backward kernels take from the output as it was rounded."""

from jax import Array, lax

from gradoracle.oracle.markers import stored
from gradoracle.oracle.rules.elementary import logaddexp
from gradoracle.oracle.rules.registry import TEXTBOOK, Rule, rule, with_slopes

_from_output: Rule = with_slopes(
    logaddexp, lambda a, b, y: lax.exp(a - y), lambda a, b, y: lax.exp(b - y)
)
# Each term of the gradient is exp(xⱼ − yᵢ), even where i = j, and kernels add the two exponents last.
_through_exponent: Rule = with_slopes(lambda x: x, lambda x, _: lax.exp(stored(0 * x, x)))


@rule(TEXTBOOK, "cumlogsumexp")
def _running_logsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    return _through_exponent(
        lax.associative_scan(_from_output, _through_exponent(x), reverse, axis)
    )
