"""Keep JAX's memory of shapes bounded.

JAX holds a trace of each of its own functions for every shape that it has met, without limit.
`jax.clear_caches()` would free them, but it would also drop whatever the caller has compiled.
"""

import gc
from collections.abc import Hashable
from typing import Any

import jax

LIMIT = 512
"""How many new definitions and shapes JAX may remember."""

_JITTED: Any = type(jax.jit(lambda: None))
_met: set[Hashable] = set()


def meet(novelty: Hashable) -> None:
    """Count what may add to JAX's caches, and empty them once there has been much."""
    _met.add(novelty)
    if len(_met) > LIMIT:
        _met.clear()
        # JAX keeps no list of its jitted functions, but each refers to its class. A list of all
        # objects would hold tuples that other threads are building, and make those threads raise.
        for found in gc.get_referrers(_JITTED):
            if type(found) is _JITTED and str(getattr(found, "__module__", "")).startswith("jax."):
                found.clear_cache()
