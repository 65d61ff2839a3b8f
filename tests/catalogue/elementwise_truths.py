"""Each elementwise operator in mpmath, with the points at which it is hard to get right.

Kinks are left out, since they have no derivative, but not their neighbours.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mpmath import mp


class Truth(NamedTuple):
    """An operator at one choice of parameters."""

    function: Callable[..., Any]
    params: dict[str, Any]
    points: Sequence[tuple[Any, ...]]
    more: Sequence[tuple[Any, ...]]
    """The points that only the full tier visits."""


TRUTHS: dict[str, list[Truth]] = {}


def truth(name: str, function: Any, points: Any, more: Any = (), **params: Any) -> None:
    points, more = ([p if isinstance(p, tuple) else (p,) for p in ps] for ps in (points, more))
    TRUTHS.setdefault(name, []).append(Truth(function, params, points, more))


def both(*points: float) -> list[float]:
    return [x for point in points for x in (point, -point)]


def beside(*points: float) -> list[float]:
    return [x + sign * 1e-9 for x in points for sign in (-1, 1)]


def grid(*axes: Sequence[Any]) -> list[tuple[Any, ...]]:
    return list(itertools.product(*axes))


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x, beta=1):
    return mp.log1p(mp.exp(beta * x)) / beta


def cbrt(x):
    return mp.sign(x) * mp.cbrt(abs(x))


def trunc(x):
    return mp.sign(x) * mp.floor(abs(x))


def clip(x, low, high):
    return min(max(x, -mp.inf if low is None else low), mp.inf if high is None else high)


def elu(x, alpha=1):
    return x if x > 0 else alpha * mp.expm1(x)


def cancelling(function):
    """`function` in enough extra bits for a difference that vanishes like x³."""

    def careful(x):
        with mp.extraprec(2 * max(0, -mp.mag(x)) if x else 0):
            return function(x)

    return careful


def gelu(x, approximate):
    if approximate == "none":
        return x * mp.ncdf(x)
    return x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def ndtri(p):
    with mp.extraprec(-mp.mag(p)):
        return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def log_ndtr(x):
    return mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x))


def erfcx(x):
    with mp.extraprec(2 * max(0, mp.mag(x))):
        return mp.exp(x * x) * mp.erfc(x)


def gammaln(x):
    return mp.loggamma(x).real


def betaln(a, b):
    with mp.extraprec(10 + max(0, mp.mag(a), mp.mag(b))):
        return gammaln(a) + gammaln(b) - gammaln(a + b)


def polygamma(x, n):
    if x > 0:
        return mp.psi(n, x)
    whole = int(mp.ceil(-x))
    poles = mp.fsum((x + k) ** -(n + 1) for k in range(whole))
    return mp.psi(n, x + whole) - (-1) ** n * mp.factorial(n) * poles


def spence(x):
    """Li₂(1 − x), by identities that keep mpmath's series short."""
    if x > 2:
        return -spence(1 / x) - mp.log(x) ** 2 / 2
    if x > 1:
        return -mp.polylog(2, 1 - 1 / x) - mp.log(x) ** 2 / 2
    if x < 0.5:
        return mp.pi**2 / 6 - mp.log(x) * mp.log1p(-x) - mp.polylog(2, x)
    return mp.polylog(2, 1 - x)


def logit(x, eps=None):
    x = x if eps is None else clip(x, eps, 1 - eps)
    return 2 * mp.atanh(2 * x - 1) if x > 0.25 else mp.log(x) - mp.log1p(-x)


def multigammaln(x, d):
    return d * (d - 1) * mp.log(mp.pi) / 4 + mp.fsum(gammaln(x - k / 2) for k in range(d))


