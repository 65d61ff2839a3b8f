"""Linear algebra as a few primitives of our own, whose derivatives are those primitives again.

No factorisation's inner steps are differentiated, and the error interpreter bounds each as a whole.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from gradoracle._derivatives.rules.registry import STABLE, TEXTBOOK, rule
from gradoracle._graph import host, matrices
from gradoracle._graph.jax_compat import new_primitive
from gradoracle._graph.matrices import adjoint, lapack, transpose
from gradoracle._graph.primitives import equal
from gradoracle._graph.types import ArrayLike, Namespace, Type


def _primitive(name: str, compute: Callable[..., Any], type_of: Callable[..., Any]) -> Primitive:
    """A function of stacks of matrices, whose result has the shape and dtype `type_of` gives."""

    def batch(operands: Sequence[Array], axes: Any, **params: Any) -> tuple[Array, int]:
        size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
        stacks = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes)]
        return primitive.bind(*stacks, **params), 0

    primitive = new_primitive(name, partial(compute, jnp), lambda *ts, **_: type_of(*ts), batch)
    host.PRIMITIVES[name] = partial(compute, np)
    return primitive


def _transpose_in_second(primitive: Primitive, pull: Callable[..., Array]) -> None:
    """Give `pull(a, cotangent)` as the VJP of a primitive that is linear in its second operand."""
    ad.primitive_transposes[primitive] = lambda g, a, _, **p: [
        None,
        pull(a, ad.instantiate_zeros(g), **p),
    ]


def _inexact(a: Array) -> Array:
    return jnp.asarray(a, jnp.result_type(a, float))


def _is_square(a: Array) -> bool:
    return jnp.ndim(a) >= 2 and a.shape[-1] == a.shape[-2] > 0


def _mirrored(a: ArrayLike) -> Array:
    """The Hermitian matrix that LAPACK sees in the lower triangle of a.

    JAX's rules assume a Hermitian tangent, and so give a gradient to entries that are never read.
    """
    a, n = jnp.asarray(a), np.shape(a)[-1]
    both = jnp.where(np.tri(n, dtype=bool), a, adjoint(a))
    return jnp.where(np.eye(n, dtype=bool), a.real, both) if jnp.iscomplexobj(a) else both


@rule(STABLE, "cholesky", complex=True)
def _cholesky_rule(a: Array, **_: Any) -> Array:
    return lax.linalg.cholesky_p.bind(_mirrored(a))


# Linear systems.

_solve = _primitive("solve", lambda xp, a, b: lapack(xp, "solve", a, b), lambda _, b: b)
ad.defjvp2(
    _solve, lambda da, x, a, _: _solve.bind(a, -(da @ x)), lambda db, _, a, b: _solve.bind(a, db)
)
_transpose_in_second(_solve, lambda a, g: _solve.bind(transpose(a), g))


@rule(STABLE, "solve()", complex=True)
def _solve_rule(a: Array, b: Array) -> Array:
    if not _is_square(a):
        return NotImplemented
    if b.ndim == 1:
        return _solve_rule(a, b[:, None])[..., 0]
    dtype, batch = jnp.result_type(a, b, float), jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _solve.bind(*(jnp.broadcast_to(x, batch + x.shape[-2:]).astype(dtype) for x in (a, b)))


def _log_determinant(xp: Namespace, a: Array) -> Array:
    return xp.stack(lapack(xp, "slogdet", a), -1).astype(a.dtype)


_signed_log = _primitive("slogdet", _log_determinant, lambda a: Type((*a.shape[:-2], 2), a.dtype))


@jax.custom_jvp
def _slogdet(a: Array) -> tuple[Array, Array]:
    both = _signed_log.bind(a)
    return both[..., 0], both[..., 1].real


@_slogdet.defjvp
def _slogdet_jvp(primals: Sequence[Array], tangents: Any) -> Any:
    (a,), (da,) = primals, tangents
    sign, logarithm = _slogdet(a)
    slope = jnp.trace(_solve.bind(a, da), axis1=-2, axis2=-1)
    turn = 1j * slope.imag * sign if jnp.iscomplexobj(a) else jnp.zeros_like(sign)
    return (sign, logarithm), (turn, slope.real)


@rule(STABLE, "slogdet()", complex=True)
def _slogdet_rule(a: Array) -> Any:
    return _slogdet(_inexact(a)) if _is_square(a) else NotImplemented


# The determinant and the exponential.


def _gradient_primitive(name: str, compute: Callable[..., Any]) -> Primitive:
    """The gradient of a holomorphic scalar function at a, differentiated along t₁ … tₖ.

    Mixed derivatives are symmetric, so a derivative adds a direction and a transpose replaces one.
    """
    family = _primitive(name, compute, lambda a, *_: a)

    def jvp(primals: Sequence[Array], tangents: Any) -> tuple[Array, Array]:
        terms = [
            family.bind(*primals[:k], *primals[k + 1 :], t) if k else family.bind(*primals, t)
            for k, t in enumerate(tangents)
            if type(t) is not ad.Zero
        ]
        return family.bind(*primals), sum(terms[1:], terms[0])

    def pull(g: Array, *operands: Array) -> list[Any]:
        known = [x for x in operands if not ad.is_undefined_primal(x)]
        pulled = family.bind(*known, ad.instantiate_zeros(g))
        return [pulled if ad.is_undefined_primal(x) else None for x in operands]

    ad.primitive_jvps[family], ad.primitive_transposes[family] = jvp, pull
    return family


_cofactors = _gradient_primitive("cofactors", matrices.cofactors)
_exponential = _gradient_primitive("exponential", matrices.exponential)
_det = _primitive("det", matrices.determinant, lambda a: Type(a.shape[:-2], a.dtype))
ad.defjvp(_det, lambda da, a: jnp.sum(_cofactors.bind(a) * da, (-2, -1)))


@rule(STABLE, "det()", complex=True)
def _det_rule(a: Array) -> Array:
    return _det.bind(_inexact(a)) if _is_square(a) else NotImplemented


@rule(TEXTBOOK, "det()")
def _expanded_det(a: Array) -> Array:
    """Up to size 3, kernels multiply the determinant out, as JAX does."""
    return jnp.linalg.det(a) if _is_square(a) and a.shape[-1] in (2, 3) else NotImplemented


@rule(STABLE, "expm()", complex=True)
def _expm_rule(a: Array) -> ArrayLike:
    return transpose(_exponential.bind(_inexact(a))) if _is_square(a) else NotImplemented


# Eigenvalues and singular values. Their gradient is one step, U diag(g) Vᴴ, because it is
# determined wherever equal values have equal g, although U and V are not.

_rayleigh = _primitive(
    "rayleigh",
    matrices.rayleigh,
    lambda a, _: Type((*a.shape[:-2], min(a.shape[-2:])), np.finfo(a.dtype).dtype),
)
_recompose = _primitive("recompose", matrices.recompose, lambda a, _: a)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _decompose(a: Array, hermitian: bool) -> tuple[Any, ...]:
    if hermitian:
        v, w = lax.linalg.eigh(a, symmetrize_input=False)
        return v, w, v
    u, s, vh = lax.linalg.svd(a, full_matrices=False)
    return u, s, adjoint(vh)


def _reciprocal(x: Array, wanted: Any = True) -> Array:
    """1 / x where wanted, else 0. At 0 it is NaN: the pole may cancel, or it may not."""
    x = jnp.where(wanted, x, 1.0)
    return jnp.where(wanted, lax.integer_pow(x * jnp.where(equal(x, 0.0), np.nan, 1.0), -1), 0.0)


def _rotations(a: Array, da: Array, hermitian: bool) -> tuple[Array, Array, Array, Array]:
    """U and V of a = U diag(s) Vᴴ, and their derivatives along da."""
    u, s, v = _decompose(a, hermitian)
    inner, apart = adjoint(u) @ da @ v, ~np.eye(s.shape[-1], dtype=bool)
    common = _reciprocal(s[..., None, :] - s[..., None], apart) * (inner + adjoint(inner)) / 2
    if hermitian:
        dv = v @ common
        return v, v, dv, dv
    sums = _reciprocal(s[..., None, :] + s[..., None], apart | jnp.iscomplexobj(a))
    opposite = sums * (inner - adjoint(inner)) / 2
    du, dv = u @ (common + opposite), v @ (common - opposite)
    if a.shape[-2] > a.shape[-1]:
        du = du + (da @ v - u @ inner) * _reciprocal(s)[..., None, :]
    if a.shape[-2] < a.shape[-1]:
        dv = dv + (adjoint(da) @ u - v @ adjoint(inner)) * _reciprocal(s)[..., None, :]
    return u, v, du, dv


@_decompose.defjvp
def _decompose_jvp(hermitian: bool, primals: Sequence[Array], tangents: Any) -> Any:
    (a,), (da,) = primals, tangents
    _, _, du, dv = _rotations(a, da, hermitian)
    return _decompose(a, hermitian), (du, _rayleigh.bind(a, da, hermitian=hermitian), dv)


def _rayleigh_along_a(da: Array, a: Array, t: Array, *, hermitian: bool) -> Array:
    u, v, du, dv = _rotations(a, da, hermitian)
    return (jnp.sum(du.conj() * (t @ v), -2) + jnp.sum(dv.conj() * (adjoint(t) @ u), -2)).real


def _recompose_along_a(da: Array, a: Array, g: Array, *, hermitian: bool) -> Array:
    u, v, du, dv = _rotations(a, da, hermitian)
    return du @ adjoint(v * g[..., None, :]) + u * g[..., None, :] @ adjoint(dv)


ad.defjvp(_rayleigh, _rayleigh_along_a, lambda dt, a, _, **p: _rayleigh.bind(a, dt, **p))
ad.defjvp(_recompose, _recompose_along_a, lambda dg, a, _, **p: _recompose.bind(a, dg, **p))
_transpose_in_second(_rayleigh, lambda a, g, **p: _recompose.bind(a, g, **p).conj())
_transpose_in_second(_recompose, lambda a, t, **p: _rayleigh.bind(a, t.conj(), **p))


@rule(STABLE, "eigh", complex=True)
def _eigh_rule(a: Array, *, lower: bool, subset_by_index: Any, **_: Any) -> Any:
    if not a.size or subset_by_index not in (None, (0, a.shape[-1])):
        return NotImplemented
    return _decompose(_mirrored(a if lower else adjoint(a)), True)[:2]


@rule(STABLE, "svd", complex=True)
def _svd_rule(
    a: Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any
) -> Any:
    padded = compute_uv and full_matrices and not _is_square(a)
    if padded or not a.size or subset_by_index not in (None, (0, min(a.shape[-2:]))):
        return NotImplemented
    u, s, v = _decompose(jnp.asarray(a), False)
    return (s, u, adjoint(v)) if compute_uv else s
