"""Keep memory from growing with every new shape and definition.

JAX keeps a trace of each of its own functions for every shape that it has seen, without limit.
`jax.clear_caches()` would free them, but it would also drop whatever the caller has compiled.
"""

from collections.abc import Hashable

from gradoracle._graph import jax_compat

LIMIT = 512
_seen: set[Hashable] = set()


def limit_caches(key: Hashable) -> None:
    """Note a definition or a set of shapes, and empty JAX's caches after `LIMIT` distinct ones."""
    _seen.add(key)
    if len(_seen) > LIMIT:
        _seen.clear()
        jax_compat.clear_library_caches()