EDGE = 1 - 2.0**-40
OFF_ZERO = both(1e-20, 0.3, 1.7)
SMALL = [0.0, *OFF_ZERO]
TAILS = both(25.0, 45.0)
FAR = both(1e-170, 1e-9, 1e-4, 8.0, 17.0, 40.5, 300.0, 700.0)
HUGE = both(1e9, 1e70, 1e170)
POSITIVE = [1e-20, 0.3, 1.0, 1 + 1e-9, 7.0, 1e20]
EXTREME = [1e-300, 1e-170, 1e-70, EDGE, 1e70, 1e170, 1e300]
WITHIN_ONE = [0.0, *both(1e-20, 0.3, EDGE)]
STEPS = [*beside(-1.0, 0.0, 0.5, 2.0), 0.3, -1.7]

# Elementary functions

for _name in ("sin", "cos", "tan"):
    truth(_name, getattr(mp, _name), [*SMALL, 1.5707963, 3.14159265, 1e9], FAR + HUGE)
for _name in ("sinh", "cosh", "exp", "expm1"):
    truth(_name, getattr(mp, _name), SMALL + TAILS, FAR)
truth("exp2", lambda x: 2**x, SMALL + TAILS, FAR + both(990.0))
truth("tanh", mp.tanh, SMALL + TAILS, FAR + both(1e9))
for _name in ("sin", "cos", "tanh"):
    truth(f"arc{_name}", getattr(mp, f"a{_name}"), WITHIN_ONE, both(1e-170, 1e-9, 1 - 2.0**-50))
for _name in ("tan", "sinh"):
    truth(f"arc{_name}", getattr(mp, f"a{_name}"), SMALL + both(1.0, 1e170), FAR + HUGE)
truth("arccosh", mp.acosh, [1 + 2.0**-40, 1.01, 2.0, 1e9, 1e170], [1e70, 1e300])
truth("log", mp.log, POSITIVE, EXTREME)
truth("log2", lambda x: mp.log(x, 2), POSITIVE, EXTREME)
truth("log10", mp.log10, POSITIVE, EXTREME)
truth("log1p", mp.log1p, [*WITHIN_ONE, 1e20], EXTREME)
truth("sqrt", mp.sqrt, POSITIVE, EXTREME)
truth("rsqrt", lambda x: 1 / mp.sqrt(x), POSITIVE, EXTREME)
truth("cbrt", cbrt, both(*POSITIVE), both(*EXTREME))
truth("rcbrt", lambda x: 1 / cbrt(x), both(*POSITIVE), both(*EXTREME))
truth("reciprocal", lambda x: 1 / x, both(*POSITIVE), both(*EXTREME))
truth("square", lambda x: x * x, SMALL, FAR + HUGE)
truth("negative", lambda x: -x, SMALL, HUGE)
truth("abs", abs, OFF_ZERO, FAR + HUGE)
truth("sign", mp.sign, OFF_ZERO, FAR + HUGE)
truth("radians", mp.radians, SMALL, HUGE)
truth("degrees", mp.degrees, SMALL, HUGE)
truth(
    "sinc",
    mp.sincpi,
    [*SMALL, 1e-9, 1.0, -2.0, 1e9 + 0.3],
    [*FAR, *beside(*(k / 6.283185307179586 for k in range(1, 6)))],
)
truth("floor", mp.floor, STEPS)
truth("ceil", mp.ceil, STEPS)
truth("trunc", trunc, STEPS)
truth("round", mp.nint, STEPS)
truth("frac", lambda x: x - trunc(x), STEPS)
for _low, _high in ((-1.0, 1.0), (0.0, None), (None, 0.5)):
    _points = beside(-1.0, 0.0, 0.5, 1.0)
    truth("clip", lambda x, min, max: clip(x, min, max), _points, HUGE, min=_low, max=_high)

# Arithmetic

