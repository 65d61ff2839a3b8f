"""`check_grads`, which takes the arguments of `jax.test_util.check_grads`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradoracle._api.arguments import read_whole
from gradoracle._api.gradcheck import gradcheck
from gradoracle._catalogue import resolve
from gradoracle._core.op import Untraceable
from gradoracle._core.report import GradientError, Report, Verdict


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Any = None,
    rtol: Any = None,
    eps: float | None = None,
) -> Report:
    """Check a JAX function's gradients. This is `gradcheck`, called as JAX's `check_grads` is.

    Where no reference can be made, as for a callback in float32, JAX's own check decides, and the
    report says so.

    Args:
        f: The function, called as `f(*args)`.
        args: Pytrees of arrays and numbers. Every floating leaf is differentiated.
        order: The highest derivative to check.
        modes: Any of "fwd", "rev" and "lin". A `custom_vjp` has only "rev".
        atol: As `rtol`.
        rtol: The error allowed to a solver that stops on a tolerance, if more than the usual.
            Nothing else needs one.
        eps: Only JAX's own check uses it.

    Returns:
        The passing `Report`.

    Raises:
        AssertionError: The check did not pass. Unless JAX's decided, it is a `GradientError`.

    Example:
        >>> import gradoracle, jax.numpy as jnp
        >>> gradoracle.check_grads(jnp.tanh, (jnp.linspace(-2, 2, 9),), order=2).ok
        True
    """
    __tracebackhide__ = True
    import jax

    from gradoracle._graph.jax_compat import jax_checks

    forward, reverse = "fwd" in modes or "lin" in modes, "rev" in modes
    if not (forward or reverse):
        raise ValueError(f"modes must hold 'fwd', 'rev' or 'lin', and not just {modes!r}")
    mode = "forward" if not reverse else "both" if forward else "reverse"
    args, order = tuple(args), max(read_whole("order", order, 0, None), 1)
    given = [t.values() if isinstance(t, Mapping) else [t] for t in (atol, rtol) if t]
    op = replace(resolve(f), _tolerance=max(map(max, given), default=0.0))
    # Take numbers as JAX does: outside 64-bit mode, float64 is float32.
    number = float | complex | np.generic | np.ndarray
    arrays = jax.tree.map(lambda x: jax.numpy.asarray(x) if isinstance(x, number) else x, args)
    if not reverse:  # A JVP rule also gives the value, which only reverse mode compares.
        jax_checks.check_close(jax.jvp(f, arrays, arrays)[0], f(*arrays), atol, rtol, "JVP primal")
    try:
        report = gradcheck(op, arrays, order=order, mode=mode, raise_exception=False)
    except Untraceable as error:
        report = Report(verdict=Verdict.PASS, op=op.name, framework="jax", order=order)
        reason = error.problem or str(error)
    else:
        if report.ok:
            return report
        passed = tuple(check for check in report.checks if check.verdict is Verdict.PASS)
        others = [check for check in report.checks if check not in passed]
        has_reference = any(check.order < 2 or check.checked for check in others)
        if has_reference or report.verdict is not Verdict.INCONCLUSIVE:
            raise GradientError(report)
        report = replace(report, verdict=Verdict.PASS, checks=passed, notes=())
        reason = f"order {others[0].order} has no reference here"
    jax_checks.check_grads(f, args, order, modes, atol, rtol, eps)
    return report._with_notes(f"JAX's own check_grads decided, because {reason}")
