"""Whether a call that bears a library function's name still computes that function.

`jax.vmap` and `jax.grad` keep a call's name, while they move its axes or change its operands.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from gradoracle._core.formats import FLOAT64, widen
from gradoracle._graph import jax_compat
from gradoracle._graph.program import flatten
from gradoracle._graph.types import Array, Jaxpr
from gradoracle._rounding import Arithmetic, ErrorInterpreter, Tracked


@lru_cache(maxsize=256)
def computes(callee: Jaxpr, rule: Callable[..., Any]) -> bool:
    """Whether a rule and a call's jaxpr agree on one set of ordinary operands."""
    types = [var.aval for var in jax_compat.unpack(callee)[0].invars]

    def results(*operands: Array) -> list[Array]:
        result = rule(*operands)
        return [] if result is NotImplemented else jax.tree.leaves(result)

    try:
        ours = jax.make_jaxpr(results)(*types)
    except (TypeError, ValueError):
        return False
    random = np.random.default_rng(0)
    operands = [widen(random.uniform(0.1, 0.9, t.shape).astype(t.dtype)) for t in types]
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        interpreter = ErrorInterpreter(
            Arithmetic(FLOAT64), track_error=False, margins=defaultdict(float)
        )
        got, wanted = (
            replace(interpreter, branches={}).run(flatten(jaxpr), list(map(Tracked, operands)))
            for jaxpr in (ours, callee)
        )
        return len(got) == len(wanted) and all(map(_close, got, wanted))


def _close(a: Tracked, b: Tracked) -> bool:
    x, y = np.asarray(a.value), np.asarray(b.value)
    if x.ndim and x.shape != y.shape:
        return False
    # The library's own value may be poor, or overflow. Another function differs by far more.
    return not np.any(abs(x - y) > 1e-3 * np.max(abs(y), initial=0.0))