UNEQUAL = [(0.3, -1.7), (-2.2, 0.7), (1.0, 1 + 1e-9), (1e-20, -1e20)]
PAIRS = [*UNEQUAL, (1.0, 1.0), (0.0, 1.3), (-0.7, -0.7)]
SCALES = grid([1e-70, -1e-9, 1.3, 1e9, -1e70], [-1e-70, 1e-9, -0.7, 1e70])
OUT_OF_RANGE = [(1e170, 3e170), (-1e-170, 3e-170), (1e170, 1.0), (1.0, 1e170)]
TRIPLES = [(0.3, -1.7, 0.6), (0.0, 1.0, 1.0), (1e-20, 1e20, -3.0)]
REMAINDERS = [*grid([-7.3, 0.2, 6 + 1e-9], [-2.0, 0.75]), (0.8396868, 0.0020733008)]
GAPS = [(0.0, 0.0), (45.0, 0.0), (-700.0, -730.0), (1e-20, 0.0)]

truth("add", lambda a, b: a + b, PAIRS, SCALES)
truth("subtract", lambda a, b: a - b, PAIRS, SCALES)
truth("multiply", lambda a, b: a * b, PAIRS, SCALES)
truth("divide", lambda a, b: a / b, PAIRS, SCALES + OUT_OF_RANGE)
truth(
    "power",
    lambda a, b: a**b,
    [(2.0, 0.0), (1.0, 1.0), (0.3, 2.0), (1.7, -2.5), (1e-20, 0.5)],
    grid([1e-20, 1.0, 1 + 1e-9, 1e20], [-3.3, 0.0, 1e-20, 1.0, 3.0]),
)
truth("mod", lambda a, b: a - mp.floor(a / b) * b, REMAINDERS)
truth("fmod", lambda a, b: a - trunc(a / b) * b, REMAINDERS)
for _name, _function in {"maximum": max, "minimum": min, "fmax": max, "fmin": min}.items():
    truth(_name, _function, UNEQUAL, SCALES)
truth("copysign", lambda a, b: abs(a) * mp.sign(b), UNEQUAL, SCALES)
truth("arctan2", mp.atan2, [*PAIRS, (1.3, 0.0), (1e-20, -1.0)], SCALES + OUT_OF_RANGE)
truth("hypot", mp.hypot, [*PAIRS, (1.3, 0.0)], SCALES + OUT_OF_RANGE)
for _name, _base in (("logaddexp", mp.e), ("logaddexp2", 2)):
    truth(
        _name,
        lambda a, b, base=_base: (
            a + softplus(b - a, mp.log(base)) if a > b else b + softplus(a - b, mp.log(base))
        ),
        [*PAIRS[:3], *PAIRS[4:], *GAPS],
        [(1e9, 1e9), (-600.0, 0.0), (900.0, 905.0)],
    )
truth("ldexp", mp.ldexp, grid([0.0, -1.7, 1e-20], [-40, 0, 3]), [(1e-300, 990), (1e300, -990)])
truth("lerp", lambda a, b, weight: (1 - weight) * a + weight * b, TRIPLES)
truth("addcmul", lambda x, a, b, value: x + value * a * b, TRIPLES, value=-0.3)
truth("addcdiv", lambda x, a, b, value: x + value * a / b, TRIPLES, value=-0.3)

# Activations

for _name, _function in {
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: -softplus(-x),
    "softplus": softplus,
    "silu": lambda x: x * sigmoid(x),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "mish": lambda x: x * mp.tanh(softplus(x)),
    "tanhshrink": cancelling(lambda x: x - mp.tanh(x)),
}.items():
    truth(_name, _function, SMALL + TAILS, FAR + both(1e9, *beside(1.0)))
truth("softplus", softplus, SMALL + TAILS, FAR, beta=2.5)
for _form in ("none", "tanh"):
    truth("gelu", gelu, SMALL + both(7.0, 20.0), FAR + both(1e9), approximate=_form)
for _b in (4.0, 0.3):
    truth(
        "squareplus",
        lambda x, b: (x + mp.sqrt(x * x + b)) / 2 if x > 0 else b / (mp.sqrt(x * x + b) - x) / 2,
        SMALL + both(1e9),
        FAR + HUGE,
        b=_b,
    )
