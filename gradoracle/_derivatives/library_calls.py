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
def computes(callee: Jaxpr, rule: Callable[..., Any], tables: tuple[bytes, ...] = ()) -> bool:
    """Whether a rule and a call's jaxpr agree on one set of ordinary operands.

    `tables` holds the constant arrays that the call takes before the function's own arguments.
    """
    types = [var.aval for var in jax_compat.unpack(callee)[0].invars]

    def results(*operands: Array) -> list[Array]:
        result = rule(*operands[len(tables) :])
        return [] if result is NotImplemented else jax.tree.leaves(result)

    try:
        ours = jax.make_jaxpr(results)(*types)
    except (TypeError, ValueError):
        return False
    random = np.random.default_rng(0)
    # Integers are 1, since 0 is a special case of many functions.
    draws = [random.uniform(0.1, 0.9, t.shape) + (t.dtype.kind in "iu") for t in types]
    operands = [np.asarray(x, t.dtype) for x, t in zip(draws, types)]
    for k, (table, t) in enumerate(zip(tables, types)):
        operands[k] = np.frombuffer(table, t.dtype).reshape(t.shape)
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        interpreter = ErrorInterpreter(
            Arithmetic.of(FLOAT64), track_error=False, margins=defaultdict(float)
        )

        def run(jaxpr: Jaxpr) -> list[Any]:
            program, wide = flatten(jaxpr), list(map(widen, operands))
            narrow = any(x is not y for x, y in zip(operands, wide))
            if narrow and "while" in program.names():  # Such a loop may not take float64.
                return jax.core.eval_jaxpr(*jax_compat.unpack(jaxpr), *operands)
            found = replace(interpreter, branches={}).run(program, list(map(Tracked, wide)))
            return [y.value for y in found]

        got, wanted = run(ours), run(callee)
        return len(got) == len(wanted) and all(map(_close, got, wanted))


def _close(a: Array, b: Array) -> bool:
    x, y = np.asarray(a), np.asarray(b)
    if x.ndim and x.shape != y.shape:
        return False
    # The library's own value may be poor, or overflow. Another function differs by far more.
    return not np.any(abs(x - y) > 1e-3 * np.max(abs(y), initial=0.0))
