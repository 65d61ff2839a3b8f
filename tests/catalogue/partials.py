"""Partial derivatives of an mpmath function, from its values alone."""

import itertools
import math
from collections.abc import Callable, Sequence

from mpmath import mp

Orders = tuple[int, ...]
"""How often each argument is differentiated."""

UNDERFLOW = 1e-300
"""Derivatives below this are as good as 0: float64 is running out of digits."""
ROUNDING = 4 * 2.0**-53
"""How far an input may move, relatively, to explain an error at an ill-conditioned point."""
_STEP_BITS = 72


def multi_indices(count: int, order: int) -> list[Orders]:
    """Every partial derivative of `count` arguments, up to a total order."""
    return [k for k in itertools.product(range(order + 1), repeat=count) if sum(k) <= order]


def step(x: float) -> mp.mpf:
    """A step far below the distance to the next multiple of 1/2, where poles and kinks lie."""
    distance = abs(math.remainder(x, 0.5)) or (0.25 if x else 2.0**-40)
    return mp.ldexp(1, math.frexp(distance)[1] - _STEP_BITS)


def partials(
    function: Callable[..., mp.mpf], point: Sequence[float], order: int
) -> dict[Orders, mp.mpf]:
    """Forward differences, in as many bits as it takes for rounding to vanish from them."""
    steps, indices = [step(x) for x in point], multi_indices(len(point), order)
    volumes = {k: math.prod(h**n for h, n in zip(steps, k)) for k in indices}
    spans = [mp.mag(x / h) for x, h in zip(point, steps) if x]
    bits = order * (_STEP_BITS + 4) + 100 + max([_STEP_BITS, *spans]) - _STEP_BITS
    while True:
        with mp.workprec(bits):
            table = {
                k: mp.mpf(function(*(x + n * h for x, n, h in zip(point, k, steps))))
                for k in indices
            }
            noise = mp.ldexp(max(map(abs, table.values())), order + 8 - bits)
            for axis, level in itertools.product(range(len(point)), range(1, order + 1)):
                for k in reversed(indices):
                    if k[axis] >= level:
                        table[k] -= table[(*k[:axis], k[axis] - 1, *k[axis + 1 :])]
            found = {k: table[k] / volumes[k] for k in indices}
            if all(noise / volumes[k] < 1e-18 * (abs(found[k]) + UNDERFLOW) for k in indices):
                return found
        bits *= 2
