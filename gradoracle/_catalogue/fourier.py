"""Discrete Fourier transforms."""

import jax.numpy as jnp
from jax import Array

from gradoracle._core.domains import Sample
from gradoracle._core.op import define

_LINES = [Sample((3, 8)), Sample((7, 2), axis=0, norm="ortho"), Sample((6,), n=9, norm="forward")]
_PLANES = [Sample((4, 6)), Sample((3, 2, 5), axes=(0, 2), norm="ortho")]


@define(samples=_LINES, complex=True)
def fft(x: Array, *, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Σⱼ xⱼ exp(−2πi jk / n)."""
    return jnp.fft.fft(x, n, axis, norm)


@define(samples=_LINES, complex=True)
def ifft(x: Array, *, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Σⱼ xⱼ exp(2πi jk / n) / n."""
    return jnp.fft.ifft(x, n, axis, norm)


@define(samples=_LINES)
def rfft(x: Array, *, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The first n // 2 + 1 terms of a real signal's fft."""
    return jnp.fft.rfft(x, n, axis, norm)


@define(samples=_LINES, complex=True)
def irfft(x: Array, *, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of rfft. Imaginary parts that no real signal's spectrum has are ignored."""
    return jnp.fft.irfft(x, n, axis, norm)


@define(samples=_PLANES, complex=True)
def fft2(x: Array, *, axes: tuple[int, int] = (-2, -1), norm: str | None = None) -> Array:
    """fft along two axes."""
    return jnp.fft.fft2(x, axes=axes, norm=norm)


@define(samples=_PLANES, complex=True)
def ifft2(x: Array, *, axes: tuple[int, int] = (-2, -1), norm: str | None = None) -> Array:
    """ifft along two axes."""
    return jnp.fft.ifft2(x, axes=axes, norm=norm)


@define(samples=_PLANES)
def rfft2(x: Array, *, axes: tuple[int, int] = (-2, -1), norm: str | None = None) -> Array:
    """rfft along the second of two axes, and fft along the first."""
    return jnp.fft.rfft2(x, axes=axes, norm=norm)
