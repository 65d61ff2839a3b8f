"""Send a rule's arrays to the host during the backward pass, wherever JAX runs that pass.

A tap is a step of the linearized program that passes tangents on. JAX transposes the one after a
rule, then the rule, and then the one before it, so the two see all that enters and leaves.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, partial_eval

from gradoracle._graph.jax_compat import new_primitive
from gradoracle._graph.primitives import words_of


def _pass_on(*operands: Any, places: tuple[int, ...], **_: Any) -> list[Any]:
    return [*operands[: len(places)], jnp.zeros((), np.float32)]


def _types(*types: Any, places: tuple[int, ...], **_: Any) -> list[Any]:
    return [*types[: len(places)], jax.core.ShapedArray((), np.float32)]


def _batch(operands: Sequence[Any], axes: Sequence[Any], places: Any, **_: Any) -> Any:
    return _pass_on(*operands, places=places), [*axes[: len(places)], None]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], places: Any, **_: Any) -> Any:
    link = ad.Zero(*_types(places=()))
    return _pass_on(*primals, places=places), [*tangents[: len(places)], link]


def _transpose(cotangents: Sequence[Any], *operands: Any, places: Any, report: Any) -> list[Any]:
    known = [x for x in operands[len(places) :] if not ad.is_undefined_primal(x)]
    report(known, {k: v for k, v in zip(places, cotangents) if type(v) is not ad.Zero})
    is_linear = [k < len(places) and ad.is_undefined_primal(x) for k, x in enumerate(operands)]
    return [cotangents[k] if own else None for k, own in enumerate(is_linear)]


def _without_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Let JAX drop unused tangents, whose steps may refuse to be transposed."""
    eqn = others[-1]  # JAX 0.12 passes the live inputs before it.
    if used[-1] and not any(used[:-1]):  # Without any tangent, it would not be transposed.
        used = [True, *used[1:]]
    read = [*used[:-1], *[any(used)] * (len(eqn.invars) - len(used) + 1)]
    return read, None if not any(used) else eqn.replace(
        invars=list(compress(eqn.invars, read)),
        outvars=list(compress(eqn.outvars, [*used[:-1], True])),
        params=eqn.params | {"places": tuple(compress(eqn.params["places"], used))},
    )


_tap = new_primitive("tap", _pass_on, _types, _batch, many=True)
_tap.def_abstract_eval(_types)
ad.primitive_jvps[_tap], ad.primitive_transposes[_tap] = _jvp, _transpose
partial_eval.dce_rules[_tap] = _without_unused


def tap(
    tangents: dict[int, Any], others: Sequence[Any], report: Callable[..., None]
) -> tuple[dict[int, Any], Any]:
    """The same tangents, and a zero that keeps this tap alive if a later one takes it.

    Transposing calls `report` with those of `others` that are values, and with the cotangents
    that are not known to be zero, under the keys of their tangents.
    """
    *passed, link = _tap.bind(*tangents.values(), *others, places=tuple(tangents), report=report)
    return dict(zip(tangents, passed)), link


def _as_numbers(x: Any) -> Any:
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def send(receive: Callable[[Any], None], tree: Any) -> None:
    """Call `receive` with a pytree's arrays in NumPy, each time that this line is executed."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = [_as_numbers(jnp.asarray(x)) for x in leaves]
    types = [(x.shape, np.dtype(x.dtype)) for x in leaves]

    def unpack(*arrays: Any) -> None:
        copies = (
            np.array(x).ravel().view(t).reshape(shape) for x, (shape, t) in zip(arrays, types)
        )
        receive(jax.tree.unflatten(structure, copies))

    # 64-bit numbers travel as bits, since the callback's thread may have those types off.
    jax.debug.callback(unpack, *(words_of(x) if x.dtype.itemsize > 4 else x for x in leaves))
