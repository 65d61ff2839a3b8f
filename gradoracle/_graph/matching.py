"""Match a pattern against an expression. Both are graphs of `Node`s.

With `x = Node()`, the pattern `op("sub", x, op("tanh", x))` matches a − tanh(a) for any a.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend.core import Literal


@dataclass(eq=False, repr=False)
class Node:
    """An operation on other nodes. In a pattern, a node without a name matches anything."""

    name: str | None = None
    operands: tuple["Node", ...] = ()
    params: dict[str, Any] = field(default_factory=dict)
    value: Any = None
    """In an expression, what the node stands for, such as a variable or an array."""
    where: Callable[["Node"], Any] = lambda node: True
    """In a pattern, a further condition. Matching never compares `params` by itself."""


Match = dict[Node, Node]
"""The node of the expression that each node of the pattern has matched."""


def op(name: str, *operands: Node, **options: Any) -> Node:
    """The pattern for one operation. The name "either" takes the first operand that matches."""
    return Node(name, operands, **options)


def match(pattern: Node, node: Node) -> Match | None:
    """Match a pattern. A node that it uses twice must match the same thing both times."""
    found: Match = {}
    return found if _fits(pattern, node, found) else None


def _fits(pattern: Node, node: Node, found: Match) -> bool:
    if pattern in found:
        a, b = found[pattern].value, node.value
        literals = isinstance(a, Literal) and isinstance(b, Literal)
        return np.array_equal(a.val, b.val, equal_nan=True) if literals else found[pattern] is node
    if pattern.name == "either":
        for option in pattern.operands:
            if _fits(option, node, trial := dict(found)):
                found.update(trial)
                return True
        return False
    found[pattern] = node
    if pattern.name and (pattern.name, len(pattern.operands)) != (node.name, len(node.operands)):
        return False
    pairs = zip(pattern.operands, node.operands)
    return pattern.where(node) and all(_fits(a, b, found) for a, b in pairs)
