"""Type aliases for arrays, and for the parts of a jaxpr (JAX's record of a traced function)."""

from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

Array: TypeAlias = np.ndarray | jax.Array
"""A NumPy array, or a JAX array, which may be a tracer."""
ArrayLike: TypeAlias = jax.typing.ArrayLike
"""An array or a scalar."""
Namespace: TypeAlias = ModuleType
"""The module `numpy` or `jax.numpy`. By convention a parameter of this type is called `xp`."""

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
"""A traced function. A closed jaxpr also holds the values of the constants that it uses."""
Equation: TypeAlias = core.JaxprEqn
"""One line of a jaxpr: a primitive operation applied to some variables."""
Var: TypeAlias = core.Var | core.Literal
"""An equation's operand: a variable, or a scalar that is written in place."""
Type: TypeAlias = jax.ShapeDtypeStruct
"""The shape and dtype of an array, without its values."""


def type_of(var: Any) -> Type:
    """The shape and dtype of a variable."""
    return Type(var.aval.shape, var.aval.dtype)
