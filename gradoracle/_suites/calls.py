"""Check a caught call, and answer as the framework's checker would."""

import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import gradoracle
from gradoracle._core.report import FAILURES, GradientError, Report, first_line
from gradoracle._suites.redirect import CaughtCall

LEFT, REFUSED = "left to the framework", "refused"


class CallOutcome(NamedTuple):
    """What became of a call, or of its repetition in a `dtype`."""

    status: str
    """A verdict, `LEFT` or `REFUSED`."""
    reason: str = ""
    dtype: str = ""


def answer(call: CaughtCall, dtypes: Sequence[str], record: Callable[[CallOutcome], None]) -> Any:
    """Check a call, and repeat it in `dtypes` if it is in float64."""
    __tracebackhide__ = True
    result = check(call)
    if isinstance(result, Exception) or not (result.ok or result.verdict in FAILURES):
        record(CallOutcome(LEFT, reason_of(result)))
        return call.run()
    record(CallOutcome(result.verdict.value, reason_of(result)))
    if not result.ok:
        return _fail(call, [result], _own_opinion(call))
    failures = []
    for dtype in dtypes:
        if (repeated := _repeat(call, dtype)) is None:
            continue
        if isinstance(repeated, Exception):
            lacks_reference = getattr(repeated, "problem", None)
            status = "inconclusive" if lacks_reference else REFUSED
            record(CallOutcome(status, reason_of(repeated), dtype))
        elif repeated.ok and repeated.power is None and result.power is not None:
            record(CallOutcome("inconclusive", "no gradient reaches the converted inputs", dtype))
        else:
            status = REFUSED if repeated.verdict == "unsupported" else repeated.verdict.value
            record(CallOutcome(status, reason_of(repeated), dtype))
            if repeated.verdict in FAILURES:
                failures.append(repeated)
    if failures:
        return _fail(call, failures, "The call passes in float64; --gradoracle-dtypes repeated it.")
    return None if _is_jax(call) else True


def check(call: CaughtCall) -> Report | Exception:
    """The report of gradoracle's function of the same name, or the exception that it raised."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A suite may turn warnings into errors.
            arguments = {k: x for k, x in call.arguments.items() if k != "raise_exception"}
            if hasattr(module := arguments.get("func"), "named_parameters"):
                arguments["func"] = _as_function(module)
            return getattr(gradoracle, call.checker.__name__)(**arguments)
    except GradientError as error:
        return error.report
    except Exception as error:
        return error


def _as_function(module: Any) -> Callable[..., Any]:
    """PyTorch's checker leaves a module's parameters alone, and a test may count on that."""

    def function(*inputs: Any) -> Any:
        return module(*inputs)

    function.__name__ = type(module).__name__
    return function


def reason_of(result: Report | Exception) -> str:
    """Why a check did not pass, on one line."""
    if isinstance(result, Exception):
        return f"{type(result).__name__}: {first_line(result)}"
    if result.findings:
        return ", ".join(line.strip() for line in str(result.findings[0]).splitlines()[:2])
    return "" if result.ok else "; ".join(result.notes)


def _is_jax(call: CaughtCall) -> bool:
    return call.checker.__name__ == "check_grads"


def _own_opinion(call: CaughtCall) -> str:
    """What the framework's checker says. A test may expect its very words."""
    try:
        call.run(**{} if _is_jax(call) else {"raise_exception": True})
    except Exception as error:
        return f"The framework's own checker fails too: {error}"
    return "The framework's own checker passes this call."


def _fail(call: CaughtCall, reports: list[Report], remark: str) -> bool:
    __tracebackhide__ = True
    if not call.arguments.get("raise_exception", True):
        return False
    kind = call.checker.__globals__.get("GradcheckError", AssertionError)
    raise kind("\n".join([*map(str, reports), remark]))


def _repeat(call: CaughtCall, dtype: str) -> Report | Exception | None:
    """Check a call with its float64 arrays in `dtype`. One that has none is not repeated."""
    from jax import dtypes, numpy, tree

    converted: dict[int, Any] = {}
    targets = {"float64": dtype, "complex128": "complex64" if dtype == "float32" else None}

    def convert_jax(x: Any) -> Any:
        target = targets.get(dtypes.result_type(x).name)
        return converted.setdefault(id(x), numpy.asarray(x, target)) if target else x

    def convert_torch(x: Any) -> Any:
        import torch

        if isinstance(x, torch.nn.Module):
            return deepcopy(x).to(getattr(torch, dtype))
        if isinstance(x, torch.Tensor) and (target := targets.get(str(x.dtype).split(".")[1])):
            copy = x.detach().to(getattr(torch, target)).requires_grad_(x.requires_grad)
            return converted.setdefault(id(x), copy)
        return x

    convert = convert_jax if _is_jax(call) else convert_torch
    names = call.arguments.keys() & {"func", "inputs", "grad_outputs", "args"}
    try:
        changes = {name: tree.map(convert, call.arguments[name]) for name in names}
    except Exception as error:  # Some modules cannot be copied.
        return error
    return check(call._replace(arguments=call.arguments | changes)) if converted else None