SELU = ("1.0507009873554804934193349852946", "1.6732632423543772848170429916717")
truth("selu", lambda x: mp.mpf(SELU[0]) * elu(x, mp.mpf(SELU[1])), OFF_ZERO + TAILS, FAR + HUGE)
for _alpha in (1.0, 0.3):
    truth("elu", elu, OFF_ZERO + TAILS, FAR + HUGE, alpha=_alpha)
    truth("celu", lambda x, alpha: alpha * elu(x / alpha), OFF_ZERO + TAILS, FAR, alpha=_alpha)
truth("softsign", lambda x: x / (1 + abs(x)), OFF_ZERO + both(1e9), FAR + HUGE)
for _name, _function, _kinks, _params in [
    ("relu", lambda x: max(x, 0), [0], {}),
    ("relu6", lambda x: clip(x, 0, 6), [0, 6], {}),
    ("squared_relu", lambda x: max(x, 0) ** 2, [0], {}),
    (
        "leaky_relu",
        lambda x, negative_slope: max(x, negative_slope * x),
        [0],
        {"negative_slope": 0.2},
    ),
    ("hardsigmoid", lambda x: clip(x / 6 + 0.5, 0, 1), [-3, 0, 3], {}),
    ("hardswish", lambda x: x * clip(x / 6 + 0.5, 0, 1), [-3, 0, 3], {}),
    ("hardtanh", lambda x: clip(x, -1, 1), [-1, 1], {}),
    ("hardtanh", lambda x, max_val: clip(x, -1, max_val), [-1, 2], {"max_val": 2.0}),
    ("hardshrink", lambda x, lambd: x * (abs(x) > lambd), [-1.5, 1.5], {"lambd": 1.5}),
    ("softshrink", lambda x, lambd: x - clip(x, -lambd, lambd), [-1.5, 1.5], {"lambd": 1.5}),
    ("threshold", lambda x, value: x if x > 1 else value, [1], {"value": 2.0}),
    ("sparse_plus", lambda x: x if x > 1 else max(x + 1, 0) ** 2 / 4, [-1, 1], {}),
    ("sparse_sigmoid", lambda x: clip((x + 1) / 2, 0, 1), [-1, 1], {}),
]:
    truth(_name, _function, OFF_ZERO + beside(*_kinks), FAR + HUGE, **_params)
truth("prelu", lambda x, weight: x if x > 0 else weight * x, grid(OFF_ZERO, [0.25]))

# Special functions

NORMAL = [*both(1e-170, 1e-9, 1.0, 13.0, 26.0, 37.0, 1e9), *both(*beside(0.75, 1.5))]
GAMMA = [1e-20, 0.6, 1.0, 2.0, 30.0, -0.5, -2.25, -1 - 1e-9]
GAMMA_FAR = [-1e-20, 1.4616321449683622, 1 + 1e-9, 150.0, -30.7, -120.1]
BESSEL = both(1e-20, 1.7, 8.0, 100.0)
BESSEL_FAR = [*both(1e-170, 1e-9, 1e-3, 20.0, 700.0), *beside(8.0, 32.0, 34.0, 36.0, 38.0, 40.0)]
SHAPES = [(0.3, 1.7), (2.0, 2.0), (8.0, 1e-3)]
PROBABILITIES = [1e-20, 0.1, 0.5, 0.5 + 1e-9, EDGE]
WEIGHTS = grid([0.0, -1.7], [1e-20, 1.0, 7.0])

for _name, _function in {"erf": mp.erf, "erfc": mp.erfc, "ndtr": mp.ncdf}.items():
    truth(_name, _function, SMALL + both(9.0), NORMAL)
