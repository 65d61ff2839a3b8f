"""Discrete Fourier transforms, as NumPy defines them.

`irfft` ignores the imaginary parts that no real signal's spectrum has.
"""

import jax.numpy as jnp
from jax import Array

from gradoracle._core.domains import Sample
from gradoracle._core.op import Op, define

_LINES = [Sample((3, 8)), Sample((7, 2), axis=0, norm="ortho"), Sample((6,), n=9, norm="forward")]
_PLANES = [Sample((4, 6)), Sample((3, 2, 5), axes=(0, 2), norm="ortho")]


def _along_one_axis(name: str, *, complex: bool) -> Op:
    def transform(
        x: Array, *, n: int | None = None, axis: int = -1, norm: str | None = None
    ) -> Array:
        return getattr(jnp.fft, name)(x, n, axis, norm)

    return define(name=name, samples=_LINES, complex=complex)(transform)


def _along_two_axes(name: str, *, complex: bool) -> Op:
    def transform(x: Array, *, axes: tuple[int, int] = (-2, -1), norm: str | None = None) -> Array:
        return getattr(jnp.fft, name)(x, axes=axes, norm=norm)

    return define(name=name, samples=_PLANES, complex=complex)(transform)


fft = _along_one_axis("fft", complex=True)
ifft = _along_one_axis("ifft", complex=True)
rfft = _along_one_axis("rfft", complex=False)
irfft = _along_one_axis("irfft", complex=True)
fft2 = _along_two_axes("fft2", complex=True)
ifft2 = _along_two_axes("ifft2", complex=True)
rfft2 = _along_two_axes("rfft2", complex=False)
