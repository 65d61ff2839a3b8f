"""Primitives of our own, by which derivative rules tell the error interpreter what JAX cannot.

The error interpreter (see `_rounding`) runs a program and tracks σ, the size of each value's
rounding error. A kink is a point where the two sides have different slopes, as |x| has at 0.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from gradoracle._graph.jax_compat import new_primitive
from gradoracle._graph.types import Array, ArrayLike, Namespace, Type


def _common(*types: Type, **_: Any) -> Type:
    """The type of an elementwise result, given operands of one dtype."""
    return Type(np.broadcast_shapes(*(t.shape for t in types)), types[0].dtype)


def _detached(*operands: ArrayLike) -> list[jax.Array]:
    dtype = jnp.result_type(*operands)
    return [lax.stop_gradient(jnp.asarray(x, dtype)) for x in operands]


def compute_side(xp: Namespace, a: Array, b: Array) -> Array:
    """The sign of a − b, also for equal infinities."""
    return xp.where(a > b, 1.0, xp.where(a < b, -1.0, xp.where(a == b, 0.0, np.nan)))


def compute_share(xp: Namespace, x: Array, axes: tuple[int, ...]) -> Array:
    """Weights that split 1 evenly among the largest entries."""
    top = x == xp.max(x, axis=axes, keepdims=True, initial=-np.inf)
    return top / xp.sum(top, axis=axes, keepdims=True)


def compute_division(xp: Namespace, a: Array, b: Array, floor: bool) -> list[Array]:
    """The whole quotient and the exact remainder."""
    remainder = xp.remainder(a, b) if floor else xp.fmod(a, b)
    return [xp.round((a - remainder) / b), remainder]


_side = new_primitive("side", lambda a, b, kink: compute_side(jnp, a, b).astype(a.dtype), _common)
_share = new_primitive(
    "share", lambda x, axes: compute_share(jnp, x, axes).astype(x.dtype), _common
)
_division = new_primitive(
    "division", partial(compute_division, jnp), lambda a, b, floor: [_common(a, b)] * 2, many=True
)
_switch = new_primitive(
    "switch",
    lambda a, b, equal: a == b if equal else a > b,
    lambda a, b, equal: Type(_common(a, b).shape, bool),
)
_exact = new_primitive("exact", lambda x: x, _common)
_accumulated = new_primitive("accumulated", lambda x, extra: x, lambda x, extra: x)
_stored = new_primitive("stored", lambda x, offset: x, lambda x, offset: x)
_atom = new_primitive("atom", lambda *operands, atom: atom.on_device(*operands), _common)
ad.defjvp(_accumulated, lambda tangent, x, extra: tangent, None)
ad.defjvp(_stored, lambda tangent, x, offset: tangent, None)


def side(a: ArrayLike, b: ArrayLike, kink: str) -> jax.Array:
    """The sign of a − b. It marks a kink: at or near a tie, a kernel may take either side.

    `kink` is a name. At the same operands, a kernel may take two kinks differently.
    """
    return _side.bind(*_detached(a, b), kink=kink)


def share(x: Array, axes: tuple[int, ...]) -> jax.Array:
    """The gradient of a maximum over `axes`, which a kernel may split among ties as it likes."""
    return _share.bind(*_detached(x), axes=tuple(axes))


def division(a: ArrayLike, b: ArrayLike, *, floor: bool) -> list[jax.Array]:
    """The quotient and remainder of a by b, detached. Rounding may take a kernel across a jump."""
    return _division.bind(*_detached(a, b), floor=floor)


def above(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """a > b, to choose between formulas that agree there. Unlike `>`, this is no kink."""
    return _switch.bind(*_detached(a, b), equal=False)


def equal(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """a == b, to choose between formulas that agree there. Unlike `==`, this is no kink."""
    return _switch.bind(*_detached(a, b), equal=True)


def exact(x: Array) -> jax.Array:
    """x, detached and free of rounding error. Use it for a shift or scale that cancels later."""
    return _exact.bind(*_detached(x))


def accumulated(x: Array, extra: ArrayLike = 0.0) -> jax.Array:
    """x, with 1 + |extra| more roundings of the format in which a kernel sums, such as float32."""
    return _accumulated.bind(x, *_detached(jnp.asarray(extra, x.dtype)))


def stored(x: Array, offset: ArrayLike) -> jax.Array:
    """x, as a backward recovers it from the output x + offset, which was rounded when stored."""
    return _stored.bind(x, *_detached(jnp.asarray(offset, x.dtype)))


@dataclass(frozen=True, eq=False)
class Atom:
    """An elementwise library function, which the error interpreter counts as one rounded step.

    An atom has no derivative of its own: give it one with `rules.registry.with_slopes`.
    """

    host: Callable[..., Any]
    """The function on float64 NumPy arrays."""
    device: Callable[..., Any] | None = None
    """The same in jax.numpy. Without it, a device calls back to the host."""
    roundings: float = 2.0
    """The σ of a good library's result, as a multiple of one rounding in the accumulator."""
    absolute: float = 0.0
    """A smaller result than this, as beside a root, has the error of a result of this size."""

    def __call__(self, *operands: ArrayLike) -> jax.Array:
        return _atom.bind(*_detached(*operands), atom=self)

    def on_device(self, *operands: ArrayLike) -> jax.Array:
        """Evaluate on JAX arrays."""
        if self.device:
            return self.device(*operands)
        dtype = jnp.result_type(*operands)

        def call(*words: Array) -> np.ndarray:
            arrays = (np.ascontiguousarray(w).view(dtype) for w in words)
            with np.errstate(all="ignore"):
                return np.ascontiguousarray(self.host(*arrays), dtype).view(np.uint16)

        # Pass raw bits: the callback's thread has 64-bit types off, and would narrow floats.
        words = list(map(words_of, jnp.broadcast_arrays(*operands)))
        result = jax.ShapeDtypeStruct(words[0].shape, np.uint16)
        bits = jax.pure_callback(call, result, *words, vmap_method="broadcast_all")
        if dtype.kind != "c":
            return lax.bitcast_convert_type(bits, dtype)
        real = jnp.finfo(dtype).dtype
        return lax.complex(*(lax.bitcast_convert_type(w, real) for w in jnp.split(bits, 2, -1)))


def words_of(x: Array) -> jax.Array:
    """The bits of each number along a new last axis, in the order that they have in memory."""
    parts = (x.real, x.imag) if jnp.iscomplexobj(x) else (x,)
    return jnp.concatenate([lax.bitcast_convert_type(part, np.uint16) for part in parts], -1)