truth("erfcx", erfcx, [*SMALL, -9.0, 30.0, 1e9], [*(x for x in NORMAL if x > -27), 1e70])
truth("log_ndtr", log_ndtr, SMALL + both(9.0, 25.0), [*NORMAL, -1e4, *beside(-20.0, -1.06066, 8.0)])
truth("erfinv", mp.erfinv, WITHIN_ONE, both(1e-170, 1e-9, 0.999, 1 - 2.0**-50))
truth("ndtri", ndtri, PROBABILITIES, [1e-70, *beside(0.1353352832366127, 0.8646647167633873)])
truth("gamma", mp.gamma, GAMMA, GAMMA_FAR)
truth("gammaln", gammaln, GAMMA, [*GAMMA_FAR, 1e9, 1e70])
truth("digamma", lambda x: polygamma(x, 0), GAMMA, [*GAMMA_FAR, 1e9, 1e70])
truth("polygamma", polygamma, [1e-20, 1.0, 30.0, -2.25], [*GAMMA, *GAMMA_FAR, 1e9], n=1)
truth("polygamma", polygamma, [0.6, -0.5], [*GAMMA, *GAMMA_FAR, 1e9], n=4)
truth("multigammaln", multigammaln, [1 + 1e-9, 2.0, 30.0], [1e9], d=3)
truth(
    "betaln",
    betaln,
    [*SHAPES, (0.5, 1e9), (8.0, 8.0)],
    [*grid([1e-20, 1.0, 7.9, 1e5], [1e-9, 1.0, 8.1, 1e20]), (-0.3, 2.0), (-2.5, -1.2)],
)
truth(
    "beta",
    mp.beta,
    SHAPES,
    [*grid([1e-20, 1.0, 7.9], [1e-9, 8.1, 300.0, 1e9]), (-0.3, 2.0), (-2.5, -1.2)],
)
TAIL_SHAPES = [*grid([1e-9, 0.5, 1.0, 25.0], [1e-9, 1.0, 2.0, 26.0, 300.0]), (400.0, 390.0)]
truth("gammainc", lambda a, x: mp.gammainc(a, 0, x, regularized=True), SHAPES, TAIL_SHAPES)
truth("gammaincc", lambda a, x: mp.gammainc(a, x, regularized=True), SHAPES, TAIL_SHAPES)
truth(
    "zeta",
    mp.zeta,
    [(2.0, 0.3)],
    [*grid([1 + 1e-9, 3.5, 40.0], [1e-3, 1.0, 20.3]), (2.5, 1e9 + 0.5)],
)
truth("i0", lambda x: mp.besseli(0, x), [0.0, *BESSEL], BESSEL_FAR)
truth("i1", lambda x: mp.besseli(1, x), [0.0, *BESSEL], BESSEL_FAR)
truth("i0e", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), BESSEL, BESSEL_FAR + both(1e9, 1e70))
truth("i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), BESSEL, BESSEL_FAR + both(1e9, 1e70))
truth("spence", spence, [*POSITIVE, 0.5, 1.5, 2.0], [*EXTREME, 0.55, 0.6, 0.7, 3.4, 4.9, 6.3])
truth("logit", logit, PROBABILITIES, [1e-70, 1e-300, 0.3, 0.65])
truth("logit", logit, beside(0.25, 0.5, 0.75), eps=0.25)
truth("entr", lambda x: -x * mp.log(x), POSITIVE, [*EXTREME, 0.36787944117144233])
truth("xlogy", lambda x, y: x * mp.log(y), WEIGHTS, grid([1e-70, 1e70], [1e-70, EDGE, 1e70]))
truth("xlog1py", lambda x, y: x * mp.log1p(y), WEIGHTS, grid([1e-70, 3.0], [-EDGE, 0.0, 1e70]))
truth(
    "rel_entr",
    lambda p, q: p * mp.log(p / q),
    [*SHAPES, (1e9, 1e9 + 1)],
    grid([1e-70, 0.4, 1e70], [1e-70, 0.4, 1e70]),
)
