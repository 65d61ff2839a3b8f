"""Primitives of our own, by which derivative rules tell the walk what JAX cannot express."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _primitive(name: str, implementation: Callable[..., Any], *, many: bool = False) -> Primitive:
    def abstract(*types: Any, **params: Any) -> Any:
        structs = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types]
        result = jax.eval_shape(partial(implementation, **params), *structs)
        return jax.tree.map(lambda r: jax.core.ShapedArray(r.shape, r.dtype), result)

    def batch(operands: Any, axes: Any, **params: Any) -> Any:
        result = jax.vmap(partial(implementation, **params), tuple(axes))(*operands)
        return result, [0] * len(result) if many else 0

    primitive = Primitive(name)
    primitive.multiple_results = many
    primitive.def_impl(implementation)
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, mlir.lower_fun(implementation, multiple_results=many))
    batching.primitive_batchers[primitive] = batch
    return primitive


def _frozen(*operands: Any) -> list[Array]:
    dtype = jnp.result_type(*operands)
    return [lax.stop_gradient(jnp.asarray(x, dtype)) for x in operands]


def compute_side(xp: Any, a: Any, b: Any) -> Any:
    """The sign of a − b, also for equal infinities."""
    return xp.where(a > b, 1.0, xp.where(a < b, -1.0, xp.where(a == b, 0.0, np.nan)))


def compute_share(xp: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Weights that split 1 evenly among the largest entries."""
    top = x == xp.max(x, axis=axes, keepdims=True, initial=-np.inf)
    return top / xp.sum(top, axis=axes, keepdims=True)


def compute_division(xp: Any, a: Any, b: Any, floor: bool) -> list[Any]:
    """The whole quotient and the exact remainder."""
    remainder = xp.remainder(a, b) if floor else xp.fmod(a, b)
    return [xp.round((a - remainder) / b), remainder]


_side = _primitive("side", lambda a, b, kink: compute_side(jnp, a, b).astype(a.dtype))
_share = _primitive("share", lambda x, axes: compute_share(jnp, x, axes).astype(x.dtype))
_division = _primitive("division", partial(compute_division, jnp), many=True)
_switch = _primitive("switch", lambda a, b, equal: a == b if equal else a > b)
_exact = _primitive("exact", lambda x: x)
_accumulated = _primitive("accumulated", lambda x: x)
_stored = _primitive("stored", lambda x, offset: x)
_atom = _primitive("atom", lambda *operands, atom: atom.on_device(*operands))
ad.deflinear2(_accumulated, lambda cotangent, _: [cotangent])
ad.defjvp(_stored, lambda tangent, x, offset: tangent, None)


def side(a: Any, b: Any, kink: str) -> Array:
    """1 where a > b, −1 where a < b, 0 at a tie: a kink that a kernel may take either way.

    Kinks with different names may be taken differently at the same operands.
    """
    return _side.bind(*_frozen(a, b), kink=kink)


def share(x: Array, axes: tuple[int, ...]) -> Array:
    """The gradient of a maximum over `axes`, which a kernel may split among ties as it likes."""
    return _share.bind(*_frozen(x), axes=tuple(axes))


def division(a: Any, b: Any, *, floor: bool) -> list[Array]:
    """The quotient and remainder of a by b, without derivatives: a jump that rounding can cross."""
    return _division.bind(*_frozen(a, b), floor=floor)


def above(a: Any, b: Any) -> Array:
    """a > b, to choose between formulas that agree there. Unlike `>`, this is no kink."""
    return _switch.bind(*_frozen(a, b), equal=False)


def equal(a: Any, b: Any) -> Array:
    """a == b, to choose between formulas that agree there. Unlike `==`, this is no kink."""
    return _switch.bind(*_frozen(a, b), equal=True)


def exact(x: Array) -> Array:
    """x, as a constant without error: for a shift or scale that cancels from the result."""
    return _exact.bind(*_frozen(x))


def accumulated(x: Array) -> Array:
    """x, stored once more in the accumulator's precision."""
    return _accumulated.bind(x)


def stored(x: Array, offset: Any) -> Array:
    """x, as a backward recovers it from the output x + offset, which was rounded when stored."""
    return _stored.bind(x, *_frozen(jnp.asarray(offset, x.dtype)))


@dataclass(frozen=True, eq=False)
class Atom:
    """An elementwise function that kernels get from a library, so that its inside is not walked.

    An atom has no derivative of its own: give it one with `rules.registry.with_slopes`.
    """

    host: Callable[..., Any]
    """The function on float64 NumPy arrays."""
    device: Callable[..., Any] | None = None
    """The same in jax.numpy. Without it, a device calls back to the host."""
    roundings: float = 2.0
    """The σ of a good library's result, in roundings of the accumulator's format."""
    absolute: float = 0.0
    """Below this magnitude, as beside a root, that error is absolute."""

    def __call__(self, *operands: Any) -> Array:
        return _atom.bind(*_frozen(*operands), atom=self)

    def on_device(self, *operands: Any) -> Array:
        """Evaluate on JAX arrays."""
        if self.device:
            return self.device(*operands)
        dtype = jnp.result_type(*operands)

        def call(*words: Any) -> np.ndarray:
            arrays = (np.ascontiguousarray(w).view(dtype) for w in words)
            with np.errstate(all="ignore"):
                return np.ascontiguousarray(self.host(*arrays), dtype).view(np.uint16)

        # Bits cross, not floats: a callback's thread has 64-bit types off, and would narrow them.
        words = [lax.bitcast_convert_type(x, np.uint16) for x in jnp.broadcast_arrays(*operands)]
        result = jax.ShapeDtypeStruct(words[0].shape, np.uint16)
        bits = jax.pure_callback(call, result, *words, vmap_method="broadcast_all")
        return lax.bitcast_convert_type(bits, dtype)
