"""Find where JAX's own settings narrow a function's matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax

_PRESETS = {"BF16_BF16": "bfloat16", "F16_F16": "float16", "TF32_TF32": "tf32"}


def float32_products(platform: str, precision: Any) -> str | None:
    """The narrower format, if any, that a float32 product has under its `precision` parameter."""
    text = str(precision).upper()
    for preset, name in _PRESETS.items():
        if preset in text:  # Presets of several passes are at least as accurate as TF32.
            return "tf32" if "_X" in text else name
    if "HIGHEST" in text or "F32_F32" in text or "F64" in text or platform == "cpu":
        return None
    return "bfloat16" if platform == "tpu" and "HIGH" not in text else "tf32"


def _precisions(traced: Any) -> Iterator[Any]:
    """The `precision` of every product in a jaxpr, and in the jaxprs inside it."""
    for equation in traced.eqns:
        product = equation.primitive.name in ("dot_general", "conv_general_dilated")
        if product and any(x.aval.dtype in ("float32", "complex64") for x in equation.invars):
            yield equation.params["precision"]
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from _precisions(inner)


def narrowings(derivative: Callable[[], Any], platform: str) -> list[tuple[str, str]]:
    """Trace a forward and a backward pass, and return what `Adapter.narrowings` does."""
    try:
        precisions = list(_precisions(jax.make_jaxpr(derivative)()))
    except Exception:  # A function that branches on values cannot be traced.
        precisions = [jax.default_matmul_precision.value]
    formats = {float32_products(platform, precision) for precision in precisions}
    return [
        (f"matmul={name}", f"JAX's matmul precision on {platform} allows {name}")
        for name in ("tf32", "float16", "bfloat16")
        if name in formats
    ]
