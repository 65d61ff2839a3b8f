"""Special functions, under the names of scipy.special."""

import math

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.scipy import special

from gradoracle._catalogue.arithmetic import binary
from gradoracle._catalogue.elementary import unary
from gradoracle._core.domains import Reals, Sample
from gradoracle._core.op import define
from gradoracle._derivatives.rules.registry import STABLE
from gradoracle._graph.jax_compat import new_primitive

_WITH_TAILS = Reals(special=(0.0, -9.0, 9.0))
_POSITIVE = Reals(0.2, 12.0, special=(1.0, 2.0), log=True)
_PROBABILITY = Reals(0.05, 0.95, special=(0.5,))
_BESSEL = Reals(-10.0, 10.0, special=(0.0, -8.0, 8.0))  # Libraries change their series at 8.
_GAMMA = Reals(0.2, 7.0, special=(1.0, 2.0, -0.5, -2.25), log=True)


def _erfcx_of_older_jax(x: Array) -> Array:
    """JAX 0.10.0 has no erfcx. A step of this name gets our own rule for it."""
    return _erfcx_step.bind(jnp.asarray(x, jnp.result_type(x, float)))


_erfcx_step: Primitive = new_primitive(
    "erfcx()", STABLE["erfcx()"], lambda x: x, lambda xs, axes: (_erfcx_step.bind(*xs), *axes)
)

erf = unary("erf", special.erf, _WITH_TAILS)
erfc = unary("erfc", special.erfc, _WITH_TAILS)
_erfcx = getattr(special, "erfcx", _erfcx_of_older_jax)
erfcx = unary("erfcx", _erfcx, Reals(-1.5, 6.0, special=(0.0, 30.0)))
erfinv = unary("erfinv", special.erfinv, Reals(-0.95, 0.95), "erf_inv")
ndtr = unary("ndtr", special.ndtr, _WITH_TAILS)
ndtri = unary("ndtri", special.ndtri, _PROBABILITY, "probit")
log_ndtr = unary("log_ndtr", special.log_ndtr, Reals(-4.0, 4.0, special=(0.0, -25.0, 9.0)))

gamma = unary("gamma", special.gamma, _GAMMA)
gammaln = unary("gammaln", special.gammaln, _GAMMA, "lgamma")
digamma = unary("digamma", special.digamma, _GAMMA, "psi")
beta = binary("beta", special.beta, _POSITIVE)
betaln = binary("betaln", special.betaln, Reals(0.2, 20.0, special=(1.0, 8.0), log=True), "lbeta")
gammainc = binary("gammainc", special.gammainc, _POSITIVE, "igamma")
gammaincc = binary("gammaincc", special.gammaincc, _POSITIVE, "igammac")
zeta = binary("zeta", special.zeta, [Reals(1.5, 6.0, (2.0,)), Reals(0.7, 6.0, (1.0,))])

i0 = unary("i0", special.i0, _BESSEL)
i0e = unary("i0e", special.i0e, _BESSEL)
i1 = unary("i1", special.i1, _BESSEL)
i1e = unary("i1e", special.i1e, _BESSEL)
spence = unary("spence", special.spence, Reals(0.1, 6.0, special=(0.5, 1.0, 1.5, 2.0), log=True))

entr = unary("entr", special.entr, _POSITIVE)
rel_entr = binary("rel_entr", special.rel_entr, _POSITIVE)
xlogy = binary("xlogy", special.xlogy, [Reals(), _POSITIVE])
xlog1py = binary("xlog1py", special.xlog1py, [Reals(), Reals(-0.8, 5.0)])


@define(domain=_PROBABILITY, samples=[Sample((41,)), Sample((41,), eps=0.25)], elementwise=True)
def logit(x: Array, *, eps: float | None = None) -> Array:
    """log(x / (1 − x)), with x first held between eps and 1 − eps."""
    return special.logit(x if eps is None else jnp.clip(x, eps, 1 - eps))


@define(
    domain=Reals(0.6, 12.0, special=(1.0, 2.0), log=True),
    samples=[Sample((41,)), Sample((41,), n=0), Sample((41,), n=2)],
    elementwise=True,
)
def polygamma(x: Array, *, n: int = 1) -> Array:
    """The nth derivative of digamma."""
    if n < 0:
        raise ValueError(f"n must be 0 or more, not {n}")
    return special.polygamma(n, x)


@define(
    domain=Reals(1.7, 12.0, special=(2.0,), log=True),
    samples=[Sample((41,)), Sample((41,), d=4)],
    aliases=["mvlgamma"],
    elementwise=True,
)
def multigammaln(x: Array, *, d: int = 2) -> Array:
    """d (d − 1) / 4 · log π + Σ gammaln(x − k / 2) over k < d."""
    if d < 1:
        raise ValueError(f"d must be 1 or more, not {d}")
    terms = [special.gammaln(x - k / 2) for k in range(1, d)]
    return sum(terms, special.gammaln(x)) + d * (d - 1) / 4 * math.log(math.pi)
