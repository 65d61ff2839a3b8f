"""Nest VJPs and JVPs to get every array that a case compares. A `Part` names one such array."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradoracle._core.case import Case, Part
from gradoracle._core.formats import has_format
from gradoracle._graph.types import Array, Type

Vector = Sequence[Array]
"""One array for each differentiated input, or for each output."""


@lru_cache(maxsize=256)
def wide_type(shape: tuple[int, ...], dtype: np.dtype) -> Type:
    """The type in which the reference holds an array: every floating dtype gets 64 bits."""
    if has_format(dtype):
        dtype = np.dtype(np.complex128 if dtype.kind == "c" else np.float64)
    return Type(shape, dtype)


def all_parts(
    formula: Callable[..., Vector],
    nested: Callable[..., Vector],
    case: Case,
    inputs: Vector,
    cotangents: Sequence[Vector],
    tangents: Sequence[Vector],
) -> list[Array]:
    """The arrays of a case's parts, in order. There is one cotangent or tangent for each order.

    `nested` is the same formula, written for reverse mode.
    """

    def function(varied: Vector, formula: Callable[..., Vector] = formula) -> Vector:
        given = dict(zip(case.wrt, varied))
        outputs = formula(*(given.get(i, x) for i, x in enumerate(inputs)))
        return [jnp.asarray(y, wide_type(y.shape, np.dtype(y.dtype)).dtype) for y in outputs]

    varied = [inputs[i] for i in case.wrt]
    if cotangents:
        backward = partial(function, formula=nested)
        parts = _reverse(backward, case, cotangents, varied, cotangents[0])[1]
    else:
        parts = _values(function(varied))
    for place, i in enumerate(case.wrt if tangents else ()):
        parts.update(_forward(function, place, i, tangents, varied)[1])
    return [parts[part] for part in case.parts()]


def _values(outputs: Vector) -> dict[Part, Array]:
    return {Part(0, "reverse", "value", output=k): y for k, y in enumerate(outputs)}


def _reverse(
    function: Callable, case: Case, cotangents: Sequence[Vector], varied: Vector, head: Vector
) -> Any:
    """The gradients of order `len(cotangents)`, and all parts up to that order.

    `head` is the outputs' cotangent. Orders above 1 are differentiated with respect to it too.
    """
    order = len(cotangents)
    convention = partial(jax.tree.map, jnp.conj) if case.conjugate else lambda tree: tree
    if order == 1:
        outputs, pull = jax.vjp(function, varied)
        (gradients,) = convention(pull(convention(head)))
        parts = _values(outputs)
    else:
        lower = partial(_reverse, function, case, cotangents[:-1])
        _, pull, parts = jax.vjp(lower, varied, head, has_aux=True)
        gradients, heads = convention(pull(convention(cotangents[-1])))
        parts.update(
            {Part(order, "reverse", "cotangent", output=k): g for k, g in enumerate(heads)}
        )
    parts.update({Part(order, "reverse", "input", i): g for i, g in zip(case.wrt, gradients)})
    return gradients, OrderedDict(parts)  # JAX would sort a plain dict, and parts have no order.


def _forward(
    function: Callable, place: int, wrt: int, tangents: Sequence[Vector], varied: Vector
) -> Any:
    """Nested JVPs, of which the first moves one input alone, and all parts up to that order."""
    order, parts = len(tangents), {}
    if order == 1:

        def along(x: Array) -> Vector:
            return function([*varied[:place], x, *varied[place + 1 :]])

        slopes = jax.jvp(along, (varied[place],), (tangents[0][place],))[1]
    else:
        lower = partial(_forward, function, place, wrt, tangents[:-1])
        _, slopes, parts = jax.jvp(lower, (varied,), (tangents[-1],), has_aux=True)
    parts.update({Part(order, "forward", "input", wrt, k): y for k, y in enumerate(slopes)})
    return slopes, OrderedDict(parts)
