"""A cast to float8 has no reference beyond that format's range: kernels saturate, or give NaN."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._core.formats import format_of, has_format
from gradoracle._derivatives.rules.registry import STABLE, nan_where, rule
from gradoracle._graph.primitives import above


@rule(STABLE, "convert_element_type")
def _cast(x: Array, *, new_dtype: np.dtype, **_: Any) -> Array:
    is_float8 = has_format(new_dtype) and new_dtype.itemsize == 1
    if not is_float8 or not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 1:
        return NotImplemented
    format = format_of(new_dtype)
    limit = format.largest * (1 + format.unit / 2)  # Up to here, it rounds to the largest number.
    return (x * nan_where(above(lax.abs(x), limit))).astype(new_dtype)
