"""Taking complex numbers apart, and putting them together."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._core.domains import Reals, Sample
from gradoracle._core.op import Op, define


def _off_the_axis(x: np.ndarray) -> list[np.ndarray]:
    return [x if x.dtype.kind == "c" else x * np.exp(1j * np.cos(5 * x))]


# If a real dtype is asked for, these samples are still complex, at that dtype's precision.
_SAMPLES = [Sample(shape, prepare=_off_the_axis) for shape in ((5, 7), ())]
_PAIRS = [Sample((5, 7), (5, 7)), Sample((3, 1), (4,))]
_NONZERO = Reals(0.25, 4.0, special=(), log=True, signed=True)


def _of_complex(name: str, function: Callable[[Array], Array], *aliases: str) -> Op:
    decorate = define(name=name, domain=_NONZERO, samples=_SAMPLES, aliases=aliases, complex=True)
    return decorate(lambda z: function(z))


real = _of_complex("real", jnp.real)
imag = _of_complex("imag", jnp.imag)
conj = _of_complex("conj", jnp.conj, "conjugate")
angle = _of_complex("angle", jnp.angle)


@define(name="complex", samples=_PAIRS)
def from_parts(real: Array, imag: Array) -> Array:
    """real + i · imag."""
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@jax.custom_jvp
def _polar_from_output(radius: Array, angle: Array) -> Array:
    return radius * jnp.exp(1j * angle)


_polar_from_output.defjvps(lambda t, z, *_: t * z / abs(z), lambda t, z, *_: t * z * 1j)


@define(
    domain=[Reals(0.25, 4.0, special=(), log=True), Reals()],
    samples=_PAIRS,
    formulas=[_polar_from_output],
)
def polar(radius: Array, angle: Array) -> Array:
    """radius · exp(i · angle)."""
    return radius * jnp.exp(1j * angle)
