"""A power of a root, such as norm(x)**2. At 0 it has a derivative, although the root has none."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._derivatives.rules.elementary import power
from gradoracle._graph.matching import Node
from gradoracle._graph.primitives import equal


def _constant(node: Node) -> float | None:
    while node.name in ("broadcast_in_dim", "convert_element_type"):
        node = node.operands[0]
    is_number = isinstance(node.value, np.ndarray) and node.value.ndim == 0
    return float(node.value) if is_number and node.value.dtype.kind in "fi" else None


def _exponent(node: Node) -> float | None:
    """The constant power to which a step raises its first operand, if that is what it does."""
    if node.name == "mul" and node.operands[0] is node.operands[1]:
        return 2.0
    if node.name == "pow":
        return _constant(node.operands[1])
    fixed: dict[Any, float] = {"square": 2.0, "sqrt": 0.5}
    return node.params["y"] if node.name == "integer_pow" else fixed.get(node.name)


def _as_root(node: Node) -> tuple[Array, float] | None:
    """u and q, if a step computes u**q for a q between 0 and 1."""
    values = [x.value for x in node.operands]
    if node.name == "abs" and jnp.iscomplexobj(values[0]):
        return lax.square(values[0].real) + lax.square(values[0].imag), 0.5
    if node.name == "hypot()" and len(values) == 2 and np.shape(values[0]) == np.shape(values[1]):
        return values[0] ** 2 + values[1] ** 2, 0.5
    q = _exponent(node)
    return (values[0], q) if q and 0 < q < 1 else None


def through_zero(node: Node, result: Any) -> Any:
    """A step's result. If it is a power of a root of u, then at 0 it is one power of u."""
    p = _exponent(node)
    if not p or p <= 1 or not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    root = _as_root(node.operands[0])
    if not root or p * root[1] < 1:
        return result
    at_zero = equal(node.operands[0].value, 0.0)
    direct = power(jnp.where(at_zero, root[0], 1.0), np.array(p * root[1]))
    return jnp.where(at_zero, direct.astype(result.dtype), result)
