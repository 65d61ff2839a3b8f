"""Keep memory flat under ever new shapes and definitions.

JAX holds a trace of each of its own functions for every shape that it has met, without limit.
`jax.clear_caches()` would free them, but it would also drop whatever the caller has compiled.
"""

import gc
import sys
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
        _clear()


def _clear() -> None:
    # JAX 0.10 also notes each function's shapes in a table that nothing public empties.
    notes = getattr(sys.modules.get("jax._src.pjit"), "_seen_qdds", {})
    # JAX keeps no list of its jitted functions, but each refers to its class. A list of all
    # objects would hold tuples that other threads are building, and make those threads raise.
    for found in gc.get_referrers(_JITTED):
        if type(found) is _JITTED and str(getattr(found, "__module__", "")).startswith("jax."):
            found.clear_cache()
            notes.get(getattr(found, "__wrapped__", found), {}).clear()
